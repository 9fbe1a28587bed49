"""Writing ONNX models by hand, and running them outside ircomp."""

import importlib.util
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

HAS_RUNTIME = importlib.util.find_spec("onnxruntime") is not None


def declared(name, array, dims=None):
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, code, array.shape if dims is None else dims)


def node(op, inputs, outputs, **attributes):
    """Inputs and outputs are names with spaces between, and - for one that is left out."""
    domain, _, op = op.rpartition(".")
    names = ([name.strip("-") for name in listed.split()] for listed in (inputs, outputs))
    return helper.make_node(op, *names, domain=domain, **attributes)


def model_of(nodes, inputs, outputs, constants=None, opset=21, dims=None, functions=()):
    """``inputs`` and ``constants`` map names to arrays, and ``dims`` names to declared shapes."""
    graph = helper.make_graph(
        nodes,
        "test",
        [declared(name, x, (dims or {}).get(name)) for name, x in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )
    domains = {"": opset} | dict.fromkeys({n.domain for n in nodes} - {""}, 1)
    opsets = [helper.make_opsetid(*entry) for entry in domains.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)


def one_node(op, operands, outputs=1, constants=(), dynamic=False, opset=21, **attributes):
    """A model and its inputs. An operand may be None, and ``constants`` lists operands by number."""
    given = {f"x{n}": np.asarray(x) for n, x in enumerate(operands) if x is not None}
    names = [f"x{n}" if f"x{n}" in given else "-" for n in range(len(operands))]
    fixed = {names[n]: given.pop(names[n]) for n in constants}
    dims = {name: [None] * x.ndim for name, x in given.items()} if dynamic else None
    results = [f"y{n}" for n in range(outputs)]
    nodes = [node(op, " ".join(names).rstrip(" -"), " ".join(results), **attributes)]
    return model_of(nodes, given, results, fixed, opset, dims), given


def by_reference(model, inputs):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return list(map(np.asarray, ReferenceEvaluator(model).run(None, inputs)))


def by_runtime(model, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def results_of(program, inputs):
    found = program["main"](**inputs)
    return list(found) if isinstance(found, tuple) else [found]


def assert_same(found, expected, tolerance=1e-4):
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(found, expected):
        if theirs.dtype.kind == "f":
            scale = max(1, float(abs(theirs[np.isfinite(theirs)]).max(initial=0)))
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)
