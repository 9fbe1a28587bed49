"""NumPy types by name. ``ml_dtypes`` takes most of a second to import, so only programs that have
its types load it."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import numpy as np


@cache
def named_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(
        getattr(np if hasattr(np, name) else importlib.import_module("ml_dtypes"), name)
    )


def float_info(dtype: np.dtype[Any]) -> Any:
    return (np if hasattr(np, dtype.name) else importlib.import_module("ml_dtypes")).finfo(dtype)
