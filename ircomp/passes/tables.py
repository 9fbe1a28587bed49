"""Evaluate for all rounds of a loop what depends only on constants and on one number: the
loop's counter, or the entry of a stack that a round picks.

A loop over a stack of weights, such as those of experts, would otherwise quantize and pack a slice
in each round of each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ircomp.analysis.access import volume
from ircomp.analysis.bodies import as_contraction, combiner, is_reduction, needed_ops
from ircomp.analysis.views import stack_of
from ircomp.errors import Error
from ircomp.interp.deferred import Constants
from ircomp.ir import INDEX, Block, Function, Module, Op, Size, TensorType, Value, index
from ircomp.ir.data import Data, Held
from ircomp.ir.derived_data import Entry, Stacked
from ircomp.ops import build
from ircomp.ops.control import Dispatch, For
from ircomp.ops.movement import AnyReshape, ExtractSlice
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scalar import AffineApply, Constant, Scalar, data_of

#: With fewer elements a round, the interpreter's steps cost more than the table saves.
_SMALLEST_ROW = 256
#: A table may have so many times the elements of its constants, since tiles are padded.
_GROWTH = 4


class _Table(NamedTuple):
    #: Its rows are what a tensor holds for each value of the ``selector``, from 0 on.
    data: Data
    selector: Value


def _is_cheap(op: Op) -> bool:
    """Whether the interpreter's work is in proportion to the data."""
    if not is_reduction(op):
        return True
    return not as_contraction(op) and all(combiner(op, n) for n in range(len(op.results)))


def _can_evaluate(op: Op) -> bool:
    if op.has_effect or not all(isinstance(n, int) for value in op.results for n in value.shape):
        return False
    if isinstance(op.kind, Dispatch):
        return all(map(_is_cheap, op.regions[0].ops))
    return isinstance(op.kind, AnyReshape | Scalar | AffineApply)


def _counted_rounds(loop: Op) -> int | None:
    """How many there are, if the loop counts them from 0 to a number."""
    low, rounds, step = (value.size for value in loop.operands[:3])
    return rounds if (low, step) == (0, 1) and isinstance(rounds, int) else None


def _may_clamp(selector: Value, rounds: int, ops: Sequence[Op]) -> bool:
    """Whether the ops give the same for the nearest number below ``rounds``, as slices do."""

    def is_unmoved(op: Op) -> bool:
        if isinstance(op.kind, Dispatch):
            return all(map(is_unmoved, op.regions[0].ops))
        if selector not in op.inputs:
            return True
        is_first_offset = isinstance(op.kind, ExtractSlice) and selector not in op.operands[2:]
        return is_first_offset and index.at_most(op.operands[0].shape[0], rounds)

    return index.clamp(selector.size, rounds - 1) == selector.size or all(map(is_unmoved, ops))


def _selectors(loop: Op) -> dict[Value, int]:
    """Numbers that have few values, with how many. An entry of a stack may still have others."""
    (body,) = loop.regions
    own = {*body.args, *(value for op in body.ops for value in op.results)}
    dispatches = (op for op in body.ops if isinstance(op.kind, Dispatch))
    sliced = (value for op in dispatches for inner in op.regions[0].ops for value in inner.results)
    stacks = filter(None, map(stack_of, sliced))
    counts = {entry: stack.shape[0] for stack, entry in stacks if entry in own}
    if rounds := _counted_rounds(loop):
        counts[body.args[0]] = rounds
    return {x: n for x, n in counts.items() if x.type is INDEX and isinstance(n, int) and n > 0}


def _evaluable_ops(body: Block, selector: Value) -> list[Op]:
    known = {selector}
    found = []
    for op in filter(_can_evaluate, body.ops):
        if all(v in known or v.is_literal or isinstance(v.kind, Constant) for v in op.inputs):
            found.append(op)
            known.update(op.results)
    return found


def _feeding(value: Value, ops: Sequence[Op]) -> list[Op]:
    return needed_ops(Block((), tuple(ops), ()), [value])


def _constants(ops: Sequence[Op]) -> dict[Value, Data]:
    data = {value: data_of(value) for op in ops for value in op.inputs}
    return {value: found for value, found in data.items() if found is not None}


def _is_worth_a_table(value: Value, ops: Sequence[Op], selector: Value, rounds: int) -> bool:
    feeding = _feeding(value, ops) if value.is_tensor else []
    if not any(selector in op.inputs for op in feeding):
        return False
    row = volume(value.shape)
    sources = sum(data.size for data in _constants(feeding).values())
    is_work = any(isinstance(op.kind, Dispatch) for op in feeding)
    return is_work and sources >= _SMALLEST_ROW * rounds and row * rounds <= _GROWTH * sources


def _tables_by(loop: Op, selector: Value, rounds: int) -> dict[Value, _Table]:
    """For tensors that the body's other dispatches read."""
    (body,) = loop.regions
    ops = [op for op in _evaluable_ops(body, selector) if selector not in op.results]
    read = (
        v for op in body.ops if isinstance(op.kind, Dispatch) and op not in ops for v in op.inputs
    )
    wanted = [v for v in dict.fromkeys(read) if _is_worth_a_table(v, ops, selector, rounds)]
    if selector is not body.args[0] or not _counted_rounds(loop):
        wanted = [v for v in wanted if _may_clamp(selector, rounds, _feeding(v, ops))]
    needed = {op for value in wanted for op in _feeding(value, ops)}
    constants = Constants(_constants(ops))
    rows = {value: list[Data]() for value in wanted}
    for number in range(rounds if wanted else 0):
        constants.known[selector] = Held(np.asarray(number, np.int64))
        changed = {selector}
        try:
            for op in filter(needed.__contains__, ops):
                _step(constants, op, changed)
        except Error:
            return {}  # A slice out of range is an error of each call, not of compiling.
        for value, found in rows.items():
            found.append(constants[value])
    return {value: _Table(Stacked(found), selector) for value, found in rows.items()}


def _tables(loop: Op) -> dict[Value, _Table]:
    each = (_tables_by(loop, *pair) for pair in _selectors(loop).items())
    return {value: table for tables in each for value, table in tables.items()}


def _entry(constants: Constants, op: Op) -> Data | None:
    """The interpreter would bring all of the stack into memory to slice it."""
    if not (found := stack_of(op.results[0])):
        return None
    stack = constants[found[0]]
    number = int(constants[found[1]].array())
    return Entry(stack, number) if 0 <= number < stack.shape[0] else None


def _step(constants: Constants, op: Op, changed: set[Value]) -> None:
    """What is the same in each round, such as a view of the whole stack, is computed once."""
    if isinstance(op.kind, Dispatch):
        (body,) = op.regions
        for inner in body.ops:
            _step(constants, inner, changed)
        constants.known.update(zip(op.results, map(constants.__getitem__, body.results)))
    elif changed.isdisjoint(op.inputs) and op.results[0] in constants.known:
        return
    elif entry := _entry(constants, op):
        constants.known[op.result] = entry
    else:
        constants.step(op)
    if not changed.isdisjoint(op.inputs):
        changed.update(op.results)


class _Tabulator(TensorRewriter):
    def function(self, function: Function) -> Function:
        #: For a tensor in a loop: its table, and the selector of its row.
        self.tables: dict[Value, tuple[Value, Value]] = {}
        self.found = {op: _tables(op) for op in function.body.walk() if isinstance(op.kind, For)}
        return super().function(function) if any(self.found.values()) else function

    def _row_number(self, value: Value) -> Size:
        """Which row it is. The magnitude and the remainder change nothing: they give the clamped
        number a symbol, and prove to a kernel that the row is inside the table."""
        table, selector = self.tables[value]
        clamped = build.index_value(self, index.clamp(self[selector].size, table.shape[0] - 1))
        named = build.once(self, ("row", clamped), lambda: build.scalar(self, "math.absi", clamped))
        return named.size % table.shape[0]

    def _row(self, value: Value, entry: Size) -> Value:
        table, _ = self.tables[value]
        offsets = [entry, *[0] * len(value.shape)]
        row = build.extract_slice(self, table, offsets, [1, *value.shape])
        return build.reshape(self, row, value.shape)

    def visit(self, op: Op) -> Sequence[Value]:
        for value, (data, selector) in self.found.get(op, {}).items():
            table = self.value(Constant(TensorType(data.shape, value.element), data))
            self.tables[value] = table, selector
        if not isinstance(op.kind, Dispatch):
            return self.copy(op)
        outer = {value: self[value] for value in op.captures if value in self.tables}
        entries = {value: self._row_number(value) for value in outer}

        def inside() -> list[Value]:
            self.mapping.update({value: self._row(value, entries[value]) for value in outer})
            return self.copier().body(op.regions[0], [])

        results = build.dispatch(self, inside, op.kind)
        self.mapping.update(outer)
        return results


def tabulate_loops(module: Module) -> Module:
    return _Tabulator().module(module)
