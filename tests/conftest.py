"""What the tests need in order to run on Windows."""

import platform
import sys
from pathlib import Path
from types import ModuleType

import pytest

if sys.platform == "win32":
    from ircomp import host
    from ircomp.backend import systems

    # Tests call the libraries that they load m.so. Here those have to be DLLs, whatever their name.
    systems._SYSTEMS["linux"] = (".linux", "Linux")

    # Tests ask for it by Linux's name.
    platform.machine = lambda: host.ARCH
    # test_repl.py imports it for one test.
    sys.modules["pty"] = ModuleType("pty")

    _LISTED = Path(__file__).with_name("not_on_windows.txt").read_text().splitlines()
    _LEFT_OUT = [line for line in _LISTED if line and not line.startswith("#")]
    collect_ignore = [line for line in _LEFT_OUT if line.endswith(".py")]

    def pytest_collection_modifyitems(items):
        for item in items:
            if item.nodeid.removeprefix("tests/").startswith(tuple(_LEFT_OUT)):
                item.add_marker(pytest.mark.skip(reason="it is listed in not_on_windows.txt"))
