"""The ``ircomp`` command. Each subcommand is a module with ``run(args) -> int``, imported only
when it is asked for, so that ``--help`` answers at once."""

from __future__ import annotations

import atexit
import errno
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from ircomp.cli.arguments import parser
from ircomp.cli.signals import ENDING, handling
from ircomp.errors import Error
from ircomp.garbage import collect_seldom

#: Windows has no name for it.
_SIGPIPE = 13


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 for a fault of the input, or 2 for bad usage."""
    _prepare_streams()
    args = parser().parse_args(argv)
    collect_seldom()
    atexit.register(gc.freeze)  # Or else Python would search and free them all as it exits.
    try:
        with handling(_leave, *ENDING):
            status: int = importlib.import_module(f"ircomp.cli.{args.module}").run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        _discard_output()
        if _is_closed_pipe(error):
            return 128 + _SIGPIPE
        failure = Error(": ".join(str(x) for x in (error.filename, error.strerror) if x))
    except MemoryError:
        failure = Error("out of memory")
    except Error as error:
        failure = error
    print(failure, file=sys.stderr)
    return 1


def _is_closed_pipe(error: OSError) -> bool:
    """Windows calls writing to one an invalid argument."""
    is_invalid = error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_invalid)


def _leave(number: int, frame: object) -> None:
    """An exception lets child processes and temporary files be cleaned up on the way out."""
    raise SystemExit(128 + number)


def _prepare_streams() -> None:
    """A closed stream acts as an empty one, and any text can be printed in any locale."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdin, sys.stdout, sys.stderr) if sys.platform == "win32" else ():
        if isinstance(stream, io.TextIOWrapper):  # Pipes would have the old code page.
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def _discard_output() -> None:
    """Or else Python would fail to flush it once more as it exits."""
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
