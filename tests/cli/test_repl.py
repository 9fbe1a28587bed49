"""The REPL, from a pipe and on a pseudo-terminal."""

import os
import pty
import re
import select
import subprocess

import numpy as np
from commands import COMMAND, EXAMPLES, ROOT, command

import ircomp
from ircomp.cli.repl import COMMANDS
from ircomp.report.compare import verdict
from ircomp.report.listing import Listing, changes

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
    lines = ["layout %b", "until sink-packs", "target x86-64", "layout %b"]
    before, after = re.findall(r"tiles of 1x(\d+)", session(*lines, file=EXAMPLES / "matmul.ir"))
    assert int(before) % 8 == 0 and int(after) % 4 == 0 and int(after) < int(before)


def test_run_compares_with_the_original(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([[1, 2, 3, 4]]))
    run = f"run {tmp_path}/x.npy"
    change = "py module = ircomp.parse(str(module).replace('addf', 'subf'))"
    out = session("target host", "until sink-packs", run, change, run)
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
             "layout %zero", "target z80", "plan x", "run a b", "save /", "save '", "func.func @f( {", "py 1 / 0"]  # fmt: skip
    status, out, err = command("repl", stdin="\n".join([*wrong, "print @main"]))
    assert status == 0 and "linalg.matmul" in out
    assert err.count("error: ") == len(wrong) - 2 and "internal" not in err
    assert "try `step`" in err and "<pasted>:1:" in err and "ZeroDivisionError" in err


def test_help_and_the_manual_name_every_command():
    listed, manual = session("help"), (ROOT / "docs/repl.md").read_text()
    assert all(f"\n{name}" in listed and f"`{name}" in manual for name in COMMANDS)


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
