"""Where each encoding is set, and in which forms a dispatch stores its results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from ircomp.analysis.access import volume
from ircomp.analysis.bodies import has_windows, is_copy, is_matrix_product, is_reduction
from ircomp.analysis.reuse import is_repeatable
from ircomp.ir import I8, Block, Encoding, Function, Op, Value
from ircomp.ops.control import Dispatch
from ircomp.ops.encoding import AnyEncodingChange, SetEncoding
from ircomp.ops.movement import InsertSlice
from ircomp.ops.structured import Generic
from ircomp.plan.layouts import fits


def _feeding(value: Value, local: set[Op]) -> list[Op] | None:
    """The ops among ``local`` that ``value`` comes from, if they only move data and add none."""
    op = value.owner
    if op is None or op not in local:
        return []
    moves = is_repeatable(op) and (is_copy(op) or not isinstance(op.kind, Generic))
    if value.is_tensor and (not moves or isinstance(op.kind, AnyEncodingChange)):
        return None
    found = [_feeding(operand, local) for operand in op.inputs]
    return None if None in found else [*(inner for part in found for inner in part or ()), op]


def _fills_panels(dispatch: Op) -> bool:
    """Whether the dispatch can pack a factor block by block, each element about once."""
    reductions = list(filter(is_reduction, dispatch.regions[0].ops))
    is_product = len(reductions) == 1 and is_matrix_product(reductions[0])
    return is_product and not has_windows(reductions[0])


def plan_hoisting(block: Block, constants: set[Value]) -> dict[Op, list[Op]]:
    """The ``set_encoding`` ops that leave the block's dispatches, each with the ops that feed it.

    One stays if nothing else could take it over or share it, since a panel costs no memory.
    """
    leaving: dict[Op, list[Op]] = {}
    optional: dict[Hashable, list[Op]] = defaultdict(list)
    defined = {*block.args, *(value for op in block.ops for value in op.results)}
    for dispatch in (op for op in block.ops if isinstance(op.kind, Dispatch)):
        local = set(dispatch.regions[0].ops)
        for mark in dispatch.regions[0].ops:
            if not isinstance(mark.kind, SetEncoding):
                continue
            source, operand = mark.operands[0], mark.kind.encoding.operand
            feeding = _feeding(source, local)
            if feeding is None or (operand == 2 and source not in constants):
                continue  # What is added to the sums is read once, where it lies.
            inputs = (value for op in feeding for value in op.inputs if value.owner not in local)
            read = [value for value in inputs if value.is_tensor] if feeding else [source]
            # The LHS is read in place through any view, and a broadcast is not stored.
            grows = sum(volume(value.shape) for value in read) < volume(source.shape)
            if feeding and (operand != 1 or grows):
                continue
            leaving[mark] = feeding
            has_producer = isinstance(source.kind, Dispatch) or source in constants
            if not has_producer and defined.issuperset(read) and _fills_panels(dispatch):
                optional[(*read, mark.kind)].append(mark)
    for mark, *others in optional.values():
        if not others:
            del leaving[mark]
    return leaving


def _outside_dispatches(block: Block) -> list[Op]:
    regions = (x for op in block.ops if not isinstance(op.kind, Dispatch) for x in op.regions)
    return [*block.ops, *(op for region in regions for op in _outside_dispatches(region))]


def _convolution_input(body: Block, value: Value) -> Encoding | None:
    """The encoding that a further convolution would want of this dispatch's result."""
    for op in body.ops:
        if isinstance(op.kind, Generic) and op.results and op.result.shape == value.shape:
            encoding = op.operands[0].tensor.encoding if op.operands[0].is_tensor else None
            if encoding and encoding.operand == 0 and encoding.maps[0].has_windows:
                wanted = replace(encoding, bcast_map=None, element_types=(value.element,) * 3)
                if value.element is not I8:  # The signs and ranges were those of other types.
                    wanted = replace(wanted, unsigned=(False, False), small=(False, False))
                return wanted if fits(wanted, value.shape) else None
    return None


class Forms:
    """The encodings that a function wants of each tensor, once they are hoisted."""

    def __init__(self, function: Function) -> None:
        self.wanted: dict[Value, dict[Encoding, None]] = defaultdict(dict)
        self._read_by_dispatches: set[Value] = set()
        self._needed_plain = set(function.body.results)
        for op in _outside_dispatches(function.body):
            if isinstance(op.kind, SetEncoding):
                self.wanted[op.operands[0]][op.kind.encoding] = None
            elif isinstance(op.kind, Dispatch):
                self._read_by_dispatches.update(op.captures)
            else:
                self._needed_plain.update(op.operands, *(block.results for block in op.regions))

    def stored(self, body: Block, outer: Value, inner: Value) -> list[Encoding | None]:
        """The encodings in which a dispatch stores a result. None is the plain form."""
        if not inner.is_tensor or inner.tensor.encoding or isinstance(inner.kind, InsertSlice):
            return [None]
        wanted = self.wanted[outer]
        if outer in self._needed_plain:
            return [None, *wanted]
        if not wanted:
            return [_convolution_input(body, inner)]
        # Other dispatches read an LHS's layout as easily as the plain one.
        if outer in self._read_by_dispatches and all(e.operand != 0 for e in wanted):
            return [None, *wanted]
        return [*wanted]
