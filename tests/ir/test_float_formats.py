"""What ircomp knows of each narrow float, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from ircomp.ir import SCALAR_TYPES
from ircomp.ir.float_formats import float_format

NARROW = [type for type in SCALAR_TYPES.values() if type.kind == "float" and type.bits < 32]


@pytest.mark.parametrize("type", [type for type in NARROW if type.name != "f8E8M0FNU"], ids=str)
def test_a_format_follows_from_its_name(type):
    info = ml_dtypes.finfo(type.dtype)
    with np.errstate(all="ignore"):
        samples = np.array([info.max, np.inf, np.nan, -0.0], np.float32).astype(type.dtype)
    codes = samples.view(f"u{type.bytes}").tolist()
    assert float_format(type) == (info.nmant, info.minexp, 1 << type.bits - 1, *codes)
