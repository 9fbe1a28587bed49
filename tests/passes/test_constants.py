"""Constants are computed a piece at a time as the library is written, and stored once."""

import os
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx_models import by_reference, model_of, node

import ircomp
from ircomp import pipeline, sources
from ircomp.backend.library import jit
from ircomp.ir import boxes, data, file_data
from ircomp.ir.derived_data import reshaped
from ircomp.targets import Options, host_target

OPTIONS = Options(host_target())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def saved(model, folder, external=True):
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="weights")
    return folder / "m.onnx"


def linear(w):
    x = normal(3, len(w), seed=1)
    return model_of([node("MatMul", "x w", "y")], {"x": x}, ["y"], {"w": w}), x


def generated(path, precision="f32"):
    module = sources.prepare(path, None, None, None)
    return pipeline.generate(module, Options(host_target(), precision=precision))[0]


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read = [], file_data.File.read

    def counting(file, starts, length):
        counts.append(len(starts) * length)
        return read(file, starts, length)

    monkeypatch.setattr(file_data.File, "read", counting)
    return counts


def test_any_box_of_a_reshape():
    rng, array = np.random.default_rng(0), normal(2 * 3 * 4 * 5 * 6 * 7)
    shapes = [(5040,), (6, 840), (2, 3, 1, 840), (35, 144, 1), (1, 7, 6, 120), (24, 5, 42)]
    for before in shapes:
        source = data.Held(np.asfortranarray(array.reshape(before)))
        for after in shapes * 5:
            box = tuple(range(*sorted(rng.choice(n + 1, 2, replace=False))) for n in after)
            expected = array.reshape(after)[boxes.slices(box)]
            np.testing.assert_array_equal(reshaped(source, after).part(box), expected)


#: Ways to a 90 x 70 matrix ``w``, and the shape of ``c`` that they start from.
CHAINS = {
    "plain": ((90, 70), [node("Identity", "c", "w")]),
    "transposed": ((70, 90), [node("Transpose", "c", "w")]),
    "reshaped": ((63, 100), [node("Neg", "c", "a"), node("Reshape", "a shape", "w")]),
    "sliced": ((200, 75), [node("Slice", "c starts ends axes steps", "w")]),
    "padded": ((81, 72), [node("Pad", "c pads one", "w")]),
    "joined": ((45, 70), [node("Abs", "c", "a"), node("Concat", "a c", "w", axis=0)]),
    "normalized": ((90, 70), [node("ReduceL2", "c first", "a"), node("Div", "c a", "w")]),
    "product": ((90, 70), [node("MatMul", "c square", "w")]),
    "gathered": ((100, 70), [node("Gather", "c rows", "w")]),
}
SMALL = {
    "shape": [90, 70], "starts": [190, 2], "ends": [10, 72], "axes": [0, 1], "steps": [-2, 1],
    "pads": [4, -3, 5, 1], "one": np.float32(1), "first": [0], "square": normal(70, 70),
    "rows": np.arange(90)[::-1],
}  # fmt: skip


@pytest.mark.parametrize("chain", CHAINS)
def test_ops_on_constants_in_many_pieces(chain, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "PIECE", 1500)
    shape, nodes = CHAINS[chain]
    x, c = normal(5, 90, seed=1), normal(*shape)
    model = model_of([*nodes, node("MatMul", "x w", "y")], {"x": x}, ["y"], {"c": c, **SMALL})
    if chain == "padded":  # The reference cannot crop.
        expected = x @ np.pad(c[:, 3:], [(4, 5), (0, 1)], constant_values=1)
    else:
        (expected,) = by_reference(model, {"x": x})
    found = ircomp.compile(saved(model, tmp_path))["main"](x)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_pieces_do_not_change_quantized_weights(precision, tmp_path, monkeypatch):
    model, x = linear(w := normal(200, 70))
    path = saved(model, tmp_path)
    at_once = ircomp.compile(path, precision=precision)["main"](x)
    monkeypatch.setattr(data, "PIECE", 3000)
    np.testing.assert_array_equal(ircomp.compile(path, precision=precision)["main"](x), at_once)
    assert np.linalg.norm(at_once - x @ w) < 0.12 * np.linalg.norm(x @ w)


@pytest.mark.parametrize("external", [True, False])
def test_weights_are_read_once_and_only_for_writing(external, tmp_path, bytes_read, monkeypatch):
    monkeypatch.setattr(data, "PIECE", 1 << 15)
    model, x = linear(w := normal(1100, 1000))
    code = generated(saved(model, tmp_path, external))
    assert sum(bytes_read) < 1000
    tracemalloc.start()
    program = jit(code)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(bytes_read) < 1.01 * w.nbytes and peak < w.nbytes / 2
    np.testing.assert_allclose(program["main"](x), x @ w, atol=1e-3)


def test_a_library_has_the_weights_that_were_written_ahead_and_those_that_were_not(tmp_path):
    weights = {f"w{n}": normal(320, 320, seed=n) / 18 for n in range(24)}
    nodes, x = [node("MatMul", f"x{n} w{n}", f"x{n + 1}") for n in range(24)], normal(5, 320)
    ircomp.build(saved(model_of(nodes, {"x0": x}, ["x24"], weights), tmp_path), tmp_path / "m.so")
    expected = np.linalg.multi_dot([x, *weights.values()])
    np.testing.assert_allclose(ircomp.load(tmp_path / "m.so")["main"](x), expected, atol=1e-3)


def test_only_equal_weights_are_stored_once(tmp_path):
    a, x = normal(128, 128), normal(3, 128, seed=1)
    almost = a.copy()
    almost[-1, -1] += 8
    nodes = [node("MatMul", f"x{n} w{n}", f"x{n + 1}") for n in range(3)]
    model = model_of(nodes, {"x0": x}, ["x3"], {"w0": a, "w1": a.copy(), "w2": almost})
    code = generated(saved(model, tmp_path))
    assert code.constant_bytes // a.nbytes == 2  # Tiles pad each a little.
    np.testing.assert_allclose(jit(code)["main"](x), x @ a @ a @ almost, rtol=1e-3, atol=0.1)


def overwrite(path):
    """Neither the size nor the time of modification tells."""
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(100))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = [overwrite, lambda path: os.truncate(path, 100), os.unlink]


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_while_compiling_is_an_error(change, tmp_path):
    module = sources.prepare(saved(linear(normal(128, 128))[0], tmp_path), None, None, None)
    change(tmp_path / "weights")
    with pytest.raises(ircomp.Error, match="weights: error: the file was changed or removed"):
        pipeline.compile_to_file(module, OPTIONS, tmp_path / "m.so")
    assert {path.name for path in tmp_path.iterdir()} <= {"m.onnx", "weights"}


@pytest.mark.parametrize("change", CHANGES)
def test_modules_and_programs_outlive_their_files(change, tmp_path):
    model, x = linear(w := normal(128, 128))
    path = saved(model, tmp_path)
    module, programs = ircomp.read(path), [ircomp.interpret(path), ircomp.compile(path)]
    change(tmp_path / "weights")
    programs += [pickle.loads(pickle.dumps(program)) for program in programs]
    for program in (*programs, ircomp.compile(module)):
        np.testing.assert_allclose(program["main"](x), x @ w, atol=1e-4)


def test_a_large_model_that_once_had_external_data(tmp_path):
    model, x = linear(w := normal(1100, 1000))
    (tensor,) = model.graph.initializer
    tensor.data_location = onnx.TensorProto.DEFAULT
    tensor.external_data.add(key="offset", value="8")
    (path := tmp_path / "m.onnx").write_bytes(contents := model.SerializeToString())
    np.testing.assert_allclose(ircomp.interpret(path)["main"](x), x @ w, atol=1e-3)
    path.write_bytes(contents[:-1000])
    with pytest.raises(ircomp.Error, match="truncated or damaged"):
        ircomp.read(path)
