"""What each call of a case must give, and whether a module or compiled code gives that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ircomp.errors import Error
from ircomp.frontends import mlir
from ircomp.interp.machine import Machine
from ircomp.ir import Array, Module, Op
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.testing.case import Case
from ircomp.testing.tolerance import Bounding, wrong_elements

#: A module that runs this many times more ops than the original, and a number more, never ends.
_MOST_OPS = 100, 20_000


class Context(Protocol):
    def call(self, arguments: Sequence[Array]) -> Any: ...

    def reset(self) -> None: ...


class _Interpreter:
    """A context in which a call that fails changes nothing."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        machine.initialize()
        self._first = dict(machine.globals)

    def call(self, arguments: Sequence[Array]) -> tuple[Array, ...]:
        before = dict(self.machine.globals)
        try:
            return tuple(self.machine.call("main", arguments))
        except Error:
            self.machine.globals = before
            raise

    def reset(self) -> None:
        self.machine.globals = dict(self._first)


class _Failure(NamedTuple):
    error: Error
    has_touched_state: bool


#: Each result, with the bounds of its elements.
_Results = list[tuple[Array, Array]]


class Reference:
    def __init__(
        self, case: Case, through_text: bool = True, bounding: Callable[..., Bounding] = Bounding
    ) -> None:
        self.case, self.through_text = case, through_text
        self._checked: set[str] = set()
        self._ops: list[Op] = []
        self._contexts = 1 + max(call.context for call in case.calls)
        machines = [bounding(case.module, self._count) for _ in range(self._contexts)]
        contexts = list(map(_Interpreter, machines))
        self._expected: list[_Results | _Failure] = []
        for arguments, number in case.calls:
            start, results = len(self._ops), tuple[Array, ...]()
            try:
                if arguments is None:
                    contexts[number].reset()
                else:
                    results = contexts[number].call(arguments)
                self._expected.append([(x, machines[number].result_bound(x)) for x in results])
            except Error as error:
                if not self._expected:
                    raise
                touched = (
                    isinstance(op.kind, GlobalLoad | GlobalStore) for op in self._ops[start:]
                )
                self._expected.append(_Failure(error, any(touched)))

    def _count(self, op: Op, operands: Sequence[Array], results: Sequence[Array]) -> None:
        self._ops.append(op)

    def compare(self, returned: Any, when: str, call: int = 0) -> None:
        results = (
            returned if isinstance(returned, tuple) else () if returned is None else (returned,)
        )
        wanted = self._expected[call]
        if isinstance(wanted, _Failure):
            raise AssertionError(f"{when}, the call does not fail with: {wanted.error.message}")
        if len(results) != len(wanted):
            raise AssertionError(f"{when}, there are {len(results)} results, not {len(wanted)}")
        for number, (found, (expected, bound)) in enumerate(zip(results, wanted)):
            what = f"{when}, result {number}" + (f" of call {call}" if self.case.later else "")
            if found.dtype.name in ("int2", "int4"):
                found = found.astype(np.int8)
            if (found.shape, found.dtype) != (expected.shape, expected.dtype):
                types = (f"{x.dtype}{list(x.shape)}" for x in (found, expected))
                raise AssertionError(f"{what} is {', not '.join(types)}")
            if len(wrong := np.argwhere(wrong_elements(found, expected, bound))):
                at = tuple(wrong[0].tolist())
                margin = f" ± {bound[at]:.2g}" if bound[at] else ""
                raise AssertionError(
                    f"{what} is wrong in {len(wrong)} of {found.size} places: "
                    f"{list(at)} is {found[at]!s}, not {expected[at]!s}{margin}"
                )

    def play(self, new_context: Callable[[int], Context], when: str) -> None:
        """Make the case's calls. After one fails that has touched the state, its context may refuse
        calls until it is reset. If it does not, the state must be as it was."""
        contexts = [new_context(number) for number in range(self._contexts)]
        may_refuse, refuses = set[int](), set[int]()
        for call, (arguments, number) in enumerate(self.case.calls):
            if arguments is None:
                contexts[number].reset()
                may_refuse.discard(number)
                refuses.discard(number)
                continue
            wanted = self._expected[call]
            try:
                returned = contexts[number].call(arguments)
            except Error as error:
                if number in may_refuse and "reset the context" in error.message:
                    refuses.add(number)
                elif not isinstance(wanted, _Failure):
                    raise AssertionError(f"{when}, the program fails: {error}") from None
                elif wanted.has_touched_state:
                    may_refuse.add(number)
                continue
            if number in refuses:
                raise AssertionError(f"{when}, a context refuses one call and takes the next")
            may_refuse.discard(number)
            self.compare(returned, when, call)

    def check(self, module: Module, when: str) -> None:
        text = str(module)
        if text in self._checked:
            return
        if self.through_text:
            try:
                module = mlir.parse(text, "<output>")
            except Error as error:
                raise AssertionError(f"{when}, the text does not parse: {error}") from None
            if str(module) != text:
                raise AssertionError(f"{when}, the text changes when it is parsed and printed")
        if _takes(module) != _takes(self.case.module):
            raise AssertionError(f"{when}, there is no @main with the same arguments")
        left = _MOST_OPS[0] * len(self._ops) + _MOST_OPS[1]

        def count(op: Op, operands: Sequence[Array], results: Sequence[Array]) -> None:
            nonlocal left
            if (left := left - 1) < 0:
                raise AssertionError(f"{when}, a loop does not end")

        self.play(lambda _: _Interpreter(Machine(module, observe=count)), when)
        self._checked.add(text)


def _takes(module: Module) -> list[list[tuple[str, int]]]:
    mains = (function for function in module.functions if function.name == "main")
    return [[(arg.element.name, len(arg.shape)) for arg in main.body.args] for main in mains]
