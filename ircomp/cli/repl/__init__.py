"""``ircomp repl``: lines from a terminal or a pipe become commands, pasted IR or Python."""

from __future__ import annotations

import code
import difflib
import re
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

import ircomp
from ircomp.cli.compiling import options_from
from ircomp.cli.repl import session
from ircomp.cli.repl.session import Help, Session, State
from ircomp.errors import Error
from ircomp.frontends import mlir
from ircomp.ir import Module
from ircomp.report.text import table

COMMANDS = session.COMMANDS | {
    "py": Help(
        "py [CODE]",
        "run Python, in which `module` can be read and replaced",
        "Without CODE, lines are Python until exit(). `target`, `np` and `ircomp` are there too.",
    ),
    "help": Help("help [COMMAND]", "list the commands, or describe one"),
    "quit": Help("quit", "leave; so does Ctrl-D"),
}
_STARTS_IR = re.compile(r'\s*(//|[#!]\w|"?(module|builtin\.|func\.|util\.|flow\.))')
_STRING_OR_COMMENT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|//.*')


class Quit(Exception):
    pass


class Repl:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.pasted: list[str] = []
        self._open_braces, self._has_closed = 0, False
        self.in_python = self._unfinished = False
        self._names: dict[str, object] = {"np": np, "ircomp": ircomp}
        self._console = code.InteractiveConsole(self._names)

    @property
    def prompt(self) -> str:
        if self.pasted or self._unfinished:
            return "... "
        if self.in_python:
            return ">>> "
        return f"ircomp ({self.session.state.label})> " if self.session.history else "ircomp> "

    @contextmanager
    def surviving(self) -> Iterator[None]:
        """Report any failure, and keep the session as it was."""
        try:
            yield
        except (Quit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            _complain("interrupted")
        except Error as error:
            _complain(str(error))
        except OSError as error:
            _complain(f"error: {error}")
        except Exception as error:
            _complain(f"internal error: {traceback.format_exception_only(error)[-1].strip()}")
        sys.stdout.flush()

    def feed(self, line: str) -> None:
        name, rest = [*line.split(maxsplit=1), "", ""][:2]
        name = {"exit": "quit", "?": "help"}.get(name, name)
        if self.pasted and name in COMMANDS and not line[0].isspace():
            self.end_paste()
        with self.surviving():
            if self.in_python:
                self._python(line)
            elif self.pasted or _STARTS_IR.match(line):
                self._paste(line)
            elif name and name != "#":
                self._command(name, rest)

    def _command(self, name: str, rest: str) -> None:
        if name == "quit":
            raise Quit
        if name == "help":
            _help(rest.strip())
        elif name == "py" and rest:
            self._python(rest)
            self._python("")
        elif name == "py":
            self.in_python = True
            print("Python, with module, target, np and ircomp. Leave with exit() or Ctrl-D.")
        elif name in COMMANDS:
            self.session.command(name, rest)
        else:
            raise _unknown(name)

    def _paste(self, line: str) -> None:
        self.pasted.append(line)
        bare = _STRING_OR_COMMENT.sub("", line)
        self._open_braces += bare.count("{") - bare.count("}")
        self._has_closed |= "}" in bare and not bare.lstrip().startswith(("#", "!"))

    def pause(self) -> None:
        """The user has stopped typing, so IR whose braces are closed is all there."""
        if self._has_closed and self._open_braces <= 0:
            self.end_paste()

    def end_paste(self) -> None:
        text = "\n".join(self.pasted)
        self.cancel()
        if _STRING_OR_COMMENT.sub("", text).strip():
            with self.surviving():
                self.session.start("pasted", mlir.parse(text, "<pasted>"))

    def cancel(self) -> None:
        self.pasted, self._open_braces, self._has_closed = [], 0, False
        self._console.resetbuffer()
        self._unfinished = False

    def _python(self, line: str) -> None:
        history = self.session.history
        before = history[-1].module if history else None
        # The built-in exit() would close standard input.
        self._names.update(module=before, target=self.session.machine, exit=sys.exit, quit=sys.exit)
        try:
            self._unfinished = self._console.push("exit()" if line in ("exit", "quit") else line)
        except SystemExit:
            self.in_python = False
            self.cancel()
        if isinstance(module := self._names.get("module"), Module) and module is not before:
            history.append(State("py", module, history[-1].done if history else 0))


def _unknown(name: str) -> Error:
    close = "".join(f"`{x}` or " for x in difflib.get_close_matches(name, COMMANDS, 1))
    return Error(f"unknown command {name[:40]!r}: try {close}`help`")


def _help(name: str) -> None:
    if not name:
        print("\n".join(table([(entry.usage, entry.summary) for entry in COMMANDS.values()], "<<")))
        print("Paste IR to load it. Tab completes commands, passes, values and files.")
    elif name in COMMANDS:
        usage, summary, details = COMMANDS[name]
        print(f"{usage}\n{summary[0].upper()}{summary[1:]}.\n{details}".rstrip())
    else:
        raise _unknown(name)


def _complain(message: str) -> None:
    sys.stdout.flush()
    print(message, file=sys.stderr)


def _converse(repl: Repl, read: Callable[[], str]) -> None:
    print("Type `help` for the commands, or paste IR.")
    while True:
        try:
            text = read()
        except KeyboardInterrupt:
            repl.cancel()
            continue
        except EOFError:
            if not repl.in_python and not repl.pasted:
                return
            repl.in_python = False
            repl.end_paste()
            continue
        for line in text.split("\n"):
            repl.feed(line)
        repl.pause()


def run(args: Namespace) -> int:
    repl = Repl(Session(options_from(args)))
    if args.file == "-":
        args.usage_error("standard input is for commands, among which IR may be pasted")
    if args.file:
        repl.session.load(args)
    try:
        if sys.stdin.isatty():
            from ircomp.cli.repl.prompt import line_reader

            _converse(repl, line_reader(repl))
        else:
            for line in sys.stdin.buffer:
                repl.feed(line.decode("utf-8-sig", "replace").rstrip("\r\n"))
            repl.end_paste()
    except Quit:
        pass
    return 0
