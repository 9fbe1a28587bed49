"""Exported programs: names, dynamic dims, state, control flow, files and refusals."""

import collections
import dataclasses
import inspect
import io
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from commands import command, output

import ircomp

torch = pytest.importorskip("torch")
nn, export, Dim = torch.nn, torch.export.export, torch.export.Dim


def model_of(forward, **members):
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        (model.register_buffer if torch.is_tensor(member) else model.add_module)(name, member)
    return model.eval().requires_grad_(False)


def assert_close(found, expected):
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-4, atol=1e-5)


def saved(program, folder):
    torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"


def test_names_and_bounds():
    def forward(self, x, scale, *, extra):
        return {"sum": x * scale + extra["bias"], "rows": x.shape[0]}

    x, bias, batch = torch.randn(4, 3), torch.randn(4, 1), Dim("batch", min=3, max=9)
    shapes = {"x": [batch, None], "scale": None, "extra": {"bias": [batch, None]}}
    program = export(model_of(forward), (x, 2.0), {"extra": {"bias": bias}}, dynamic_shapes=shapes)
    main = ircomp.compile(program)["main"]
    assert [(p.name, p.shape) for p in main.signature.arguments] == [
        ("x", ("batch", 3)),
        ("extra_bias", ("batch", 1)),
    ]
    results = main(extra_bias=bias[:3], x=x[:3])
    assert_close(results["sum"], x[:3] * 2 + bias[:3])
    assert results["rows"] == 3
    for rows, problem in ((2, "too small"), (10, "too large")):
        with pytest.raises(ircomp.Error, match=f"dim 'batch' is {problem}"):
            main(torch.ones(rows, 3), torch.ones(rows, 1))
    fixed = ircomp.interpret(ircomp.read(program, dims={"batch": 5}))
    assert fixed.signatures["main"].arguments[0].shape == (5, 3)
    with pytest.raises(ircomp.Error, match="too large"):
        ircomp.read(program, dims={"batch": 10})


def test_a_branch_on_a_size_is_checked(tmp_path):
    model = model_of(lambda self, x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    program = export(model, (torch.ones(6),), dynamic_shapes=([Dim.AUTO],))
    for source in (program, saved(program, tmp_path)):
        main = ircomp.interpret(source)["main"]
        assert main(torch.ones(9)).tolist() == [2] * 9
        with pytest.raises(ircomp.Error):
            main(torch.ones(7))


def test_written_buffers_are_state(tmp_path):
    def forward(self, x):
        self.cache.index_copy_(0, self.count + torch.arange(x.shape[0]), x)
        self.count += x.shape[0]
        return self.cache.sum(0)

    model = model_of(forward, cache=torch.ones(5, 3), count=torch.tensor(0))
    path = saved(export(model, (torch.ones(2, 3),), dynamic_shapes=({0: Dim.AUTO},)), tmp_path)
    program, steps = ircomp.compile(path), [torch.randn(n, 3) for n in (2, 1, 2)]
    expected = list(map(model, steps))
    for context in (program, program.context()):
        for x, y in zip(steps, expected):
            assert_close(context["main"](x), y)
    with pytest.raises(ircomp.Error, match="out of range"):
        program["main"](steps[0])
    program.reset()
    assert_close(program["main"](steps[0]), expected[0])
    assert "eager PyTorch, on the inputs that it was exported with" in output("check", path)


def test_layers_with_dynamic_dims():
    def forward(self, x):
        y, (h, c) = self.lstm(self.encoder(x))
        return *self.gru(y), h, c

    torch.manual_seed(0)
    model = model_of(
        forward,
        encoder=nn.TransformerEncoderLayer(8, 2, 12, batch_first=True),
        lstm=nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(12, 5, batch_first=True),
    )
    program = export(model, (torch.randn(2, 4, 8),), dynamic_shapes=({0: Dim("batch")},))
    x = torch.randn(3, 4, 8)
    for found, expected in zip(ircomp.interpret(program)["main"](x), model(x), strict=True):
        assert_close(found, expected)


def test_control_flow():
    def forward(self, x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return torch.while_loop(lambda v: v.abs().sum() < 20, lambda v: (v * 2,), (y,))[0]

    main = ircomp.interpret(export(model_of(forward), (torch.ones(3),)))["main"]
    assert_close(main(torch.ones(3)), torch.ones(3).sin() * 8)
    assert_close(main(-torch.ones(3)), torch.ones(3).cos() * 16)


def test_random_numbers():
    def forward(self, p):
        return torch.randint(3, 7, (4000,)) - 3, p.multinomial(4000, True), p.multinomial(3)

    p = torch.tensor([1.0, 0, 2, 5])
    even, weighted, distinct = ircomp.interpret(export(model_of(forward), (p,)))["main"](p)
    np.testing.assert_allclose(np.bincount(even) / 4000, [0.25] * 4, atol=0.03)
    np.testing.assert_allclose(np.bincount(weighted) / 4000, p / 8, atol=0.03)
    assert sorted(distinct) == [0, 2, 3]


def test_random_numbers_with_parameters():
    def forward(self, x):
        return x.clone().uniform_(2, 5), x.clone().normal_(1, 3), torch.normal(x + 4, 0.5)

    x = torch.zeros(4000)
    found = ircomp.interpret(export(model_of(forward), (x,)), seed=0)["main"](x)
    moments = [(y.mean(), y.std()) for y in found]
    np.testing.assert_allclose(moments, [(3.5, 0.75**0.5), (1, 3), (4, 0.5)], atol=0.15)


def test_unsupported_ops_are_listed_with_their_lines():
    def forward(self, x):
        y = torch.linalg.matrix_exp(x)
        return torch.linalg.matrix_exp(y), torch.mode(x)

    first = inspect.getsourcelines(forward)[1]
    with pytest.raises(ircomp.Error) as refusal:
        ircomp.read(export(model_of(forward), (torch.ones(3, 3),)))
    assert refusal.value.message.splitlines()[1:] == [
        f"  aten.linalg_matrix_exp.default: 2 of them, first at {__file__}:{first + 1}",
        f"  aten.mode.default: 1 of them, first at {__file__}:{first + 2}",
    ]


def test_writing_to_an_argument_is_refused():
    program = export(
        model_of(lambda self, x, total: total.add_(x) * 2), (torch.ones(3), torch.ones(3))
    )
    with pytest.raises(ircomp.Error, match="writes to its argument 'total'"):
        ircomp.read(program)


def test_files(tmp_path):
    path = saved(export(nn.Linear(3, 2), (torch.ones(4, 3),)), tmp_path)
    np.save(tmp_path / "x.npy", np.ones((4, 3), np.float32))
    assert "agrees" in output("check", path, "--input", f"input={tmp_path / 'x.npy'}")
    torch.save({"weight": torch.ones(3)}, tmp_path / "weights.pt2")
    (tmp_path / "cut.pt2").write_bytes(path.read_bytes()[:500])
    for name, problem in (
        ("weights", "torch.export.save"),
        ("cut", "truncated"),
        ("no", "cannot read"),
    ):
        outcome = command("opt", tmp_path / f"{name}.pt2")
        assert outcome.status == 1 and problem in outcome.err


@dataclasses.dataclass
class Batch:
    target: torch.Tensor


def test_containers_and_shared_weights_in_a_file(tmp_path):
    Pair = collections.namedtuple("Pair", "low high")
    torch.export.register_dataclass(Batch, serialized_type_name="tests.Batch")
    torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")

    def forward(self, batch, mode, *, extra):
        x = batch.target * 2 if len(extra["a-b"]) > 3 else batch.target
        return Pair(self.parts["a b"](x) + self.row, extra["a-b"].clamp(min=-torch.inf))

    dense = nn.Linear(3, 3)
    model = model_of(forward, parts=nn.ModuleDict({"a b": dense}), row=dense.weight.detach()[:, 1])
    given, extra = (Batch(torch.randn(2, 3)), "it's"), {"a-b": torch.randn(5)}
    shapes = [[None], None, {"a-b": [Dim.AUTO]}]
    program = export(model, given, {"extra": extra}, dynamic_shapes=shapes)
    main = ircomp.interpret(saved(program, tmp_path))["main"]
    found = main(**{"batch_target": given[0].target, "extra_a-b": extra["a-b"]})
    for name, expected in model(*given, extra=extra)._asdict().items():
        assert_close(found[name], expected)
    with pytest.raises(ircomp.Error):
        main(given[0].target, torch.ones(3))


@pytest.fixture(scope="module")
def entries():
    """Of a sound file."""
    model = model_of(lambda self, x: self.dense(x).sin(), dense=nn.Linear(2, 2))
    file = io.BytesIO()
    torch.export.save(export(model, (torch.ones(3, 2),), dynamic_shapes=([Dim.AUTO, None],)), file)
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def with_code(entries, place, marker):
    """The entries, with something in ``place`` that would make the folder ``marker``."""

    class MakesMarker:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    code, pickled = f"__import__('os').mkdir({str(marker)!r})", io.BytesIO()
    torch.save({"x": MakesMarker()}, pickled)
    entries, model = dict(entries), json.loads(entries["models/model.json"])
    module, config = model["graph_module"], "data/weights/model_weights_config.json"
    signature, node = module["module_call_graph"][0]["signature"], module["graph"]["nodes"][-1]
    path = [{"name": "", "arg": {"as_string": str(marker)}, "kind": 1}]
    match place:
        case "examples":
            entries["data/sample_inputs/model.pt"] = pickled.getvalue()
        case "older weights":
            entries["data/weights/model.pt"] = pickled.getvalue()
        case "weight":
            entries["data/weights/weight_0"] = pickled.getvalue()
            entries[config] = entries[config].replace(b'pickle": false', b'pickle": true')
        case "size" | "text in a size":
            size = module["graph"]["tensor_values"]["x"]["sizes"][0]["as_expr"]
            size["expr_str"] = code if place == "size" else f"Max({code!r}, 1)"
        case "guard":
            model["guards_code"] = [code]
        case "function":
            node.update(target="torch.os.mkdir", inputs=path)
        case "op":
            node.update(target="torch.ops.aten.from_file.default", inputs=path)
        case "node's name":
            node["name"] = f"y = {code}; z"
        case "weight's name":
            module["signature"]["input_specs"][0]["parameter"]["parameter_name"] = f'a"+{code}+"'
        case "argument's name":
            signature["forward_arg_names"] = [f"x={code}"]
        case "container":
            (marker.parent / "makes_marker.py").write_text(code)
            context = json.dumps({"__enum__": True, "fqn": "makes_marker:A", "name": "a"})
            spec = json.loads(signature["in_spec"])
            spec[1]["context"] = context
            signature["in_spec"] = json.dumps(spec)
    return entries | {"models/model.json": json.dumps(model)}


#: With the refusal, where the model cannot do without that part.
PLACES_FOR_CODE = {
    "examples": None, "argument's name": None, "container": None,
    "older weights": "weights are pickled", "weight": "'dense.weight' is a pickled object",
    "size": "is not arithmetic", "text in a size": "is not arithmetic", "guard": "it calls mkdir",
    "function": "torch.os.mkdir: 1 of them", "op": "aten.from_file.default: 1 of them",
    "node's name": "is not a name", "weight's name": "is not the name of a weight",
}  # fmt: skip


@pytest.mark.parametrize("place", PLACES_FOR_CODE)
def test_no_code_in_a_file_is_run(place, entries, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    marker, path = tmp_path / "marker", tmp_path / "model.ir"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in with_code(entries, place, marker).items():
            archive.writestr(f"model/{name}", data)
    if refusal := PLACES_FOR_CODE[place]:
        with pytest.raises(ircomp.Error, match=refusal):
            ircomp.read(path)
    elif place == "examples":
        assert "agrees" in output("check", path)
    else:
        assert ircomp.interpret(path)["main"](torch.ones(4, 2)).shape == (4, 2)
    assert not marker.exists()


def test_autocast_inside_a_model_counts_and_around_the_compiler_does_not():
    def forward(self, x):
        with torch.autocast("cpu"):
            narrow = torch.einsum("ij,jk->ik", x @ x, x)
        return narrow.float(), x @ x, self.dense(x)

    model, x = model_of(forward, dense=nn.Linear(3, 3)), torch.randn(3, 3)
    program = export(model, (x,))
    with torch.autocast("cpu"):
        main = ircomp.interpret(program)["main"]
    for found, expected in zip(main(x), model(x), strict=True):
        assert_close(found, expected)


def test_an_exception_in_a_reader_is_no_refusal(monkeypatch):
    from ircomp.frontends.torch.readers import READERS

    monkeypatch.setitem(READERS, "sin", lambda x: x.shape[7])
    with pytest.raises(IndexError) as fault:
        ircomp.read(export(model_of(lambda self, x: x.sin()), (torch.ones(2),)))
    assert "fault of ircomp" in fault.value.__notes__[0] and "aten.sin" in fault.value.__notes__[0]


def test_pytorch_is_optional():
    script = """
import sys, ircomp, ircomp.cli, ircomp.pipeline
assert "torch" not in sys.modules
sys.modules["torch"] = None
sys.exit(ircomp.cli.main(["opt", "model.pt2"]))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs PyTorch: pip install 'ircomp[torch]'" in done.stderr


def test_a_file_with_custom_ops_that_are_not_defined(tmp_path):
    library = torch.library.Library("elsewhere", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")

    def forward(self, x):
        return torch.ops.elsewhere.twice(x)

    path = saved(export(model_of(forward), (torch.ones(3),)), tmp_path)
    library._destroy()
    outcome = command("opt", path)
    assert outcome.status == 1
    assert f"elsewhere.twice.default: 1 of them, first at {__file__}" in outcome.err


def test_groups_of_rows_have_their_own_weights():
    def forward(self, x, ends):
        return torch._grouped_mm(x, self.weights.mT, ends)

    x, weights = torch.randn(9, 16).bfloat16(), torch.randn(3, 8, 16).bfloat16()
    model = model_of(forward, weights=weights)
    main = ircomp.compile(export(model, (x, torch.tensor([2, 5, 9]).int())))["main"]
    for ends in torch.tensor([[1, 6, 9], [0, 9, 9]]).int():
        np.testing.assert_allclose(np.float32(main(x, ends)), model(x, ends).float(), 2e-2, 2e-2)
    with pytest.raises(ircomp.Error, match="out of order"):
        main(x, np.int32([5, 2, 9]))


def test_check_names_the_node_that_is_read_wrongly(tmp_path, monkeypatch):
    from ircomp.frontends.torch.readers import READERS

    model = model_of(lambda self, x: self.dense(x).relu().sin() + x, dense=nn.Linear(3, 3))
    path = saved(export(model, (torch.ones(2, 3),)), tmp_path)
    monkeypatch.setitem(READERS, "sin", READERS["cos"])
    status, out, _ = command("check", path)
    assert status == 1 and "as it is read" in out and "aten.sin 'sin'" in out
