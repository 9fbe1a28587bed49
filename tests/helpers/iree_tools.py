"""IREE as a judge of printed text."""

import subprocess
import sys

import pytest


def iree_opt(text):
    """The text as IREE prints it. The test fails if IREE refuses it."""
    pytest.importorskip("iree.compiler")
    tool = [sys.executable, "-m", "iree.compiler.tools.scripts.iree_opt"]
    done = subprocess.run(tool, input=text, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
