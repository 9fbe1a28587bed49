"""Padding from inside a tensor, against NumPy."""

import numpy as np
import pytest
from lib_programs import check

from ircomp.lib.movement import pad_from_inside


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("shape", [(2, 9, 19), (1, 1, 2)], ids=["narrow borders", "several turns"])
def test_dynamic_extents(mode, shape):
    x, low, high = np.arange(np.prod(shape), dtype=np.float32).reshape(shape), [0, 2, 5], [0, 0, 3]
    expected = np.pad(x, list(zip(low, high)), mode)
    check(lambda x: [pad_from_inside(x, low, high, mode)], [x], [expected], dynamic=True)
