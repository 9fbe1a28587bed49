"""Emitting index arithmetic. Each value is computed once, in the outermost loop possible."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import NamedTuple

from ircomp.backend.llvm.code import Code, Operand, i64, literal
from ircomp.ir import Leaf, Size, Value, index


class Placed(NamedTuple):
    """A value, and the depth of the innermost scope that it depends on."""

    operand: Operand
    depth: int


@dataclass
class Scope:
    """``lines`` takes instructions that must come before whatever inner scope is open."""

    lines: list[object]
    #: Variables that stand for an expression of those that have values.
    aliases: dict[Leaf, Size] = field(default_factory=dict)
    values: dict[Hashable, Placed] = field(default_factory=dict)


class Indices:
    def __init__(self, code: Code, outer_value: Callable[[Leaf | Value], Operand]) -> None:
        self.code, self.outer_value = code, outer_value
        self.scopes = [Scope(code.lines)]

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        self.scopes.append(Scope(self.code.lines, dict(self.scopes[-1].aliases)))
        yield self.scopes[-1]
        self.scopes.pop()

    @contextmanager
    def inner_lines(self) -> Iterator[None]:
        """Until the end, keep the present scope's lines open at this point."""
        outer = self.code.lines
        inner: list[object] = []
        self.code.lines = inner
        yield
        outer.append(inner)
        self.code.lines = outer

    @contextmanager
    def once(self, condition: Operand | None) -> Iterator[None]:
        """In place of a loop with one step, or with at most one. LLVM would keep that a loop."""
        guard = self.code.when(condition) if condition else nullcontext()
        with self.inner_lines(), guard, self.scope():
            yield

    @contextmanager
    def loop(self, low: Operand, high: Operand) -> Iterator[Operand]:
        with self.inner_lines(), self.code.loop(low, high) as counter, self.scope():
            yield counter

    def branch(
        self, condition: Operand, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> None:
        code = self.code
        first, second, end = (code.fresh(stem) for stem in ("then", "else", "end"))
        with self.inner_lines():
            code.line(f"br {condition}, label %{first}, label %{second}")
            for label, emit in ((first, then), (second, otherwise)):
                code.line(f"{label}:")
                with self.scope():
                    emit()
                code.line(f"br label %{end}")
            code.line(f"{end}:")

    def find(self, key: Hashable) -> Placed | None:
        for scope in reversed(self.scopes):
            if key in scope.values:
                return scope.values[key]
        return None

    def bind(self, key: Hashable, operand: Operand) -> None:
        self.scopes[-1].values[key] = Placed(operand, self.depth)

    def place(self, key: Hashable, depth: int, make: Callable[[], Operand]) -> Placed:
        """What ``make`` emits, at ``depth``, unless it is there already."""
        scope = self.scopes[depth]
        if (found := scope.values.get(key)) is None:
            here, self.code.lines = self.code.lines, scope.lines
            found = scope.values[key] = Placed(make(), depth)
            self.code.lines = here
        return found

    def combine(self, key: Hashable, make: Callable[..., Operand], *parts: Placed) -> Placed:
        """``make`` of the parts, all widened to as many lanes as any has."""
        lanes = max([part.operand.lanes for part in parts])
        operands = [self.widened(part, lanes).operand for part in parts]
        depth = max([part.depth for part in parts])
        return self.place((key, *operands), depth, partial(make, *operands))

    def binary(self, opcode: str, a: Placed, b: Placed) -> Placed:
        if a.operand.lanes != b.operand.lanes:
            return self.combine(opcode, partial(self.code.binary, opcode), a, b)
        key = opcode, a.operand, b.operand
        return self.place(key, max(a.depth, b.depth), partial(self.code.binary, *key))

    def widened(self, value: Placed, lanes: int) -> Placed:
        if value.operand.lanes == lanes:
            return value
        key = ("splat", value.operand, lanes)
        return self.place(key, value.depth, lambda: self.code.splat(value.operand, lanes))

    def resolve(self, size: Size) -> Size:
        return index.substitute(size, self.scopes[-1].aliases)

    def size(self, size: Size) -> Placed:
        return self.resolved(self.resolve(size))

    def resolved(self, size: Size) -> Placed:
        if isinstance(size, int):
            return Placed(i64(size), 0)
        if size.atom and isinstance(size.atom, Leaf):
            return self.leaf(size.atom)
        if (found := self.find(("size", size))) is None:
            terms = [self._term(monomial, scale) for monomial, scale in index.in_order(size)]
            terms.sort(key=lambda term: (term.operand.lanes, term.depth))
            found = reduce(lambda a, b: self.binary("add", a, b), terms)
            self.scopes[-1].values["size", size] = found
        return found

    def _term(self, monomial: Sequence[index.Atom], scale: int) -> Placed:
        if scale == 1 and len(monomial) == 1:
            return self._atom(monomial[0])
        factors = sorted(map(self._atom, monomial), key=lambda factor: factor.depth)
        if scale != 1 or not factors:
            factors.insert(0, Placed(i64(scale), 0))
        return reduce(lambda a, b: self.binary("mul", b, a), factors)

    def leaf(self, leaf: Leaf) -> Placed:
        return self.find(leaf) or self.place(leaf, 0, lambda: self.outer_value(leaf))

    def _atom(self, atom: index.Atom) -> Placed:
        if isinstance(atom, Leaf):
            return self.leaf(atom)
        assert isinstance(atom, index.Compound)
        left = self.resolved(atom.left)
        right = self.resolved(atom.right)
        code = self.code
        if atom.operator in ("min", "max"):
            name = f"s{atom.operator}"
            return self.combine(name, lambda a, b: code.intrinsic(name, a, b), left, right)
        never_negative = index.nonnegative(atom.left)

        def divide(a: Operand, b: Operand) -> Operand:
            divisor = b
            if not isinstance(atom.right, int):
                divisor = code.intrinsic("smax", b, literal("i64", 1, b.lanes))
            if never_negative:
                result = code.binary("udiv" if atom.operator == "floordiv" else "urem", a, divisor)
            else:
                sign = code.binary("ashr", a, 63)
                result = code.binary("udiv", code.binary("xor", a, sign), divisor)
                result = code.binary("xor", result, sign)
                if atom.operator == "mod":
                    result = code.binary("sub", a, code.binary("mul", result, divisor))
            if divisor is b:
                return result
            return code.select(code.binary("icmp eq", b, 0), literal("i64", 0, b.lanes), result)

        return self.combine(atom.operator, divide, left, right)

    def all_hold(self, bounds: Sequence[Size]) -> Placed | None:
        """Whether resolved bounds are all at least zero, or None if that is certain."""
        zero = Placed(i64(0), 0)
        tests = [
            self.binary("icmp sge", self.resolved(bound), zero)
            for bound in bounds
            if not index.nonnegative(bound)
        ]
        return self.both(*sorted(tests, key=lambda test: (test.operand.lanes, test.depth)))

    def both(self, *conditions: Placed | None) -> Placed | None:
        given = [condition for condition in conditions if condition]
        return reduce(lambda a, b: self.binary("and", a, b), given) if given else None


def operand_or_true(condition: Placed | None) -> Operand:
    return condition.operand if condition else literal("i1", 1)
