"""A pass made of a pattern, and of a function that builds what replaces each match."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TypeAlias

from ircomp.analysis.patterns import Pattern, formula
from ircomp.errors import Error
from ircomp.ir import Module, Op, Value
from ircomp.lib import Tensor
from ircomp.ops import build
from ircomp.ops.rewrite import TensorRewriter
from ircomp.rewrite.views import Views

Replace: TypeAlias = Callable[..., Tensor | None]


class _Applier(TensorRewriter):
    """It matches the new ops, so a rule sees what it has made of earlier ones."""

    def __init__(self, pattern: Pattern, replace: Replace) -> None:
        super().__init__()
        self.pattern, self.replace = pattern, replace
        self.names = list(inspect.signature(replace).parameters)

    def visit(self, op: Op) -> Sequence[Value]:
        results = self.copy(op)
        if len(results) != 1 or not results[0].is_tensor:
            return results
        before, known = len(self.ops), len(self.available)
        for found in self.pattern.search(results[0], Views(self), {}):
            values = [found.get(name) for name in self.names]
            if all(value is None or value.is_tensor for value in values):
                new = self.replace(*(value and Tensor(self, value) for value in values))
                if new is not None:
                    return [self._in_place_of(results[0], new)]
        # What was built for nothing may hold checks of sizes, which are never dead.
        del self.ops[before:]
        while len(self.available) > known:
            self.available.popitem()
        return results

    def _in_place_of(self, old: Value, new: object) -> Value:
        if not isinstance(new, Tensor):
            raise Error(f"a rule must return a Tensor or None, not a {type(new).__name__}")
        extents = zip(new.shape[::-1], old.shape[::-1])
        differs = any(
            isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in extents
        )
        if new.element is not old.element or new.rank > len(old.shape) or differs:
            raise Error(f"the rule gives {new.value.type} in place of {old.type}", self.location)
        return build.reshape(self, new.broadcast_to(old.shape).value, old.shape)


def rule(
    pattern: Pattern | Callable[..., Pattern],
) -> Callable[[Replace], Callable[[Module], Module]]:
    """Turns a function into a pass. The function is given the tensors that the pattern has under
    its parameters' names, and returns what replaces the match, or None to leave it."""
    wanted = pattern if isinstance(pattern, Pattern) else formula(pattern)

    def decorate(replace: Replace) -> Callable[[Module], Module]:
        known = set(wanted.form.names())
        for name in set(inspect.signature(replace).parameters) - known:
            raise Error(f"the pattern has no {name!r}: it names {', '.join(sorted(known))}")

        @wraps(replace)
        def run(module: Module) -> Module:
            return _Applier(wanted, replace).module(module)

        vars(run)["pattern"] = wanted  # For the fuzzer.
        return run

    return decorate
