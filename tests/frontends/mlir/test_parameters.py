"""Weights from files and from arrays."""

import json
import random
import struct

import numpy as np
import pytest

import ircomp
from ircomp.frontends.mlir.parameters import bind_parameters
from ircomp.ops.scalar import Constant

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
MODULE = ircomp.parse(
    """util.global private @w = #stream.parameter.named<"model"::"weight"> : tensor<2x3xf32>
func.func @main() -> tensor<2x3xf32> {
  %w = util.global.load @w : tensor<2x3xf32>
  %tied = flow.tensor.constant #flow.parameter.named<"model"::"weight"> : tensor<2x3xf32>
  %sum = arith.addf %w, %tied : tensor<2x3xf32>
  return %sum : tensor<2x3xf32>
}"""
)


def safetensors(array=WEIGHT, name="weight", dtype="F32"):
    entry = {"dtype": dtype, "shape": array.shape, "data_offsets": [0, array.nbytes]}
    header = json.dumps({"__metadata__": {}, name: entry}).encode()
    return struct.pack("<Q", len(header)) + header + array.tobytes()


def irpa(array=WEIGHT, name=b"weight", splat=False, followed=False):
    data = array.tobytes()
    details = (
        struct.pack("<Q16sB", len(data), data[-4:], 4)
        if splat
        else struct.pack("<QQ", 0, len(data))
    )
    entry = (
        struct.pack("<QI6Q", 60 + len(details), 1 if splat else 2, 0, 0, len(name), 0, 0, 0)
        + details
    )
    spans = 96, len(entry), 192, len(name), 256, len(data)
    header = struct.pack("<4sHH10Q", b"IRPA", 0, 0, 88, 320 * followed, 0, 1, *spans)
    return (
        header.ljust(96, b"\0")
        + entry.ljust(96, b"\0")
        + name.ljust(64, b"\0")
        + data.ljust(64, b"\0")
    )


@pytest.fixture
def write(tmp_path):
    def write(contents, name="weights"):
        (tmp_path / name).write_bytes(contents)
        return tmp_path / name

    return write


def result(parameters):
    return ircomp.interpret(bind_parameters(MODULE, parameters))["main"]()


@pytest.mark.parametrize(
    "contents",
    [safetensors(), irpa(), irpa(name=b"other", followed=True) + irpa()],
    ids=["safetensors", "irpa", "chained"],
)
def test_a_weight_is_read_once(write, contents):
    np.testing.assert_array_equal(result(write(contents)), WEIGHT * 2)
    ops = bind_parameters(MODULE, [write(contents, "again")]).functions[0].body.ops
    first, second = (op.kind.data for op in ops if isinstance(op.kind, Constant))
    assert first is second


def test_splats_arrays_and_scopes(write):
    np.testing.assert_array_equal(result(write(irpa(splat=True))), np.full((2, 3), 10))
    np.testing.assert_array_equal(result({"weight": np.asfortranarray(WEIGHT)}), WEIGHT * 2)
    files = [write(irpa(-WEIGHT), "a"), write(safetensors(), "b")]
    np.testing.assert_array_equal(result([f"other={files[0]}", f"model={files[1]}"]), WEIGHT * 2)
    with pytest.raises(ircomp.Error, match="several files"):
        result(files)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (safetensors(name="bias"), "missing"),
        (safetensors(WEIGHT.T), r"shape \(3, 2\)"),
        (safetensors(dtype="I32"), "int32"),
        (irpa(WEIGHT[0]), "12 bytes"),
        (irpa(WEIGHT[0, :1]), "4 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_or_misshapen_weight_is_named(write, contents, message):
    with pytest.raises(ircomp.Error, match=f":3:8: .*'weight' must be tensor<2x3xf32>.*{message}"):
        result(write(contents))


@pytest.mark.slow
def test_damaged_files_give_errors(write, tmp_path):
    rng, refused = random.Random(0), 0
    for number in range(600):
        data = bytearray(rng.choice([safetensors(), irpa(), irpa(splat=True)]))
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice(b'\0\1\xff\x7f09-.e"[]{},')
        try:
            assert result(
                write(data[: rng.choice([999, 999, rng.randrange(99)])], str(number))
            ).shape == (2, 3)
        except ircomp.Error:
            refused += 1
    assert 100 < refused < 600
    with pytest.raises(ircomp.Error, match="cannot read"):
        result(tmp_path / "absent")
