"""InferenceSession, with ONNX Runtime's documented behaviour as the reference."""

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from ircomp.onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail,
    InvalidArgument,
    InvalidProtobuf,
    NoSuchFile,
)
from onnx import parser

import ircomp.onnxruntime as ort

PAIR = """g (int32[n] x, int32[n] z, int32[1] w) => (int32[?] sum, int32[] product)
<int32[1] w = {3}> { sum = Add(x, z) product = Mul(x, w) }"""
X = np.int32([1, 2])


def serialized(graph):
    head = '<ir_version: 8, opset_import: ["" : 18], metadata_props: ["labels" : "a b"]>'
    return parser.parse_model(head + graph).SerializeToString()


def listed(results):
    return [np.asarray(result).tolist() for result in results]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IRCOMP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def pair():
    return ort.InferenceSession(serialized(PAIR))


def told(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    ports = [[(x.name, x.type, x.shape) for x in side] for side in sides]
    return ports, meta.custom_metadata_map, meta.graph_name, meta.version, meta.producer_name


def test_it_tells_of_the_model_what_onnx_runtime_does(pair):
    assert told(pair)[0][1] == [(name, "tensor(int32)", ["n"]) for name in ("sum", "product")]
    assert told(pair)[1] == {"labels": "a b"}
    real = pytest.importorskip("onnxruntime")
    assert told(pair) == told(real.InferenceSession(serialized(PAIR)))


def test_inputs_of_every_form_and_outputs_by_name(pair):
    strided = np.int32([10, 0, 20, 0])[::2]
    for z in ([10, 20], [10.0, 20.0], strided, ort.OrtValue.ortvalue_from_numpy(strided)):
        assert listed(pair.run(None, {"z": z, "x": X})) == [[11, 22], [3, 6]]
    kept = pair.run(["product", "sum"], {"x": X, "z": X})
    assert listed(pair.run(["product"], {"x": -X, "z": X})) == [[-3, -6]]
    assert listed(kept) == [[3, 6], [2, 4]]


@pytest.mark.parametrize(
    ("outputs", "feed", "kind", "message"),
    [
        (None, {"x": X}, ValueError, r"\['z'\] are missing"),
        (None, {"x": X, "z": X, "q": X}, InvalidArgument, "no input 'q'"),
        (None, {"x": X, "z": np.int64(X)}, InvalidArgument, r"'z' must be tensor\(int32\)"),
        (None, {"x": X, "z": X[None]}, InvalidArgument, "'z' must have the shape"),
        (None, {"x": X, "z": [[1], []]}, InvalidArgument, "'z' is no tensor"),
        (None, {"x": X, "z": [1, 2**31]}, InvalidArgument, "'z' is no tensor"),
        (None, {"x": X, "z": [1, 2, 3]}, Fail, "Add 'sum'"),
        (["q"], {"x": X, "z": X}, InvalidArgument, "no output 'q'"),
    ],
)
def test_a_wrong_call(pair, outputs, feed, kind, message):
    with pytest.raises(kind, match=message):
        pair.run(outputs, feed)


def test_a_wrong_model(tmp_path):
    with pytest.raises(NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(InvalidProtobuf, match="damaged"):
        ort.InferenceSession(serialized(PAIR)[:50])
    with pytest.raises(InvalidProtobuf, match=r"\.ort format.*the \.onnx file"):
        ort.InferenceSession(b"\x14\0\0\0ORTM" + bytes(40))
    with pytest.raises(ort.capi._pybind_state.NotImplemented, match="Walrus"):
        ort.InferenceSession(serialized("g (float[n] x) => (float[n] y) { y = Walrus(x) }"))


def test_calls_that_need_other_code_outlive_the_file(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(serialized(PAIR))
    session = ort.InferenceSession(path)
    path.unlink()
    assert listed(session.run(None, {"x": X, "z": X, "w": [5]})) == [[2, 4], [5, 10]]
    assert listed(session.run(None, {"x": X, "z": X[:1]})) == [[2, 3], [3, 6]]


@pytest.mark.parametrize("stated", ["float", "float[]"])
def test_a_scalar_or_no_rank_admits_any_rank(stated):
    session = ort.InferenceSession(serialized(f"g ({stated} x) => (float[] y) {{ y = Neg(x) }}"))
    assert session.get_inputs()[0].shape == []
    assert listed(session.run(None, {"x": 2.0})) == [-2]
    assert listed(session.run(None, {"x": [[1, 2]]})) == [[[-1, -2]]]


def test_ranks_that_depend_on_the_call():
    session = ort.InferenceSession(serialized("g (int32[n] x) => (int32[] y) { y = Squeeze(x) }"))
    assert [listed(session.run(None, {"x": x})) for x in (X, X[:1])] == [[[1, 2]], [1]]
    graph = "g (int32[2] x, int64[n] axes) => (int32[] y) { y = Unsqueeze(x, axes) }"
    with pytest.warns(UserWarning, match="compiled for each new shape"):
        session = ort.InferenceSession(serialized(graph))
    for axes in ([0], [1]):
        assert listed(session.run(None, {"x": X, "axes": axes})) == listed(
            [np.expand_dims(X, axes)]
        )


def test_the_kind_of_a_failure_in_a_node_decides_what_follows():
    graph = "g (int32[n] x, int64[k] at) => (int32[k] y) { y = Gather(x, at) }"
    with pytest.raises(InvalidArgument, match="Gather"):
        ort.InferenceSession(serialized(graph)).run(None, {"x": X, "at": [2]})
    # With an empty y, the first size is 0, which copies that of x.
    graph = """g (int32[n] x, int32[k] y) => (int32[?, ?] z) <int64[1] rest = {-1}>
    { size = Shape(y) shape = Concat<axis = 0>(size, rest) z = Reshape(x, shape) }"""
    results = ort.InferenceSession(serialized(graph)).run(None, {"x": X, "y": X[:0]})
    assert listed(results) == [[[1], [2]]]


def test_options_that_have_a_meaning(tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_name("unused", 7)
    for factor in (4, 5):
        options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(np.int32([factor])))
        with pytest.warns(UserWarning, match="CUDA"):
            session = ort.InferenceSession(
                serialized(PAIR), options, [("CUDAExecutionProvider", {})]
            )
        assert listed(session.run(["product"], {"x": X, "z": X})) == listed([X * factor])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2]
    assert session._usual._contexts.threads == 3
    onnx.load(tmp_path / "saved.onnx")
    with pytest.raises(Fail, match="register_custom_ops_library"):
        options.register_custom_ops_library("ops.so")


def test_external_data_and_precision_are_part_of_the_key(tmp_path, monkeypatch):
    model = onnx.load_from_string(
        serialized("g (float[1,64] x) => (float[] y) { y = MatMul(x, w) }")
    )
    weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data")
    x = weights[:1]

    def error(expected):
        return abs(
            ort.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})[0] - expected
        ).max()

    with pytest.raises(Fail, match="give the model's path"):
        ort.InferenceSession((tmp_path / "m.onnx").read_bytes())
    assert error(x @ weights) < 1e-4
    (-weights).tofile(tmp_path / "data")
    assert error(x @ -weights) < 1e-4
    monkeypatch.setenv("IRCOMP_PRECISION", "int8")
    assert 1e-4 < error(x @ -weights) < 0.5
    monkeypatch.setenv("IRCOMP_PRECISION", "int9")
    with pytest.raises(Fail, match="unknown precision 'int9'"):
        error(0)


def test_binding(pair):
    binding, x, total = pair.io_binding(), X.copy(), np.zeros(2, np.int32)
    binding.bind_input("x", "cpu", 0, np.int32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("z", z := ort.OrtValue.ortvalue_from_shape_and_type([2], np.int32))
    binding.bind_output("product")
    binding.bind_output("sum", "cpu", 0, onnx.TensorProto.INT32, [2], total.ctypes.data)
    x *= 2
    z.update_inplace(X)
    pair.run_with_iobinding(binding)
    assert total.tolist() == [3, 6]
    assert (
        listed(binding.get_outputs()) == listed(binding.copy_outputs_to_cpu()) == [[6, 12], [3, 6]]
    )
    binding.bind_output("sum", "cpu", 0, np.int32, [1], total.ctypes.data)
    with pytest.raises(RuntimeError, match=r"bound to int32 of shape \(1,\)"):
        pair.run_with_iobinding(binding)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_callbacks_and_a_fork(pair):
    def is_right(n):
        return listed(pair.run(["sum"], {"x": X * n, "z": X})) == listed([X * (n + 1)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(200)))
    answers = queue.Queue()
    pair.run_async(["sum"], {"x": X, "z": X}, lambda *answer: answers.put(answer), "mine")
    results, *rest = answers.get(timeout=60)
    assert (listed(results), rest) == ([[2, 4]], ["mine", ""])
    if not (child := os.fork()):
        os._exit(not is_right(5))
    assert os.waitpid(child, 0)[1] == 0


def test_terminate_ends_a_call():
    graph = """g (int64 n, float[8] x) => (float[8] y) { y = Loop(n, , x) <body = b (int64 i,
    bool go, float[8] a) => (bool on, float[8] c) { on = Identity(go) c = Cos(a) }> }"""
    session, options = ort.InferenceSession(serialized(graph)), ort.RunOptions()
    is_over = threading.Event()

    def terminate():
        while not is_over.wait(0.05):
            options.terminate = True

    threading.Thread(target=terminate).start()
    try:
        with pytest.raises(Fail, match="terminate"):
            session.run(None, {"n": 2**62, "x": [0] * 8}, options)
    finally:
        is_over.set()
    assert listed(session.run(None, {"n": 1, "x": [0] * 8}, ort.RunOptions())) == [[1] * 8]
