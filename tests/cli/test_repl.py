"""The REPL, from a pipe and on a pseudo-terminal."""

import os
import pty
import re
import runpy
import select
import subprocess

import numpy as np
import onnx
import pytest
from commands import COMMAND, EXAMPLES, ROOT, command, output

import ircomp
from ircomp import pipeline
from ircomp.cli.repl import COMMANDS
from ircomp.report.compare import verdict
from ircomp.report.listing import Listing, changes
from ircomp.targets import Options, parse_target

DENSE = EXAMPLES / "dense.ir"
NEGATE = """
// Braces in a comment { do not count.
func.func @main(%x: f32) -> f32 {
  %y = func.call @negate(%x) : (f32) -> f32
  return %y : f32
}
func.func private @negate(%x: f32) -> f32 {
  %y = arith.negf %x : f32
  return %y : f32
}
"""


def session(*lines, file=DENSE):
    status, out, err = command("repl", file, "--target", "x86-64-v3", stdin="\n".join(lines))
    assert (status, err) == (0, "")
    return out


def test_a_piped_session_prints_the_encoded_ir():
    out = session("passes", "until set-encoding", "print", "quit", "nonsense")
    assert "next  normalize" in out and "\x1b" not in out
    assert "iree_encoding.set_encoding %x" in out and "linalg.pack" not in out


def test_going_forward_and_back():
    original = session("print").partition("\n")[2]
    assert session("step", "step", "undo", "undo", "print").endswith(original)
    direct = session("until set-encoding", "print").partition("#map")[2]
    assert session("until plan-memory", "until set-encoding", "print").endswith(direct)
    diff = session("until set-encoding", "diff")
    assert re.search(r"(?m)^\+ .*set_encoding", diff) and re.search(r"(?m)^- .*linalg.matmul", diff)
    assert not re.search(r"(?m)^[+-] .*arith.addf", diff)


def test_a_diff_of_repeated_layers_is_minimal():
    def chain(names):
        ops = "".join(
            f"%{n + 1} = math.{name} %{n} : f32\n" for n, name in enumerate(names.split())
        )
        return Listing(ircomp.parse(f"func.func @f(%0: f32) {{ {ops} return }}"))

    marked = changes(
        chain("exp sin cos tan " * 2 + "exp sin cos"),
        chain("exp sin log cos tan " + "exp sin cos tan exp sin"),
    )
    assert [(mark, line.split()[2]) for mark, line in marked if mark != " "] == [
        ("+", "math.log"),
        ("-", "math.cos"),
    ]


def test_printing_parts():
    value = session("print %product")
    assert re.search(r"(?s)made from.*linalg.fill.*dense.ir:14.*linalg.matmul.*users.*addf", value)
    assert "%x is an argument" in session("print %x") and "func.func" in session("print @main")
    dispatch = session("until form-dispatches", "print 0")
    assert "flow.dispatch.region" in dispatch and "func.func" not in dispatch


def test_layouts_follow_the_target():
    lines = ["layout %b", "until evaluate-constants", "target x86-64", "layout %b"]
    before, after = re.findall(r"tiles of 1x(\d+)", session(*lines, file=EXAMPLES / "matmul.ir"))
    assert int(before) % 8 == 0 and int(after) % 4 == 0 and int(after) < int(before)


def test_run_compares_with_the_original(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([[1, 2, 3, 4]]))
    run = f"run {tmp_path}/x.npy"
    change = "py module = ircomp.parse(str(module).replace('addf', 'subf'))"
    out = session("target host", "until evaluate-constants", run, change, run)
    assert "[[ 1.5  0.  10. ]]" in out
    assert re.findall(r": (matches|DIFFERS)", out) == ["matches"] * 2 + ["DIFFERS"] * 2


def test_verdicts():
    nan, one = np.float32([np.nan, np.inf, 1]), np.float32([1, np.inf, 1])
    assert verdict([nan], [nan]) == "matches exactly"
    assert verdict([one], [nan]).startswith("DIFFERS in 1 of the 3")
    assert verdict([one + 1e-6], [one]).startswith("matches, within")
    assert verdict([np.int64([2**60 + 1])], [np.int64([2**60])]).startswith("DIFFERS")


def test_saving_code_and_plans(tmp_path):
    out = session(
        "until fuse-encodings",
        f"save '{tmp_path}/a b.ir'",
        "llvm",
        f"asm {tmp_path}/s",
        "plan",
        "explain",
    )
    assert "define internal" in out and "footprint" in out and "kernel" in out
    assert "vfmadd" in (tmp_path / "s").read_text()
    y = ircomp.interpret(ircomp.read(tmp_path / "a b.ir"))["main"](np.float32([[1, 2, 3, 4]]))
    assert y.tolist() == [[1.5, 0, 10]]


def test_pasted_ir_and_python():
    out = session(
        NEGATE, "py", "for f in module.functions:", "  print(f.name * 2)", "", "exit()", "py 6 * 7"
    )
    assert "loaded @main(%x: f32)" in out and "negatenegate\nmainmain\n42\n" in out


def test_it_survives_errors():
    wrong = ["print", "load missing.ir", f"load {DENSE}", "undo", "diff", "stpe", "until", "until x", "print %no", "print 7",
             "layout %zero", "target z80", "precision f3", "plan x", "run a b", "save /", "save '", "func.func @f( {", "py 1 / 0"]  # fmt: skip
    status, out, err = command("repl", stdin="\n".join([*wrong, "print @main"]))
    assert status == 0 and "linalg.matmul" in out
    assert err.count("error: ") == len(wrong) - 2 and "internal" not in err
    assert "try `step`" in err and "<pasted>:1:" in err and "ZeroDivisionError" in err


def test_help_and_the_manual_name_every_command():
    listed, manual = session("help"), (ROOT / "docs/repl.md").read_text()
    assert all(f"\n{name}" in listed and f"`{name}" in manual for name in COMMANDS)


def test_help_for_one_command():
    out = session("help step")
    assert "FILE.py:FUNCTION" in out and "undo" not in out
    assert "try `layout`" in command("repl", stdin="help layuot").err


def test_loading_a_model_with_a_fixed_dim(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "make_onnx.py"), run_name="__main__")
    out = session("load model.onnx batch=7", "target host", "until plan-memory", "run")
    assert "tensor<7x4xf32>" in out and out.count(": matches") == 2


def test_loading_an_exported_program(tmp_path):
    torch = pytest.importorskip("torch")
    exported = torch.export.export(torch.nn.Linear(4, 3), (torch.ones(2, 4),))
    torch.export.save(exported, tmp_path / "linear.pt2")
    out = session("print %p_weight", "until set-encoding", "print", file=tmp_path / "linear.pt2")
    assert "users of %p_weight" in out and "set_encoding" in out


@pytest.fixture
def layer(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        layer (float[8, 64] x) => (float[8, 32] y) { y = MatMul(x, w) }""")
    weights = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "onnx::MatMul_7"))
    model.graph.node[0].input[1] = "onnx::MatMul_7"
    onnx.save(model, tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"


def test_a_models_weights_have_their_names(layer):
    out = session("layout onnx::MatMul_7", "until plan-memory", "print %onnx_MatMul_7", file=layer)
    packed = re.search(r"64x32xf32 as (\w+), tiles", out)[1]
    assert re.search(rf"%onnx_MatMul_7 = arith.constant .* tensor<{packed}xf32>", out)


def test_the_precision_reaches_every_command(layer):
    def printed(*lines):
        return output("repl", layer, "--precision", "int8", stdin="\n".join(lines))

    assert "xi8>" in printed("until lower-precision", "print") and "xi8" in printed("explain")
    assert "roundeven" in printed("loops") and "64x32xi8" in printed("layout onnx::MatMul_7")
    assert "x32xi4" in printed("precision int4", "layout onnx::MatMul_7")
    assert "64x32xbf16" in printed("precision bf16", "layout onnx::MatMul_7")
    assert output("plan", layer, "--precision", "int8") in printed("plan")
    out = printed("step", "run", "until set-encoding", "run")
    assert "interpreted after normalize: matches" in out
    errors = re.findall(r"an error of (.*)% in int8", out)
    assert len(errors) == 3 and all(0.1 < float(error) < 3 for error in errors)


def test_changing_the_precision_redoes_the_passes(layer):
    def direct(*flags):
        return output("opt", layer, "--until", "set-encoding", "--elide", *flags)

    lines = ["until set-encoding", "step normalize", "precision int8"]
    out = session(*lines, "print", file=layer)
    assert "the precision is f32, and `precision` sets" in out and "undid normalize" in out
    assert out.endswith(direct("--target", "x86-64-v3", "--precision", "int8"))
    out = session(*lines, "target armv8.6-a", "print", file=layer)
    assert out.endswith(direct("--target", "armv8.6-a", "--precision", "int8"))
    assert session(*lines, "precision f32", "print", file=layer).endswith(direct())


def test_a_pass_from_a_file_is_read_each_time(tmp_path):
    file = tmp_path / "mine.py"
    wrong = "import ircomp\ndef swap(m):\n  return ircomp.parse(str(m).replace('addf', 'subf'))"
    file.write_text(wrong)
    keep = "def keep(m): return m"
    edit = f"py _ = __import__('pathlib').Path('{file.as_posix()}').write_text('{keep}')"
    out = session("target host", f"step {file}", "run", "undo", edit, f"step {file}:keep", "step")
    assert "interpreted after swap: DIFFERS" in out and "keep: no change" in out
    assert "\nnormalize: " in out


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(m):\n  return m.nothing", "mine.py:2:10: error: AttributeError"),
        ("def f(m):\n  exit(3)", "mine.py:2:3: error: SystemExit"),
        ("def f(m:", "mine.py:1:"),
        ("def f(m): return str(m)", "returned an object of type str, but it must return a Module"),
        ("def f(): pass", "takes 0 positional arguments"),
        ("def f(m): pass\ndef g(m): pass", "mine.py:FUNCTION: it has f, g"),
        ("def f(m): return m.with_functions([None])", "the pass f returned bad IR"),
        (None, "No such file"),
    ],
)
def test_a_faulty_file_of_passes(source, message, tmp_path):
    if source:
        (tmp_path / "mine.py").write_text(source)
    status, _, err = command("repl", DENSE, stdin=f"step {tmp_path}/mine.py\nundo")
    assert status == 0 and message in err and "nothing to undo" in err


@pytest.mark.parametrize("name", ["dense", "mlp", "quantized_matmul", "unary_producers"])
def test_tensors_keep_their_names_from_dispatches_to_the_end(name):
    module, options = ircomp.read(EXAMPLES / f"{name}.ir"), Options(parse_target("x86-64-v3"))
    start = pipeline.passes_until("form-dispatches")
    module = pipeline.run_passes(module, start[:-1], options)
    named = (value for value in Listing(module).names if value.is_tensor)
    names = {value.name for value in named if value.name[:1].isalpha()}
    assert len(names) > 4
    for entry in pipeline.PASSES[len(start) - 1 :]:
        module = entry.run(module, options)
        assert names <= {value.name for value in Listing(module).names}, entry.name


def test_layout_looks_ahead_through_producers_and_from_numbered_values(tmp_path):
    def layout(*lines, file=EXAMPLES / "quantized_matmul.ir"):
        return re.search(r" on x86-64-v3: (.*)", session(*lines, file=file))[1]

    expected = layout("until fuse-encodings", "layout %quantized")
    assert "tiles of 1x16" in expected and layout("layout %quantized") == expected
    numbered = (EXAMPLES / "quantized_matmul.ir").read_text().replace("%quantized", "%0")
    (tmp_path / "numbered.ir").write_text(numbered)
    assert layout("layout %0", file=tmp_path / "numbered.ir") == expected
    assert "gone after defer-divisions" in session(
        "layout %weights", file=EXAMPLES / "attention.ir"
    )


def test_explain_says_when_it_ignores_the_steps():
    note = "(for dense.ir as it was loaded, not the IR after normalize)"
    assert note in session("step", "explain") and "as it was loaded" not in session("explain")


def test_a_pass_that_cannot_apply_says_why():
    early = session("step clone-producers", "step encode-state", "step", "step normalize")
    assert "no dispatch before form-dispatches" in early and "there is no state" in early
    assert "normalize: no change: it has run already" in early
    late = session("until plan-memory", "step propagate-encodings")
    assert "materialize-encodings has left no encoding" in late


def test_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {
        "XDG_STATE_HOME": str(tmp_path),
        "TERM": "xterm",
        "NO_COLOR": "",
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }
    child = subprocess.Popen(
        [*COMMAND, "repl", DENSE],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=environment,
        start_new_session=True,
    )

    def type_and_see(keys, *expected):
        os.write(ours, keys.encode())
        seen = b""
        while not re.search(b".*".join(re.escape(part.encode()) for part in expected), seen, re.S):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1 << 16)

    try:
        type_and_see("", "(dense.ir)>")
        type_and_see("until set-e\t", "ncoding")
        type_and_see("\r", "(set-encoding)>")
        type_and_see("print 0\r", "\x1b[35miree_encoding.set_encoding", "(set-encoding)>")
        type_and_see("\x1b[A", "print 0")
        type_and_see("\x03", "\x1b[?2004h", "(set-encoding)>")
        type_and_see(f"\x1b[200~{NEGATE}\x1b[201~\r", "loaded @main(%x: f32)", "(pasted)>")
        os.write(ours, b"\x04")
        assert child.wait(60) == 0
    finally:
        child.kill()
        child.wait()
        os.close(ours)
        os.close(theirs)
    assert "until set-encoding" in (tmp_path / "ircomp/history").read_text()
