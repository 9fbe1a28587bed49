"""A user's passes in the pipeline: where they run, what is verified, and the caches."""

import re
from dataclasses import replace

import numpy as np
import pytest
from commands import command, output

import ircomp
from ircomp import pipeline
from ircomp.cache.libraries import Inputs
from ircomp.ops import build
from ircomp.ops.rewrite import Rewriter

ADD = """!t = tensor<4xf32>
func.func @main(%a: !t, %b: !t) -> !t {
  %sum = arith.addf %a, %b : !t
  return %sum : !t
}"""
PRODUCTS = """!t = tensor<8x8xf32>
func.func @main(%x: !t, %w: !t, %z: !t) -> !t {
  %a = linalg.matmul ins(%x, %w : !t, !t) outs(%z : !t) -> !t
  %b = linalg.matmul ins(%a, %w : !t, !t) outs(%z : !t) -> !t
  %c = linalg.matmul ins(%b, %x : !t, !t) outs(%z : !t) -> !t
  %d = linalg.matmul ins(%a, %c : !t, !t) outs(%b : !t) -> !t
  return %d : !t
}"""
SWAP = "import ircomp\ndef swap(m):\n  return ircomp.parse(str(m).replace('addf', '{}'))"
A, B = np.float32([1, 2, 3, 4]), np.float32([5, 6, 7, 8])


def swapping(name):
    return lambda module: ircomp.parse(str(module).replace("addf", name))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ir").write_text(ADD)
    (tmp_path / "mine.py").write_text(SWAP.format("mulf"))
    np.save("a.npy", A)
    np.save("b.npy", B)


@pytest.mark.parametrize("place", ["normalize", "form-dispatches", "plan-memory"])
def test_a_pass_runs_at_any_place(place):
    program = ircomp.compile("a.ir", after={place: swapping("mulf")})
    np.testing.assert_array_equal(program["main"](A, B), A * B)


def test_each_command_takes_a_pass(tmp_path):
    own = "--after", "normalize=mine.py:swap"
    output("compile", "a.ir", "-o", "a.so", *own, "--skip", "fuse-elementwise")
    np.testing.assert_array_equal(ircomp.load("a.so")["main"](A, B), A * B)
    for mode in ([], ["--interpret"]):
        output(
            "run", "a.ir", "--input", "a.npy", "--input", "b.npy", "--output", "y.npy", *own, *mode
        )
        np.testing.assert_array_equal(np.load("y.npy"), A * B)
    printed = output("opt", "a.ir", "--print-after-all", *own, "--skip", "fold-views")
    assert "after swap" in printed and "mulf" in printed and "fold-views" not in printed
    output("explain", "a.ir", "--html", "a.html", *own)
    assert "swap (after normalize)" in (tmp_path / "a.html").read_text()
    assert "after swap: DIFFERS" in output("repl", "a.ir", *own, stdin="step\nrun")
    assert "it is the input" in command("explain", "a.ir", "--html", "mine.py", *own).err


def test_the_repl_reloads_a_pass_and_the_file_that_it_imports(tmp_path):
    (tmp_path / "names.py").write_text("OP = 'mulf'")
    (tmp_path / "mine.py").write_text("import names\n" + SWAP.replace("'{}'", "names.OP"))
    edit = """py _ = __import__('pathlib').Path('names.py').write_text("OP = 'subf'")"""
    lines = ["until fold-views", "after normalize mine.py", "print", edit, "reload", "print"]
    before, after = output("repl", "a.ir", stdin="\n".join(lines)).split("read mine.py")
    assert "mulf" in before and "subf" in after and "mulf" not in after
    assert "\nfold-views: " in after


def test_the_repl_does_not_get_past_a_pass_that_has_failed(tmp_path):
    (tmp_path / "mine.py").write_text(SWAP.format("nothing"))
    (tmp_path / "mended.py").write_text(SWAP.format("mulf"))
    mend = "py _ = __import__('shutil').copy('mended.py', 'mine.py')"
    lines = ["\ufeffload a.ir", "step", mend, "reload", "step", "print", "save mine.py"]
    _, out, err = command("repl", "--after", "normalize=mine.py", stdin="\n".join(lines))
    assert "in the pass swap" in err and "mulf" in out
    assert "cannot write mine.py: it is the input" in err


def test_a_pass_in_a_home_that_does_not_exist():
    assert "No such file" in command("opt", "a.ir", "--after", "normalize=~no-one/mine.py").err


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--skip=form-dispatches", "form-dispatches cannot be skipped: plan-memory needs it"),
        ("--skip=plan-memory", "code generation needs it"),
        ("--skip=fuse-encodings", "only with hoist-encodings"),
        ("--skip=clone-producers,hoist-encodings,fuse-encodings", "cannot both be skipped"),
        ("--skip=fuse", "unknown pass 'fuse'"),
        ("--after=fuse=mine.py", "unknown pass 'fuse'"),
        ("--after=normalize=mine.py:other", "it has swap"),
        ("--after=normalize=absent.py", "No such file"),
        ("--after=mine.py", "such as normalize=mine.py:swap"),
    ],
)
def test_a_bad_option_gets_a_message(option, message):
    status, _, err = command("compile", "a.ir", "-o", "a.so", option)
    assert status and message in err


class Stale(Rewriter):
    """It reads the old result, which is no longer computed."""

    def visit(self, op):
        if op.kind.name != "arith.addf":
            return self.copy(op)
        return [build.scalar(self, "arith.negf", op.result)]


def stale(module):
    return Stale().module(module)


def resultless(module):
    return module.with_functions(
        [replace(f, body=replace(f.body, results=())) for f in module.functions]
    )


def one_buffer(module):
    return ircomp.parse(re.sub(r"buffers = \[[1-9]\]", "buffers = [0]", str(module)))


@pytest.mark.parametrize(
    ("text", "after", "message"),
    [
        (ADD, {"normalize": stale}, r":3:.*the pass stale .*arith.negf reads .*not defined"),
        (ADD, {"normalize": resultless}, r"the pass resultless .*@main returns \(\)"),
        (ADD, {"select-kernels": lambda _: ircomp.parse(ADD)}, "is in no dispatch"),
        (
            PRODUCTS,
            {"plan-memory": one_buffer},
            "the pass one_buffer .*memory plan is wrong: .* buffer 0",
        ),
    ],
    ids=["scope", "results", "stage", "buffers"],
)
def test_what_a_pass_returns_is_verified(text, after, message):
    with pytest.raises(ircomp.Error, match=message):
        ircomp.compile(ircomp.parse(text), after=after)


def test_the_interpreter_refuses_to_read_a_buffer_that_was_reused():
    options = pipeline.options_of("host", "f32")
    planned = pipeline.run_passes(ircomp.parse(PRODUCTS), pipeline.PASSES, options)
    ones = np.ones((8, 8), np.float32)
    assert ircomp.interpret(planned)["main"](ones, ones, ones)[0, 0] == 9 * 585 * 8 + 73
    with pytest.raises(ircomp.Error, match="memory plan is wrong"):
        ircomp.interpret(one_buffer(planned))["main"](ones, ones, ones)


@pytest.mark.parametrize(("place", "entries"), [("normalize", 3), ("select-kernels", 1)])
def test_the_cache_knows_a_pass_by_what_it_does(place, entries, tmp_path):
    for name, expected in [("mulf", A * B), ("subf", A - B), ("mulf", A * B), (None, A + B)]:
        program = ircomp.compile("a.ir", cache="kept", after=name and {place: swapping(name)})
        np.testing.assert_array_equal(program["main"](A, B), expected)
    assert len(list((tmp_path / "kept").glob("*.ircomp"))) == entries


@pytest.mark.parametrize("indent", ["", "  "], ids=["at the top", "in the pass"])
def test_an_edit_to_a_package_that_a_pass_imports_takes_effect(indent, tmp_path):
    lines = ["def swap(m):", "  return ircomp.parse(str(m).replace('addf', OP))"]
    lines.insert(bool(indent), f"{indent}from my_helpers.names import OP")
    (tmp_path / "mine.py").write_text("\n".join(["import ircomp", *lines]))
    (tmp_path / "my_helpers").mkdir()
    for name, expected in [("mulf", A * B), ("subf", A - B)]:
        (tmp_path / "my_helpers" / "names.py").write_text(f"OP = {name!r}")
        program = ircomp.compile("a.ir", cache="kept", after={"normalize": "mine.py:swap"})
        np.testing.assert_array_equal(program["main"](A, B), expected)


def test_the_cache_of_libraries_does_not_serve_an_edited_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("IRCOMP_CACHE", str(tmp_path / "kept"))
    for name, expected in [("mulf", A * B), ("subf", A - B)]:
        (tmp_path / "mine.py").write_text(SWAP.format(name))
        program = Inputs(["a.ir"]).compiled(lambda: "a.ir", after={"normalize": "mine.py:swap"})
        np.testing.assert_array_equal(program["main"](A, B), expected)
