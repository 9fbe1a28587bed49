"""NumPy types by name. ``ml_dtypes`` takes most of a second to import, so only programs that have
its types load it."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import numpy as np


def _home(name: str) -> Any:
    return np if hasattr(np, name) else importlib.import_module("ml_dtypes")


@cache
def named_dtype(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(getattr(_home(name), name))
    return dtype


def float_info(dtype: np.dtype[Any]) -> Any:
    return _home(dtype.name).finfo(dtype)
