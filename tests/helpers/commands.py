"""Running the ircomp command in tests: in this process for speed, or as users do."""

import contextlib
import io
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from ircomp.cli import main

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
COMMAND = [sys.executable, "-m", "ircomp"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments, stdin=""):
    out, err = io.StringIO(), io.StringIO()
    given = io.TextIOWrapper(io.BytesIO(stdin.encode()))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            with mock.patch("sys.stdin", given):
                status = main(list(map(str, arguments)))
        except SystemExit as leaving:
            status = leaving.code
    return Outcome(status, out.getvalue(), err.getvalue())


def output(*arguments, stdin=""):
    outcome = command(*arguments, stdin=stdin)
    assert outcome.status == 0, outcome.err
    return outcome.out


def process(*arguments, stdin=""):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=120
    )
    return Outcome(done.returncode, done.stdout, done.stderr)
