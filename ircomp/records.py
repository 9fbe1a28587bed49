"""Immutable records that are quick to define and to make.

A frozen dataclass takes a millisecond to define, which every command would pay a hundred times,
and a microsecond more for each instance. These are dataclasses too, but it is mypy that keeps
their fields from being assigned.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


def _text(self: Any) -> str:
    shown = (f"{x.name}={getattr(self, x.name)!r}" for x in fields(self) if x.repr)
    return f"{type(self).__name__}({', '.join(shown)})"


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(*, eq: bool = True) -> Callable[[type[T]], type[T]]:
    """With ``eq``, records are compared and hashed by their fields, and otherwise by identity."""

    def define(plain: type[T]) -> type[T]:
        plain.__doc__ = plain.__doc__ or plain.__name__  # Or else dataclass works out a signature.
        made: Any = dataclass(slots=True, eq=False, repr=False)(plain)
        if "__repr__" not in vars(made):
            made.__repr__ = _text
        if eq:
            key = attrgetter("__class__", *(x.name for x in fields(made) if x.compare))
            made.__eq__ = lambda self, other: type(other) is made and key(self) == key(other)
            made.__hash__ = lambda self: hash(key(self))
        return made  # type: ignore[no-any-return]

    return define
