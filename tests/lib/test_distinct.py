"""Distinct rows, and the places of elements that are not zero, against NumPy's."""

import numpy as np
import pytest
from lib_programs import assert_gives, module_for

import ircomp
from ircomp import lib
from ircomp.lib.distinct import distinct_rows, in_ascending_order


@pytest.mark.parametrize(("width", "dtype"), [(1, "f4"), (3, "u1")])
def test_distinct_rows(width, dtype):
    def build(x):
        rows = x.reshape([x.shape[0], width])
        return list(in_ascending_order(rows, distinct_rows(rows)))

    main = ircomp.compile(module_for(build, [np.zeros((1, width), dtype)], dynamic=True))["main"]
    rng = np.random.default_rng(0)
    for count, labels in (0, 1), (1, 1), (64, 9999), (3000, 4), (3000, 700):
        x = (rng.integers(-labels, labels, (count, width)) * 37).astype(dtype)
        if dtype == "f4" and count > 1:
            x[:4, 0] = -0.0, np.nan, 0.0, np.nan
        own = (x[:, 0], None) if width == 1 else (x, 0)
        _, firsts, groups, counts = np.unique(own[0], True, True, True, own[1], equal_nan=False)
        assert_gives(main, [x], [firsts, counts, groups.ravel()])


def test_flat_nonzero():
    module = module_for(lambda x: [lib.flat_nonzero(x)], [np.zeros(1, "f4")], dynamic=True)
    main, rng = ircomp.compile(module)["main"], np.random.default_rng(0)
    for length in 0, 1, 31, 32, 33, 1000:
        for share in 0, 0.3, 1:
            x = (rng.random(length) < share).astype("f4")
            assert_gives(main, [x], [np.flatnonzero(x)])
