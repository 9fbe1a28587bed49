"""A file's settings, checked as they are asked for."""

from __future__ import annotations

import codecs
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from ircomp.errors import Error, Location, Unsupported

#: No size of a model comes near this.
_LARGEST_COUNT = 1 << 31
#: About the range of f32.
_LARGEST_NUMBER = 1e38
_UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def in_file(path: object) -> Location:
    return Location(str(path), 0, 0)


def _is_number(value: object) -> TypeGuard[float]:
    if not isinstance(value, int | float) or isinstance(value, bool):
        return False
    return value == 0 or 1 / _LARGEST_NUMBER < value < _LARGEST_NUMBER


class Settings:
    """A setting that is null counts as absent. One without a default must be there."""

    def __init__(self, values: Mapping[str, Any], file: Path, prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.file = file
        self.prefix = prefix
        self.asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def error(self, key: str, complaint: str) -> Error:
        return Error(f"{self.prefix}{key} {complaint}", in_file(self.file))

    def unsupported(self, key: str, choices: Collection[str] = ()) -> Unsupported:
        hint = f": ircomp knows {', '.join(choices)}" if choices else ""
        message = f"{self.prefix}{key} = {self.values.get(key)!r:.80} is not supported{hint}"
        return Unsupported(message, in_file(self.file))

    def get(self, key: str, default: Any, fits: Callable[[Any], object], kind: str) -> Any:
        self.asked.add(key)
        if key not in self.values:
            if default is None:
                raise self.error(key, "is missing")
            return default
        if not fits(value := self.values[key]):
            raise self.error(key, f"must be {kind}, not {value!r:.80}")
        return value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        def fits(x: object) -> bool:
            return type(x) is int and least <= x < _LARGEST_COUNT

        return int(self.get(key, default, fits, f"a whole number from {least} on"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self.get(key, default, _is_number, "a number that is not negative"))

    def positive(self, key: str, default: float | None = None) -> float:
        return float(self.get(key, default, lambda x: _is_number(x) and x > 0, "a positive number"))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, default, lambda x: x in (False, True), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.get(key, default, lambda x: isinstance(x, str), "text"))

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        if (found := self.text(key, default)) not in choices:
            raise self.unsupported(key, choices)
        return found

    def items(self, key: str, kind: type, count: int | None = None) -> list[Any]:
        """A list, which without a ``count`` may be absent."""
        kinds = {int, float} if kind is float else {kind}

        def fits(x: object) -> bool:
            return isinstance(x, list) and count in (None, len(x)) and set(map(type, x)) <= kinds

        wanted = f"a list of {'' if count is None else f'{count} of '}{kind.__name__}"
        return list(self.get(key, [] if count is None else None, fits, wanted))

    def section(self, key: str) -> Settings:
        values = self.get(key, {}, lambda x: isinstance(x, dict), "an object")
        return Settings(values, self.file, f"{self.prefix}{key}.")

    def behind(self, prefix: str) -> Settings:
        """Those whose keys start with ``prefix``, by the rest of their keys."""
        own = {k.removeprefix(prefix): x for k, x in self.values.items() if k.startswith(prefix)}
        return Settings(own, self.file, self.prefix + prefix)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        return Settings({**defaults, **self.values}, self.file, self.prefix)

    def refuse_others(self, harmless: Collection[str] = ()) -> None:
        """Whatever has not been asked for might change the computation."""
        for key in sorted(self.values.keys() - self.asked - set(harmless)):
            raise self.unsupported(key)


def read_text(path: Path) -> str:
    """Without the byte-order mark that some editors write, which also tells UTF-16."""
    try:
        if path.exists() and not path.is_file():
            raise Error(f"cannot read {path}: it is not a file")
        data = path.read_bytes()
        return data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise Error(f"it is not text in UTF-8, at byte {error.start}", in_file(path)) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"it is not sound JSON ({error})", in_file(path)) from None
    if not isinstance(found, dict):
        raise Error("it must hold a JSON object", in_file(path))
    return found
