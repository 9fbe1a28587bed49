"""Tuning files: measured choices of tiles, which override the cost model's."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from ircomp.errors import Error, Location
from ircomp.targets.target import Choice, Target

FORMAT, VERSION = "ircomp-tuning", 1
_LIMITS = Choice(vectors=8, rows=1 << 16, columns=1 << 16, depth=1 << 16)


def tuning_text(target: Target, choices: Mapping[str, Choice]) -> str:
    contents = {
        "format": FORMAT,
        "version": VERSION,
        "arch": target.arch,
        "vector_bytes": target.vector_bytes,
        "contractions": {key: asdict(choice) for key, choice in choices.items()},
    }
    return json.dumps(contents, indent=2) + "\n"


def _choice(name: str, key: str, fields: Mapping[str, object]) -> Choice:
    limits, numbers = asdict(_LIMITS), {}
    for field, number in fields.items():
        if field not in limits or not isinstance(number, int) or not 0 <= number <= limits[field]:
            raise Error(f"{name}: the contraction {key} cannot have {field} = {number}")
        numbers[field] = number
    return Choice(**numbers)


def with_tuning(target: Target, path: str | os.PathLike[str]) -> Target:
    """``target`` with the file's choices, if they were measured on vectors like its own."""
    name = os.fspath(path)
    try:
        contents = json.loads(Path(path).read_bytes())
        if contents["format"] != FORMAT:
            raise KeyError("format")
        if (version := contents["version"]) > VERSION:
            raise Error(f"{name} has format version {version}: upgrade ircomp to read it")
        tuning = tuple((key, _choice(name, key, f)) for key, f in contents["contractions"].items())
        fits = (contents["arch"], contents["vector_bytes"]) == (target.arch, target.vector_bytes)
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        place = Location(name, error.lineno, error.colno, line)
        raise Error(f"this is not JSON: {error.msg.lower()}", place) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Error(f"{name} is not a file that `ircomp tune` wrote") from None
    return replace(target, tuning=tuning) if fits else target
