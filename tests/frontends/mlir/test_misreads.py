"""Input that could be taken for something else is read as its format says, or refused."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
from both_ways import check, check_body

import ircomp

T = "tensor<1xi32>"
DOUBLE = f"%v = util.global.load @x : {T}\n%w = arith.addi %v, %v : {T}\nutil.global.store %w, @x : {T}\n"
INCREMENT = f"%one = arith.constant dense<1> : {T}\n" + DOUBLE.replace("%v, %v", "%v, %one")
COUNT = "%c0 = arith.constant 0 : index\n%c1 = arith.constant 1 : index\n%c3 = arith.constant 3 : index\n"
INDIRECT = f"""%p = util.global.address @x : !util.ptr<{T}>
  %v = util.global.load.indirect %p : !util.ptr<{T}> -> {T}
  %w = arith.muli %v, %v : {T}
  util.global.store.indirect %w, %p : {T} -> !util.ptr<{T}>
"""
WHILE = f"""scf.while : () -> () {{ {DOUBLE}
    %limit = arith.constant 30 : i32
    %c0 = arith.constant 0 : index
    %e = tensor.extract %w[%c0] : {T}
    %more = arith.cmpi slt, %e, %limit : i32
    scf.condition(%more) }} do {{ {INCREMENT} scf.yield }}
"""


@pytest.mark.parametrize(
    ("bodies", "expected"),
    [
        ([DOUBLE, INCREMENT], 11),
        ([INCREMENT, DOUBLE], 12),
        ([f"%t = util.unfoldable_constant true\nscf.if %t {{ {DOUBLE} }}\n"], 10),
        ([f"%t = util.unfoldable_constant false\nscf.if %t {{ {DOUBLE} }}\n"], 5),
        ([f"{COUNT} scf.for %i = %c0 to %c3 step %c1 {{ {DOUBLE} }}\n"], 40),
        ([WHILE], 46),
        ([INDIRECT], 25),
        (["util.call @double() : () -> ()\n", INCREMENT], 11),
    ],
)
def test_initializers_run_once_each_in_order(bodies, expected):
    text = f"util.global private mutable @x = dense<5> : {T}\n"
    text += f"util.func private @double() {{ {DOUBLE} util.return }}\n"
    text += "".join(f"util.initializer {{ {body} util.return }}\n" for body in bodies)
    text += f"""func.func @main() -> ({T}, {T}) {{
      %a = util.global.load @x : {T}
      %b = util.global.load @x : {T}
      return %a, %b : {T}, {T} }}"""
    check(text, [], [np.int32([expected])] * 2)


@pytest.mark.parametrize(
    ("op", "complaint"),
    [
        ('"arith.truncf"(%x) <{roundingmode = 3 : i32}> : (f32) -> f16', "rounding mode"),
        ('"arith.addf"(%x, %x) {roundingmode = 1 : i32} : (f32, f32) -> f32', "rounding mode"),
        ("arith.truncf %x {roundingmode = 3 : i32} : f32 to f16", "rounding mode"),
        ("arith.truncf %x toward_zero : f32 to f16", "rounding mode"),
        ('"arith.addf"(%x, %x) <{saturating}> : (f32, f32) -> f32', "property saturating"),
        ("scf.for unsigned %i = %n to %n step %n : i32 {}", "unsigned bounds"),
        ("scf.for %i = %n to %n step %n : i32 {} {unsignedCmp}", "unsigned bounds"),
        ('"scf.for"(%n, %n, %n) <{unsignedCmp}> ({^bb0(%i: i32): "scf.yield"() : () -> ()}) : (i32, i32, i32) -> ()', "unsigned bounds"),
        ("linalg.copy <{clamping}> ins(%t : !t) outs(%t : !t) -> !t", "property clamping"),
        ("linalg.softmax {is_causal} dimension(0) ins(%t : !t) outs(%t : !t) -> !t", "property is_causal"),
    ],
)  # fmt: skip
def test_a_property_that_is_not_honoured_is_refused(op, complaint):
    with pytest.raises(ircomp.Error, match=complaint):
        ircomp.parse(
            f"!t = tensor<2xf32>\nfunc.func @main(%x: f32, %n: i32, %t: !t) {{\n{op}\nreturn }}"
        )


def constant(literal, type, trailer="", parameters=None):
    op = "flow.tensor.constant" if parameters is not None else "arith.constant"
    text = f"func.func @main() -> {type} {{ %c = {op} {literal} : {type}\nreturn %c : {type} }}{trailer}"
    return (
        ircomp.compile(ircomp.parse(text), parameters=parameters)["main"]().astype(float).tolist()
    )


def test_hex_literals():
    assert constant('dense<"0x01">', "tensor<8xi1>") == [1] * 8
    assert constant('dense<"0x03">', "tensor<2xi4>") == [3, 3]
    assert constant('dense<"0x02">', "tensor<2xf4E2M1FN>") == [1, 1]
    assert constant('dense<"0x0501">', "tensor<9xi1>") == [1, 0, 1, 0, 0, 0, 0, 0, 1]
    with pytest.raises(ircomp.Error, match="different values"):
        constant('dense<"0x05">', "tensor<8xi1>")
    with pytest.raises(ircomp.Error, match="takes 4 bytes"):
        constant('dense<"0x2143">', "tensor<4xi4>")


def test_a_resource_is_no_splat():
    trailer = '{-# dialect_resources: { builtin: { a: "0x0400000001" } } #-}'
    for type in ("tensor<8xi1>", "tensor<8xi8>"):
        with pytest.raises(ircomp.Error, match="takes 8 bytes"):
            constant("dense_resource<a>", type, trailer)


NAMED = '#flow.parameter.named<"m"::"w">'


@pytest.mark.parametrize(
    ("length", "pattern", "type", "expected"),
    [
        (8, b"\x01", "tensor<8xi1>", [1] * 8),
        (1, b"\x21", "tensor<2xi4>", [1, 2]),
        (2, b"\x21", "tensor<4xi4>", [1, 2, 1, 2]),
        (4, b"\x01\x02", "tensor<4xi8>", [1, 2, 1, 2]),
        (1, b"\x01", "tensor<8xi1>", None),
    ],
)
def test_irpa_splats(length, pattern, type, expected, tmp_path):
    entry = struct.pack("<QIQ5QQ16sB", 85, 1, 0, 0, 1, 0, 0, 0, length, pattern, len(pattern))
    header = struct.pack("<4sHH4Q6Q", b"IRPA", 0, 0, 88, 0, 0, 1, 96, 85, 192, 1, 193, 0)
    (path := tmp_path / "w.irpa").write_bytes(
        header.ljust(96, b"\0") + entry.ljust(96, b"\0") + b"w"
    )
    if expected:
        assert constant(NAMED, type, parameters=path) == expected
    else:
        with pytest.raises(ircomp.Error, match="it has 1 bytes, not 8"):
            constant(NAMED, type, parameters=path)


@pytest.mark.parametrize(
    ("dtype", "shape", "raw", "type", "expected"),
    [
        ("F4", [1, 2], b"\x21", "tensor<1x2xf4E2M1FN>", [[0.5, 1]]),
        ("F4", [1, 2], b"\x21", "tensor<2x1xf4E2M1FN>", None),
        ("U8", [2, 1], b"\x21\x43", "tensor<2x2xi4>", [[1, 2], [3, 4]]),
        ("U8", [1, 2], b"\x21\x43", "tensor<2x2xi4>", None),
        ("I8", [2], b"\x01\x02", "tensor<2xi4>", [1, 2]),
        ("BOOL", [2], b"\x01\x01", "tensor<16xi1>", None),
    ],
)
def test_safetensors_of_narrow_types(dtype, shape, raw, type, expected, tmp_path):
    header = json.dumps(
        {"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(raw)]}}
    ).encode()
    (path := tmp_path / "w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + raw)
    if expected:
        assert constant(NAMED, type, parameters=path) == expected
    else:
        with pytest.raises(ircomp.Error, match="of shape"):
            constant(NAMED, type, parameters=path)


@pytest.mark.parametrize("predicate", ["ogt", "oge", "ugt", "olt", "ule"])
@pytest.mark.parametrize("k", [3, 70])
def test_nan_goes_last_in_a_sort_and_a_top_k(predicate, k):
    x = np.random.default_rng(0).permutation(160).astype(np.float32).reshape(2, 80)
    x[:, ::9] = np.nan
    ordered = -np.sort(-x) if "g" in predicate else np.sort(x)
    region = f"{{ ^bb0(%x: f32, %y: f32):\n%c = arith.cmpf {predicate}, %x, %y : f32\niree_linalg_ext.yield %c : i1 }}"
    body = f"""%r0 = iree_linalg_ext.sort dimension(1) outs(%a : $A) {region} -> $A
      %out = tensor.empty() : $1
      %r1 = iree_linalg_ext.topk_v2 dimension(1) ins(%a : $A) outs(%out : $1) {region} -> $1"""
    check_body(body, [x], [ordered, ordered[:, :k].copy()])


def test_scaled_contract_uses_only_the_exponent_of_a_scale():
    maps = [
        f"affine_map<(m, n, k, j) -> ({dims})>"
        for dims in ("m, k, j", "m, k", "n, k, j", "n, k", "m, n")
    ]
    body = f"%r0 = linalg.scaled_contract indexing_maps = [{', '.join(maps)}] ins(%a, %b, %a, %b : $A, $B, $A, $B) outs(%c : $C) -> $C"
    check_body(
        body, [np.ones((1, 1, 2), "f2"), np.float32([[3]]), np.float32([[0]])], [np.float32([[8]])]
    )


def test_complex_infinities():
    inf = np.inf
    rows = [
        ("div %x, %y", 1 + 1j, complex(inf, 0), 0),
        ("div %x, %y", 1 + 1j, complex(-inf, inf), 0),
        ("div %x, %y", complex(inf, inf), 1, complex(inf, inf)),
        ("div %x, %y", 1 - 2j, complex(-0.0, 0), complex(-inf, inf)),
        ("rsqrt %x", complex(inf, 0), 0, 0),
        ("sqrt %x", complex(1, -inf), 0, complex(inf, -inf)),
        ("exp %x", complex(-inf, inf), 0, 0),
        ("tanh %x", complex(-inf, inf), 0, -1),
        ("pow %x, %y", complex(inf, 0), -2, 0),
    ]
    for op, x, y, expected in rows:
        body = f"%r0 = complex.{op.replace('%x', '%a').replace('%y', '%b')} : complex<f32>"
        check_body(body, [np.complex64(x), np.complex64(y)], [np.complex64(expected)])


@pytest.mark.parametrize(
    ("op", "x", "dtype", "expected"),
    [
        ("truncf", np.float64(1 + 2**-11 + 2**-40), np.float16, 1 + 2**-10),
        ("truncf", np.float64(1 + 3 * 2**-8 - 2**-40), ml_dtypes.bfloat16, 1 + 2**-7),
        ("sitofp", np.int32(-(2**24 + 2**16 + 1)), ml_dtypes.bfloat16, -(2**24 + 2**17)),
        ("sitofp", np.int64(-(2**60 + 2**52 + 1)), ml_dtypes.bfloat16, -(2**60 + 2**53)),
        ("uitofp", np.uint64(2**63 + 2**55 + 1), ml_dtypes.bfloat16, 2**63 + 2**56),
    ],
)
def test_a_conversion_rounds_once(op, x, dtype, expected):
    """Each value lies just off a tie, and f32 would move it onto the tie."""
    wanted = np.full(19, float(expected)).astype(dtype)
    check_body(f"%r0 = arith.{op} %a : $A to $0", [np.full(19, x)], [wanted])


def test_a_literal_rounds_once():
    assert constant(f"dense<{1 + 2**-8 + 2**-40!r}>", "tensor<1xbf16>") == [1 + 2**-7]
