"""Tuning files: measured choices of tiles, which override the cost model's, and a calibration.

A calibration's widths are in the file. Its fits are large arrays, in an ``.npz`` file beside it.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np

from ircomp.errors import Error, Location
from ircomp.targets.calibration import WIDTHS, Calibration, InputFit, Width
from ircomp.targets.options import Options
from ircomp.targets.target import Choice, Target

#: Version 2 adds the calibration. A file without one is still written as version 1.
FORMAT, VERSION = "ircomp-tuning", 2
_LIMITS = Choice(vectors=8, rows=1 << 16, columns=1 << 16, depth=1 << 16)


def fits_path(tuning: str | os.PathLike[str]) -> Path:
    return Path(tuning).with_suffix(".fits.npz")


def _digest(file: BufferedIOBase) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def store_calibration(options: Options, fits: Path) -> dict[str, Any]:
    """Write the fits, each once, and give what the tuning file is to say."""
    calibration = options.calibration or Calibration({}, {})
    distinct = {id(fit): fit for fit in calibration.fits.values()}
    numbers = {identity: number for number, identity in enumerate(distinct)}
    arrays: dict[str, Any] = {
        f"{number}.{field}": array
        for number, fit in enumerate(distinct.values())
        for field, array in fit._asdict().items()
    }
    with open(fits, "w+b") as file:
        np.savez(file, **arrays)
        return {
            "precision": options.precision,
            "widths": {key: width._asdict() for key, width in calibration.widths.items()},
            "fits": {key: numbers[id(fit)] for key, fit in calibration.fits.items()},
            "sha256": _digest(file),
        }


def tuning_text(
    target: Target, choices: Mapping[str, Choice], calibration: Mapping[str, Any] | None = None
) -> str:
    contents = {
        "format": FORMAT,
        "version": VERSION if calibration else 1,
        "arch": target.arch,
        "vector_bytes": target.vector_bytes,
        "contractions": {key: asdict(choice) for key, choice in choices.items()},
        **({"calibration": calibration} if calibration else {}),
    }
    return json.dumps(contents, indent=2) + "\n"


def _choice(name: str, key: str, fields: Mapping[str, object]) -> Choice:
    limits, numbers = asdict(_LIMITS), {}
    for field, number in fields.items():
        if field not in limits or type(number) is not int or not 0 <= number <= limits[field]:
            raise Error(f"{name}: the contraction {key} cannot have {field} = {number}")
        numbers[field] = number
    return Choice(**numbers)


@contextmanager
def _contents(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """What is amiss in them becomes an error that names the file."""
    name = os.fspath(path)
    try:
        contents = json.loads(Path(path).read_bytes())
        if contents["format"] != FORMAT:
            raise KeyError("format")
        if (version := contents["version"]) > VERSION:
            raise Error(f"{name} has format version {version}: upgrade ircomp to read it")
        yield contents
    except OSError as error:
        raise Error(f"cannot read {error.filename or name}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        place = Location(name, error.lineno, error.colno, line)
        raise Error(f"this is not JSON: {error.msg.lower()}", place) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Error(f"{name} is not a file that `ircomp tune` wrote") from None


def with_tuning(target: Target, path: str | os.PathLike[str]) -> Target:
    """``target`` with the file's choices, if they were measured on vectors like its own."""
    with _contents(path) as contents:
        listed = contents["contractions"].items()
        tuning = tuple((key, _choice(os.fspath(path), key, fields)) for key, fields in listed)
        fits = (contents["arch"], contents["vector_bytes"]) == (target.arch, target.vector_bytes)
    return replace(target, tuning=tuning) if fits else target


def _stored_fits(tuning: str | os.PathLike[str], stored: Mapping[str, Any]) -> dict[str, InputFit]:
    with open(fits_path(tuning), "rb") as file:
        if _digest(file) != stored["sha256"]:
            raise Error(f"{file.name} is not the file that was written with {os.fspath(tuning)}")
        file.seek(0)
        arrays = np.load(file, allow_pickle=False)
        fits = {
            number: InputFit(*(arrays[f"{number}.{field}"] for field in InputFit._fields))
            for number in set(stored["fits"].values())
        }
    return {key: fits[number] for key, number in stored["fits"].items()}


def with_calibration(options: Options, path: str | os.PathLike[str]) -> Options:
    """With the file's calibration and its precision, if it has one. They hold for any target."""
    with _contents(path) as contents:
        if not (stored := contents.get("calibration")):
            return options
        if options.precision not in ("f32", precision := stored["precision"]):
            raise Error(f"{os.fspath(path)} is calibrated for {precision}, not {options.precision}")
        widths = {key: Width(**fields) for key, fields in stored["widths"].items()}
        for bits, name in widths.values():
            if type(bits) is not int or bits not in WIDTHS:
                allowed = ", ".join(map(str, WIDTHS))
                raise Error(f"{os.fspath(path)}: {name} cannot have {bits!r} bits, only {allowed}")
        calibration = Calibration(_stored_fits(path, stored), widths)
        return replace(options, precision=precision, calibration=calibration)
