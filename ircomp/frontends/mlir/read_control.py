"""Loops and branches that are other spellings of scf.for and scf.if."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from ircomp.frontends.mlir import read_core
from ircomp.frontends.mlir.cursor import IntegerSet
from ircomp.frontends.mlir.read_core import branches, carried_values, map_operands
from ircomp.frontends.mlir.read_scalars import applied_map
from ircomp.frontends.mlir.reader import Reader, reads
from ircomp.ir import I1, INDEX, Block, Size, Value, index
from ircomp.lib.formula import Term, size_term
from ircomp.ops import build
from ircomp.ops.builder import require, sizes_of
from ircomp.ops.control import For, If


def _bound(r: Reader, keyword: str, extreme: Callable[[Term, Term], Term]) -> Value:
    r.accept(keyword)
    if r.sees("NUMBER", "VALUE"):
        return build.index_value(r.b, sizes_of([r.size()])[0])
    return reduce(extreme, applied_map(r.b, *map_operands(r))).value


@reads("affine.for")
def _affine_for(r: Reader) -> Sequence[Value]:
    counter = r.take("VALUE", "a value such as %i").text[1:]
    low, high = _bound(r.expect("="), "max", Term.max), _bound(r.expect("to"), "min", Term.min)
    step = build.index_value(r.b, r.integer() if r.accept("step") else 1)
    inits, carried = carried_values(r, "iter_args")
    body = r.region([(counter, INDEX), *carried])
    return r.b.add(For(), [low, high, step, *inits], [body])


@reads("affine.if")
def _affine_if(r: Reader) -> Sequence[Value]:
    conditions = r.field({"condition": r.attribute()}, "condition", IntegerSet)
    operands = r.listed("(", Reader.value) + r.optional("[", Reader.value)
    holds = Term(r.b, build.constant(r.b, I1, True))
    for slack, exact in zip(applied_map(r.b, conditions.slacks, operands), conditions.exact):
        holds &= slack.equals(0) if exact else slack >= 0
    return branches(r, holds.value)


@reads("scf.execute_region")
def _execute(r: Reader) -> Sequence[Value]:
    types = r.arrow_types()
    r.accept("no_inline")
    return r.results(r.statements(r.region_item(), []), types)


@reads("scf.index_switch")
def _switch(r: Reader) -> Sequence[Value]:
    """One ``scf.if`` after the other, so that many cases do not nest deeply."""
    b = r.b
    chosen = Term(r.b, r.check(r.value(), INDEX))
    types = r.arrow_types()
    cases = []
    while r.accept("case"):
        cases.append((chosen.equals(r.integer()), r.region()))
    r.expect("default")
    matched = reduce(Term.__or__, (test for test, _ in cases), ~chosen.equals(chosen))
    results: Sequence[Value] = [
        build.empty(b, [n if isinstance(n, int) else 0 for n in type.shape], type.element)
        if type is not type.element
        else build.constant(b, type, 0)
        for type in types
    ]
    for test, region in [*cases, (~matched, r.region())]:
        results = b.add(If(), [test.value], [region, Block((), (), tuple(results))])
    return r.results(results, types)


@reads("scf.forall")
def _forall(r: Reader) -> Sequence[Value]:
    """The iterations run in order, and each inserts its slices into the shared results."""
    b, names = r.b, r.value_names()

    def bounds(keyword: str, default: int) -> Sequence[Size]:
        return sizes_of(r.mixed("(")) if r.accept(keyword) else [default] * len(names)

    lows = bounds("=", 0)
    if not r.sees("in", "to"):
        raise r.unexpected("'in' or 'to'")
    highs, steps = bounds("in" if r.sees("in") else "to", 0), bounds("step", 1)
    require(len(names) == len(lows) == len(highs) == len(steps), "expected bounds for each index")
    require(all(not isinstance(n, int) or n > 0 for n in steps), "the steps must be positive")
    counts = [index.maximum(index.ceildiv(z - a, n), 0) for a, z, n in zip(lows, highs, steps)]
    inits, shared = carried_values(r, "shared_outs")
    region = r.region_item()

    def body(counter: Value, *outs: Value) -> list[Value]:
        at = zip(lows, index.delinearize(counter.size, counts), steps)
        indices = [size_term(b, low + i * step).value for low, i, step in at]
        latest = r.scope.notes.setdefault("shared", {})
        latest.update({(out, id(b.ops)): out for out in outs})
        r.statements(region, zip([*names, *(name for name, _ in shared)], [*indices, *outs]))
        return [latest[out, id(b.ops)] for out in outs]

    return r.results(build.loop(b, index.product(counts), inits, body), [t for _, t in shared])


@reads("scf.forall.in_parallel")
def _in_parallel(r: Reader) -> Sequence[Value]:
    return r.statements(r.region_item(), [])


@reads("tensor.parallel_insert_slice")
def _parallel_insert(r: Reader) -> Sequence[Value]:
    small, large = r.value(), r.expect("into").value()
    shared = (large, id(r.b.ops))
    latest = r.scope.notes.get("shared", {})
    require(shared in latest, "expected a shared result of the enclosing scf.forall")
    latest[shared] = read_core.insert_slice_into(r, small, latest[shared])
    return []
