"""The REPL's line editor: history, completion and highlighting."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples, to_formatted_text
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.lexers import Lexer

from ircomp import pipeline
from ircomp.cli.repl import COMMANDS, Repl
from ircomp.ir.highlight import as_ansi
from ircomp.targets.options import PRECISIONS
from ircomp.targets.target import BASES

#: A pasted model does not belong in the history.
_LONGEST_REMEMBERED = 20_000


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        if len(string) <= _LONGEST_REMEMBERED:
            with suppress(OSError):
                super().store_string(string)


def _history() -> History:
    try:
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "ircomp")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "history").open("a+").close()
        return _History(folder / "history")
    except (OSError, RuntimeError):
        return InMemoryHistory()


class _Editor(Completer, Lexer):
    def __init__(self, repl: Repl) -> None:
        self.repl = repl

    def _choices(self, command: str) -> dict[str, str]:
        """What may follow a command, each with a description."""
        if command in ("", "help"):
            return {name: entry.summary for name, entry in COMMANDS.items()}
        if command in ("until", "step"):
            extra = pipeline.OTHER_PASSES if command == "step" else []
            return {entry.name: entry.summary for entry in (*pipeline.PASSES, *extra)}
        if command == "target":
            return dict.fromkeys(["host", *BASES], "")
        if command == "precision":
            return dict.fromkeys(PRECISIONS, "")
        if command in ("print", "layout", "run") and self.repl.session.history:
            listing = self.repl.session.state.listing
            functions = {f"@{name}": "" for name in listing.functions if command != "layout"}
            values = (value for value in listing.names if value.is_tensor and command != "run")
            return functions | {listing.names[value]: str(value.type) for value in values}
        return {}

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        if self.repl.pasted or self.repl.in_python:
            return
        *before, word = document.current_line_before_cursor.lstrip().split(" ")
        command = before[0] if before else ""
        for choice, description in self._choices(command).items():
            if choice.startswith(word):
                yield Completion(choice, -len(word), display_meta=description)
        if command in ("load", "step", "save", "run", "loops", "llvm", "asm"):
            for found in PathCompleter(expanduser=True).get_completions(Document(word), event):
                slash = "/" if found.display_text.endswith("/") else ""
                yield Completion(found.text + slash, display=found.display)

    def lex_document(self, document: Document) -> Callable[[int], StyleAndTextTuples]:
        def line(number: int) -> StyleAndTextTuples:
            text = document.lines[number]
            plain = self.repl.in_python or text.partition(" ")[0] in COMMANDS
            is_ir = not plain and text.isprintable()
            return to_formatted_text(ANSI(as_ansi(text)) if is_ir else text)

        return line


def line_reader(repl: Repl) -> Callable[[], str]:
    if not sys.stdout.isatty():
        return lambda: input(repl.prompt)
    editor = _Editor(repl)
    session: PromptSession[str] = PromptSession(
        history=_history(), completer=editor, lexer=editor, complete_while_typing=False
    )
    return lambda: session.prompt([("bold", repl.prompt)])
