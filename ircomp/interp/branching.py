"""The meaning of ``truncate`` and ``select``, on the values of a module's globals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ircomp.errors import NOT_AT_MOST, Error
from ircomp.ir import Array
from ircomp.runtime.branching import (
    NEGATIVE_LENGTH,
    NEGATIVE_ROW,
    NO_ROWS,
    NO_SUCH_ROW,
    TOO_LONG,
    checked_length,
    checked_rows,
)


def truncated(state: dict[str, Array], axes: Mapping[str, int], given: Any) -> dict[str, Array]:
    length = checked_length(given)
    if length < 0:
        raise Error(NEGATIVE_LENGTH)
    for name, axis in axes.items():
        if length > state[name].shape[axis]:
            raise Error(TOO_LONG + NOT_AT_MOST.format(length, state[name].shape[axis]))
    return state | {name: state[name].take(np.arange(length), axis) for name, axis in axes.items()}


def selected(state: dict[str, Array], axes: Mapping[str, int], given: Any) -> dict[str, Array]:
    """A global that no call has stored yet has no rows, and stays so."""
    rows = checked_rows(given)
    if not len(rows):
        raise Error(NO_ROWS)
    filled = {name: axis for name, axis in axes.items() if state[name].shape[axis]}
    last = min((state[name].shape[axis] for name, axis in filled.items()), default=0) - 1
    for row in rows:
        if row < 0:
            raise Error(NEGATIVE_ROW)
        if row > last:
            raise Error(NO_SUCH_ROW + NOT_AT_MOST.format(row, last))
    return state | {name: state[name].take(rows, axis) for name, axis in filled.items()}
