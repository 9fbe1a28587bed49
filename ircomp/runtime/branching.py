"""What compiled and interpreted programs ask of the arguments of ``truncate`` and ``select``."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircomp.errors import Error
from ircomp.runtime.foreign import as_array

NEGATIVE_LENGTH = "cannot truncate to a negative length"
TOO_LONG = "cannot truncate to more than the state's length"
NO_ROWS = "select needs at least one row"
NEGATIVE_ROW = "cannot select a negative row"
NO_SUCH_ROW = "cannot select a row after the state's last"


def _integers(given: Any, rank: int, wanted: str) -> NDArray[np.int64]:
    try:
        array = as_array(given)
    except ValueError:
        raise Error(wanted) from None
    if array.ndim != rank or (array.size and array.dtype.kind not in "iu"):
        raise Error(wanted)
    return array.astype(np.int64, order="C")


def checked_length(length: Any) -> int:
    return int(_integers(length, 0, "truncate takes a length, as an integer of up to 64 bits"))


def checked_rows(rows: Any) -> NDArray[np.int64]:
    return _integers(rows, 1, "select takes a list of rows, as integers")
