"""A program with the calls to make of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ircomp.ir import Array, Function, Module
from ircomp.ops.writer import Writer

#: Of a larger array, only the corners are shown.
_SHOWN_ELEMENTS = 100


class Call(NamedTuple):
    """A call of ``main`` in one of the program's contexts, or without arguments a reset."""

    arguments: tuple[Array, ...] | None
    context: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Case:
    """A module, and arguments for its function ``main``. One with state has ``later`` calls."""

    module: Module
    arguments: tuple[Array, ...]
    later: tuple[Call, ...] = ()

    @property
    def calls(self) -> tuple[Call, ...]:
        return (Call(self.arguments), *self.later)

    @property
    def main(self) -> Function:
        return next(function for function in self.module.functions if function.name == "main")

    def calls_text(self) -> str:
        writer = Writer(self.module.globals)
        names = [writer.define(arg) for arg in self.main.body.args]
        if not self.later:
            return _arguments_text(names, self.arguments)
        return "".join(
            f"call {number}, in context {context}:\n{_arguments_text(names, arguments)}"
            if arguments is not None
            else f"call {number} resets context {context}\n"
            for number, (arguments, context) in enumerate(self.calls)
        )

    def __repr__(self) -> str:
        listed = ", ".join(f"{x.dtype}{list(x.shape)}" for x in self.arguments)
        return f"\n// Arguments: {listed}\n{self.module.printer(self.module, elide=True)}"

    def _repr_pretty_(self, pretty: Any, cycle: bool) -> None:
        pretty.text(repr(self))


def _arguments_text(names: Sequence[str], arrays: Sequence[Array]) -> str:
    def line(name: str, array: Array) -> str:
        start = f"  {name} = "
        shown = np.array2string(
            np.asarray(array), 100, separator=", ", prefix=start, threshold=_SHOWN_ELEMENTS,
            formatter={"all": str},
        )  # fmt: skip
        return f"{start}{shown}\n"

    return "".join(map(line, names, arrays))
