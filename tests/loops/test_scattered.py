"""Accesses whose lanes are not neighbours: interleaved stores, strides under a mask, and gathers."""

import numpy as np
import pytest
from lib_programs import check

from ircomp import lib


@pytest.mark.parametrize(("planes", "dtype"), [(2, "f8"), (3, "u1"), (4, "f4"), (3, "?")])
def test_a_few_planes_are_interleaved(planes, dtype):
    x = (
        np.random.default_rng(0)
        .integers(0, 2 if dtype == "?" else 99, (2, planes, 77))
        .astype(dtype)
    )
    check(lambda x: [x.moveaxis(1, 2)], [x], [np.moveaxis(x, 1, 2)], interpret=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_and_gathers_across_a_border(dynamic):
    rng = np.random.default_rng(0)
    x, places = rng.standard_normal((3, 53), "f4"), rng.integers(0, 53, 29)

    def build(x, places):
        padded, rows = lib.pad(x, [1, 5], [1, 6], 7), lib.pad(x, [1, 0], [0, 0], 7)
        strided = (lib.slice_between(padded, 1, *ends) for ends in ((1, 99, 2), (-1, -99, -3)))
        return [*strided, lib.take(rows, places, 1)]

    padded = np.pad(x, [(1, 1), (5, 6)], constant_values=7)
    wanted = [padded[:, 1::2], padded[:, ::-3], padded[:-1, 5 + places]]
    check(build, [x, places], wanted, dynamic, interpret=False)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_long_rows_are_padded_from_inside(mode):
    x = np.random.default_rng(0).standard_normal((4, 70), "f4")
    wanted = np.pad(x, [(2, 1), (75, 0)], mode)
    check(lambda x: [lib.pad_from_inside(x, [2, 75], [1, 0], mode)], [x], [wanted])
