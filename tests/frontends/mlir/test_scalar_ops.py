"""The scalar ops that are lowered to formulas of others."""

import ml_dtypes
import numpy as np
import pytest
from both_ways import check_body

Z = np.complex64([1 + 2j, -0.5 + 0.25j, -3 - 1j, 0.001 - 0.002j, 2])
W = np.complex64([2 - 1j, 0.5j, 1.5, -1 - 1j, 2])


def test_unary_complex_ops():
    functions = {
        name: getattr(np, name)
        for name in (
            "abs",
            "angle",
            "conj",
            "sign",
            "exp",
            "expm1",
            "log",
            "log1p",
            "sqrt",
            "sin",
            "cos",
            "tan",
            "tanh",
        )
    } | {"neg": np.negative, "rsqrt": lambda z: 1 / np.sqrt(z)}
    for names in (list(functions)[:8], list(functions)[8:]):
        body = "\n".join(f"%r{n} = complex.{name} %a : $A" for n, name in enumerate(names))
        check_body(body, [Z], [functions[name](Z) for name in names], 1e-5)


def test_binary_complex_ops():
    names = ("add", "sub", "mul", "div", "pow", "eq", "neq")
    body = "\n".join(f"%r{n} = complex.{name} %a, %b : $A" for n, name in enumerate(names))
    check_body(body, [Z, W], [Z + W, Z - W, Z * W, Z / W, Z**W, Z == W, Z != W], 1e-5)


def test_complex_division_and_modulus_do_not_overflow():
    z = np.complex64([3e30 + 4e30j])
    body = "%r0 = complex.div %a, %a : $A\n%r1 = complex.abs %a : $A"
    check_body(body, [z], [np.complex64([1]), np.float32([5e30])], 1e-6)


@pytest.mark.parametrize("bits", [8, 64])
def test_extended_arithmetic(bits):
    top = 2**bits
    left, right = [top - 1, top // 2, 5, top // 3], [top - 1, top - 3, 7, top // 2 + 9]

    def each(formula):
        return np.array([formula(x, y) % top for x, y in zip(left, right)], f"uint{bits}")

    def signed(x):
        return x - top * (x >= top // 2)

    check_body(
        """%r0, %r1 = arith.mului_extended %a, %b : $A
        %low, %r2 = arith.mulsi_extended %a, %b : $A
        %r3, %r4 = arith.addui_extended %a, %b : $A, $4""",
        [each(lambda x, y: x), each(lambda x, y: y)],
        [
            each(lambda x, y: x * y),
            each(lambda x, y: x * y >> bits),
            each(lambda x, y: signed(x) * signed(y) >> bits),
            each(lambda x, y: x + y),
            each(lambda x, y: x + y >= top).astype(bool),
        ],
    )


def test_classifying_floats():
    x = np.float32([0, -1e-40, 1.5, -np.inf, np.nan, 7])
    low, high = np.full(6, -1, np.float32), np.full(6, 2, np.float32)
    check_body(
        """%r0 = math.isnan %a : $A
        %r1 = math.isinf %a : $A
        %r2 = math.isfinite %a : $A
        %r3 = math.isnormal %a : $A
        %r4 = math.clampf %a to [%b, %c] : $A
        %r5 = arith.maximumnumf %a, %b : $A""",
        [x, low, high],
        [
            np.isnan(x),
            np.isinf(x),
            np.isfinite(x),
            np.isin(x, [1.5, 7]),
            x.clip(-1, 2),
            np.fmax(x, -1),
        ],
    )


def test_scaled_casts_use_only_the_exponent():
    x, scale = np.float32([1, -3, 6, 20]), np.float32([2, 3, 0.5, 4])
    power = np.float32([2, 2, 0.5, 4])
    narrow = (x / power).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    check_body(
        """%q = arith.scaling_truncf %a, %b : $A, $B to tensor<4xf8E4M3FN>
        %r0 = arith.scaling_extf %q, %b : tensor<4xf8E4M3FN>, $B to $0""",
        [x, scale],
        [narrow * power],
    )


def test_index_arithmetic():
    check_body(
        """%n = arith.index_cast %a : i64 to index
        %d:3 = affine.delinearize_index %n into (4, 5) : index, index, index
        %back = affine.linearize_index [%d#2, %d#1, %d#0] by (5, 4, 9) : index
        %least = affine.min affine_map<(i)[s] -> (i + 1, s floordiv 2, 40)>(%back)[%n]
        %all = tensor.from_elements %d#0, %d#1, %d#2, %back, %least : tensor<5xindex>
        %r0 = arith.index_cast %all : tensor<5xindex> to $0""",
        [np.int64(73)],
        [np.int64([3, 2, 3, 3 * 36 + 2 * 9 + 3, 36])],
    )
