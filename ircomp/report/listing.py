"""IR for reading: parts of a module without its weights, and what a pass changed."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence

from ircomp.ir import Block, Module, Op, Value
from ircomp.ops.control import Dispatch
from ircomp.ops.writer import Writer

_ALIAS = re.compile(r"#(?:map|encoding)\d*\b")
_NUMBERED = re.compile(r"%\d+\b|(?<=\w)_\d+\b")


class Listing(Writer):
    """Each function and op, with the names that its values have in the whole module's text."""

    def __init__(self, module: Module) -> None:
        super().__init__(module.globals, elide=True)
        self.module = module
        self.ops: dict[Op, str] = {}
        self.functions = {function.name: self.function(function) for function in module.functions}
        self._definitions = {name: text for text, name in self.aliases.items()}

    def op(self, op: Op) -> str:
        text = super().op(op)
        self.ops[op] = textwrap.dedent("  " * self._depth + text)
        return text

    @property
    def text(self) -> str:
        return self.preamble() + "\n".join(self.functions.values())

    def expanded(self, text: str) -> str:
        return _ALIAS.sub(lambda name: self.expanded(self._definitions.get(name[0], "")), text)

    def with_aliases(self, text: str) -> str:
        """``text`` after the definitions of the aliases that it uses."""
        used = set(_ALIAS.findall(text))
        used.update(_ALIAS.findall(" ".join(self._definitions.get(name, "") for name in used)))
        return "".join(f"{n} = {d}\n" for n, d in self._definitions.items() if n in used) + text

    def dispatches(self) -> list[Op]:
        ops = (op for function in self.module.functions for op in function.body.walk())
        return [op for op in ops if isinstance(op.kind, Dispatch)]

    def named(self, name: str) -> list[Value]:
        """Regions use names again, so those of the outermost level that has the name are meant."""
        blocks: list[Block] = [function.body for function in self.module.functions]
        while blocks:
            ops = [op for block in blocks for op in block.ops]
            values = [arg for block in blocks for arg in block.args]
            values += [result for op in ops for result in op.results]
            if found := [value for value in values if self.names.get(value) == name]:
                return found
            blocks = [region for op in ops for region in op.regions]
        return []

    def users(self, value: Value) -> list[Op]:
        return [op for op in self.ops if value in op.operands]


def _shortest_edit(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Marks along a longest common subsequence. difflib would pair one layer of a model with
    another that looks the same, and show all that lies between as changed."""
    places: dict[str, int] = defaultdict(int)
    for position, line in enumerate(new):
        places[line] |= 1 << position
    # The usual table, a row to an integer: bit j of row i says that new[j] adds nothing to old[:i].
    rows = [(1 << len(new)) - 1]
    for line in old:
        matched = rows[-1] & places[line]
        rows.append((rows[-1] + matched | rows[-1] - matched) & rows[0])
    marks, i, j = [], len(old), len(new)
    while i or j:
        if i and j and old[i - 1] == new[j - 1]:
            mark, i, j = " ", i - 1, j - 1
        elif j and rows[i] >> j - 1 & 1:
            mark, j = "+", j - 1
        else:
            mark, i = "-", i - 1
        marks.append(mark)
    return marks[::-1]


def changes(before: Listing, after: Listing) -> list[tuple[str, str]]:
    """All lines, marked with a space, ``-`` or ``+``. Indenting and renumbering are no change."""
    old, new = before.text.splitlines(), after.text.splitlines()
    old_keys, new_keys = [
        [_NUMBERED.sub("", listing.expanded(line)).strip() for line in lines]
        for listing, lines in ((before, old), (after, new))
    ]
    lines = {"-": iter(old), "+": iter(new)}
    marked = []
    for mark in _shortest_edit(old_keys, new_keys):
        if mark == " ":
            next(lines["-"])
        marked.append((mark, next(lines.get(mark, lines["+"]))))
    return marked
