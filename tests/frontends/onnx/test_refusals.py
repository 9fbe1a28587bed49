"""Invalid graphs, unsupported ops, limits, and errors at run time."""

from itertools import pairwise

import numpy as np
import pytest
from onnx import ValueInfoProto, helper
from onnx_models import model_of, node

import ircomp
from ircomp.errors import Unsupported
from ircomp.frontends.onnx.readers import READERS
from ircomp.frontends.onnx.survey import MAX_GRAPH_NESTING, MAX_NODES

X = np.ones((2, 3), np.float32)
CONSTANTS = {
    "five": np.ones(5, np.float32),
    "shape": np.array([4, 2]),
    "ints": np.ones(3, np.int32),
}


def refusal(model):
    with pytest.raises(ircomp.Error) as raised:
        ircomp.read(model)
    return str(raised.value)


def choice(then, otherwise, output="y"):
    branches = (
        helper.make_graph([inner], "branch", [], [ValueInfoProto(name=inner.output[0])])
        for inner in (then, otherwise)
    )
    return node("If", "c", output, **dict(zip(("then_branch", "else_branch"), branches)))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", "z", "y", name="first")], "Relu 'first': error: nothing defines 'z'"),
        ([node("Relu", "x", "z")], "nothing defines 'y'"),
        ([node("Relu", "z", "y"), node("Relu", "y", "z")], "has a cycle through Relu"),
        ([node("Relu", "x", "y"), node("Neg", "x", "y")], "two nodes give 'y'"),
        ([node("Add", "x", "y")], "Add 'y': error: it cannot take 1 inputs"),
        ([node("MatMul", "x -", "y")], "MatMul 'y': error:"),
        ([node("Add", "x five", "y")], "Add 'y': error: the shapes cannot be broadcast"),
        ([node("Add", "x ints", "y")], "Add 'y': error:"),
        ([node("MatMul", "x five", "y")], "MatMul 'y': error:"),
        ([node("Reshape", "x shape", "y")], "Reshape 'y': error:"),
        ([node("Concat", "x x", "y")], "its attribute 'axis' is missing"),
        ([node("Concat", "x x", "y", axis=0.5)], "its attribute 'axis' must be of type int"),
        ([node("Softmax", "x", "y", axis=2)], "has no axis 2"),
        ([node("Transpose", "x", "y", perm=[0, 0])], "is not an order of axes"),
        ([node("DepthToSpace", "x", "y", blocksize=2)], "its input 'input' cannot have rank 2"),
        ([node("LRN", "x", "y", size=0)], "its attribute 'size' must be positive"),
        ([node("SequenceLength", "x", "y")], "is missing or of the wrong kind"),
        ([node("Einsum", "x", "y", equation="ij->ii")], "a label of the result is repeated"),
        ([node("com.microsoft.Attention", "x x", "y")], "its attribute 'num_heads' is missing"),
        ([node("com.microsoft.QuickGelu", "x", "y", alpha="a")], "must be of type float"),
        ([node("com.microsoft.BiasGelu", "x", "y")], "its input 'bias' is missing"),
        ([node("Relu", "x", "y", slope=2)], "Relu 'y': error: it has no attribute 'slope'"),
        ([node("Cast", "x", "y", to=8)], "tensors of type string are not supported"),
        ([node("SequenceConstruct", "x", "y")], "output 'y' must be a tensor"),
        ([node("Unsqueeze", "x axes", "y")], "the axes must be known when compiling"),
        ([choice(node("Relu", "x", "a"), node("Relu", "five", "b"))], "If 'y': error:"),
    ],
)
def test_what_is_wrong_is_named(nodes, message):
    inputs = {"x": X, "axes": np.array([0]), "c": np.array(True)}
    assert message in refusal(model_of(nodes, inputs, ["y"], CONSTANTS))


def test_an_exception_in_a_reader_is_a_fault_of_ircomp(monkeypatch):
    monkeypatch.setitem(READERS, "Relu", lambda x: x.shape[7])
    with pytest.raises(ircomp.Error, match="Relu 'y': error: a fault of ircomp") as raised:
        ircomp.read(model_of([node("Relu", "x", "y")], {"x": X}, ["y"]))
    assert not isinstance(raised.value, Unsupported) and "support" not in str(raised.value)
    assert isinstance(raised.value.__cause__, IndexError)


def test_nodes_may_come_in_any_order():
    model = model_of([node("Neg", "z", "y"), node("Add", "x x", "z")], {"x": X}, ["y"])
    assert (ircomp.interpret(model)["main"](X) == -2).all()


def test_all_unsupported_ops_are_listed_before_any_weight_is_read():
    nodes = [
        node("MaxRoiPool", "x", "a", name="pool"),
        node("my.Own", "a", "b"),
        node("my.Own", "b", "d"),
        choice(node("TextVectorizer", "d", "e"), node("Relu", "d", "f")),
    ]
    model = model_of(nodes, {"x": X, "c": np.array(True)}, ["y"], CONSTANTS)
    model.graph.initializer[0].raw_data = b"?"
    assert refusal(model).splitlines() == [
        "<model>: error: these ops are not supported:",
        "  MaxRoiPool: 1 of them, first MaxRoiPool 'pool'",
        "  TextVectorizer: 1 of them, first TextVectorizer 'e'",
        "  my.Own: 2 of them, first Own 'b'",
    ]


@pytest.mark.parametrize(
    ("opset", "message"),
    [(6, "the oldest that is supported is 7"), (999, "pip install --upgrade onnx")],
)
def test_opsets_out_of_range(opset, message):
    assert message in refusal(model_of([node("Add", "x x", "y")], {"x": X}, ["y"], opset=opset))


def test_subgraphs_nest_up_to_the_limit():
    def nested(depth):
        inner = node("Neg", "x", "y0")
        for level in range(depth):
            inner = choice(inner, node("Relu", "x", f"other{level}"), f"y{level + 1}")
        return model_of([inner], {"x": X, "c": np.array(True)}, inner.output)

    main = ircomp.interpret(ircomp.parse(str(ircomp.read(nested(MAX_GRAPH_NESTING)))))["main"]
    assert (main(X, True) == -1).all() and (main(X, False) == 1).all()
    assert "nest at most 16 deep" in refusal(nested(MAX_GRAPH_NESTING + 1))


def calling(bodies):
    """Function ``n`` has the nodes ``bodies[n]``, and the graph calls the last."""
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("my", 1)]
    functions = [
        helper.make_function("my", f"f{n}", ["x"], ["y"], body, opsets)
        for n, body in enumerate(bodies)
    ]
    return model_of(
        [node(f"my.f{len(bodies) - 1}", "x", "y")], {"x": X}, ["y"], functions=functions
    )


def test_functions_cannot_recur_or_multiply_without_bound():
    def levels(count):
        names = ["x", "a", "b", "c", "y"]
        calls = ([node(f"my.f{n}", *pair) for pair in pairwise(names)] for n in range(count))
        return calling([[node("Add", "x x", "y")], *calls])

    assert (ircomp.interpret(levels(2))["main"](X) == 2**16).all()
    assert f"at most {MAX_NODES} nodes" in refusal(levels(15))
    assert "nest at most 16 deep" in refusal(calling([[node("my.f0", "x", "y")]]))


@pytest.mark.parametrize("engine", [ircomp.interpret, ircomp.compile])
@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        ("Gather", "x ids", [[7], [5]]),
        ("GatherElements", "x flat", [7, 5]),
        ("GatherND", "x ids", [7, 5]),
        ("ScatterND", "x ids flat", [0, 6, -1]),
        ("ScatterElements", "x flat flat", [0, 6, -1]),
    ],
)
def test_an_index_out_of_range_is_an_error(op, inputs, expected, engine):
    nodes = [node("Squeeze", "ids", "flat"), node(op, inputs, "y", name="lookup")]
    main = engine(
        model_of(nodes, {"ids": np.array([[0], [0]])}, ["y"], {"x": np.array([5, 6, 7])})
    )["main"]
    for index in (3, -4, 2**40):
        with pytest.raises(ircomp.Error, match=f"{op} 'lookup': error: .*out of range"):
            main(np.array([[0], [index]]))
    assert main(np.array([[-1], [0]])).tolist() == expected


def test_dims_are_equal_if_they_share_a_name_and_else_may_broadcast():
    def adding(other):
        dims = {"a": ["n", 3], "b": [other, 3]}
        return ircomp.compile(
            model_of([node("Add", "a b", "y")], {"a": X, "b": X}, ["y"], dims=dims)
        )["main"]

    with pytest.raises(ircomp.Error, match=r"\(%b\) is 1, but must equal"):
        adding("n")(X, X[:1])
    main = adding("m")
    assert main(X, X[:1]).shape == main(X[:1], X).shape == main(X, X).shape == (2, 3)
    with pytest.raises(ircomp.Error, match="Add 'y': error: the shapes cannot be broadcast"):
        main(X, np.ones((3, 3), np.float32))


def test_squeeze_without_axes_cannot_drop_a_dynamic_dim():
    model = model_of([node("Squeeze", "x", "y")], {"x": X}, ["y"], dims={"x": ["n", 1]})
    main = ircomp.interpret(model)["main"]
    assert main(X[:, :1]).shape == (2,)
    with pytest.raises(ircomp.Error, match="fix it with --dim"):
        main(X[:1, :1])
    assert ircomp.interpret(ircomp.read(model, dims={"n": 1}))["main"](X[:1, :1]).shape == ()
