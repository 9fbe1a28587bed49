"""Running totals, against NumPy's ``accumulate``."""

import operator

import numpy as np
import pytest
from both_ways import random
from lib_programs import assert_gives, check, module_for

import ircomp
from ircomp import lib


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "combine", "ufunc"),
    [
        ((3, 55), 1, np.float32, operator.add, np.add),
        ((2, 11, 3, 7), 1, np.int64, operator.add, np.add),
        ((23, 3), 0, np.int8, operator.mul, np.multiply),
        ((9, 5000), 0, np.float64, lib.Term.max, np.maximum),
        ((4, 1, 5), 1, np.uint8, lib.Term.min, np.minimum),
        ((2, 30), 1, np.float16, operator.add, np.add),
        ((2, 6, 9), 1, np.int32, operator.sub, np.subtract),
    ],
)
def test_inclusive(shape, axis, dtype, combine, ufunc):
    x = random(*shape, dtype=dtype)
    check(lambda x: [lib.cumulative(x, axis, combine)], [x], [ufunc.accumulate(x, axis, dtype)])


@pytest.mark.parametrize("shape", [(3, 40), (1, 40, 9)])
def test_a_product_overflows_only_where_its_total_does(shape):
    x = np.full(shape, 1e12, np.float32)
    x[:, 3], x[:, :3] = 0, 1
    check(lambda x: [lib.cumulative(x, 1, operator.mul)], [x], [x.cumprod(1)])


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e30])
def test_no_total_depends_on_later_terms(outlier):
    x = random(5, 37)
    x[range(5), [1, 15, 16, 30, 36]] = outlier
    check(lambda x: [lib.cumulative(x, 1, operator.add)], [x], [x.cumsum(1)], tolerance=1e-6)


def test_exclusive_on_dynamic_extents():
    module = module_for(
        lambda x: [lib.cumulative(x, 1, operator.add, first=2)], [random(1, 1, 1)], dynamic=True
    )
    for function in (ircomp.compile(module)["main"], ircomp.interpret(module)["main"]):
        for shape in [(2, 37, 1), (1, 6, 70), (3, 1, 2), (2, 0, 3), (0, 4, 3)]:
            x = random(*shape)
            assert_gives(function, [x], [2 + x.cumsum(1) - x])


def test_between_other_ops():
    """A reduction and a transpose come before the scan, and a matmul reads it."""

    def build(x, w):
        totals = lib.cumulative((x - lib.maximum_of(x, [1])).transpose([1, 0]), 1, operator.add)
        return [lib.matmul(totals, w)]

    x, w = random(21, 34), random(21, 40)
    check(build, [x, w], [(x - x.max(1, keepdims=True)).T.cumsum(1) @ w])


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        ('"arith.subf" dimension(0)', "cannot combine terms with arith.subf"),
        ('"arith.addi" dimension(0)', "cannot take operands of type f32"),
        ('"arith.addf" dimension(1)', "has no dimension 1"),
    ],
)
def test_bad_text_is_refused(clauses, message):
    scan = f"%y = ircomp.scan {clauses} %x : tensor<4xf32>"
    with pytest.raises(ircomp.Error, match=message):
        ircomp.parse(f"func.func @main(%x: tensor<4xf32>) {{\n{scan}\nreturn\n}}")
