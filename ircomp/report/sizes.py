"""The numbers that a function's symbolic sizes are for given inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ircomp.interp.machine import Machine
from ircomp.ir import Array, Function, Leaf, Module, Op, Size, Symbol, Value, index
from ircomp.ops.scalar import is_wide_integer
from ircomp.plan import blocking


class Sizes:
    """For a first call, on one thread. Without ``inputs``, what depends on them is None."""

    def __init__(self, module: Module, function: Function, inputs: Sequence[Array] | None) -> None:
        self._module, self._function, self._not_run = module, function, inputs
        self._known: dict[Leaf, Size] = {blocking.THREADS: 1}
        self._learn(function.body.args, inputs or ())

    def _learn(self, values: Sequence[Value], arrays: Sequence[Array]) -> None:
        for value, array in zip(values, arrays):
            scalar = is_wide_integer(value.type)
            for size, number in [(value.size, array)] if scalar else zip(value.shape, array.shape):
                if isinstance(symbol := index.as_atom(size), Symbol):
                    # In a loop, the largest is the one that decides how much memory it takes.
                    earlier = self._known.get(symbol, int(number))
                    self._known[symbol] = index.maximum(int(number), earlier)

    def _observe(self, op: Op, operands: Sequence[Array], results: Sequence[Array]) -> None:
        self._learn((*op.operands, *op.results), (*operands, *results))

    def number(self, size: Size) -> int | None:
        found = blocking.evaluate(size, self._known)
        if not isinstance(found, int) and self._not_run is not None:
            # The size depends on data or on arithmetic, so only running the function can tell.
            inputs, self._not_run = self._not_run, None
            machine = Machine(self._module, observe=self._observe)
            machine.initialize()
            machine.block(self._function.body, inputs)
            return self.number(size)
        return found if isinstance(found, int) else None

    def numbers(self, sizes: Iterable[Size]) -> tuple[int | None, ...]:
        return tuple(map(self.number, sizes))

    def largest(self, sizes: Iterable[Size]) -> int | None:
        numbers = self.numbers(sizes)
        return None if None in numbers else max(filter(None, numbers), default=0)


def total(numbers: Iterable[int | None]) -> int | None:
    listed = list(numbers)
    return None if None in listed else sum(filter(None, listed))
