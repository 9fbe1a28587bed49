"""Take encodings out of the dispatches that need them, and into those that produce the tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ircomp.analysis.access import volume
from ircomp.analysis.bodies import is_copy
from ircomp.analysis.reuse import is_repeatable
from ircomp.analysis.uses import constant_values
from ircomp.ir import Block, Encoding, Function, Module, Op, Value
from ircomp.ops import build
from ircomp.ops.control import Dispatch
from ircomp.ops.encoding import AnyEncodingChange, SetEncoding, UnsetEncoding
from ircomp.ops.movement import InsertSlice
from ircomp.ops.rewrite import Rewriter
from ircomp.ops.scalar import Constant
from ircomp.ops.structured import Generic
from ircomp.passes.common import InsideDispatches
from ircomp.passes.dispatches import clone_producers
from ircomp.targets.layouts import fits


class _Hoister(InsideDispatches):
    def function(self, function: Function) -> Function:
        self.constants = constant_values(function.body)
        self.hoisted: dict[Op, Value] = {}
        return super().function(function)

    def _feeding(self, value: Value, local: set[Op]) -> list[Op] | None:
        """The ops inside that ``value`` comes from, if they only move data and add none."""
        op = value.owner
        if op is None or op not in local:
            return []
        moves = is_repeatable(op) and (is_copy(op) or not isinstance(op.kind, Generic))
        if value.is_tensor and (not moves or isinstance(op.kind, AnyEncodingChange)):
            return None
        found = [self._feeding(operand, local) for operand in op.inputs]
        return None if None in found else [*(inner for part in found for inner in part or ()), op]

    def _moving_along(self, mark: Op, encoding: Encoding, local: set[Op]) -> list[Op] | None:
        """The ops that leave the dispatch with a ``set_encoding``, or None if that stays."""
        source = mark.operands[0]
        if encoding.operand == 2 and source not in self.constants:
            return None  # What is added to the sums is read once, where it lies.
        feeding = self._feeding(source, local)
        if not feeding:
            return feeding
        # The left operand is read in place through any view, and a broadcast is not stored.
        read = [v for op in feeding for v in op.inputs if v.is_tensor and v.owner not in local]
        grows = sum(volume(value.shape) for value in read) < volume(source.shape)
        return None if encoding.operand != 1 or grows else feeding

    def enter(self, op: Op) -> None:
        local = set(self.dispatch.ops)
        for mark in self.dispatch.ops:
            if not isinstance(mark.kind, SetEncoding):
                continue
            if (moving := self._moving_along(mark, mark.kind.encoding, local)) is not None:
                for part in dict.fromkeys(moving):
                    self.emit(part)
                key = (self[mark.operands[0]], mark.kind)
                if key not in self.available:
                    self.available[key] = tuple(self.copy(mark))
                (self.hoisted[mark],) = self.available[key]

    def visit_inside(self, op: Op) -> Sequence[Value]:
        return [self.hoisted[op]] if op in self.hoisted else self.copy(op)


def hoist_encodings(module: Module) -> Module:
    return _Hoister().module(module)


def _outside_dispatches(block: Block) -> list[Op]:
    nested = [
        op
        for outer in block.ops
        if not isinstance(outer.kind, Dispatch)
        for region in outer.regions
        for op in _outside_dispatches(region)
    ]
    return [*block.ops, *nested]


def _convolution_input(body: Block, value: Value) -> Encoding | None:
    """The encoding that a further convolution would want of this dispatch's result."""
    for op in body.ops:
        if isinstance(op.kind, Generic) and op.results and op.result.shape == value.shape:
            encoding = op.operands[0].tensor.encoding if op.operands[0].is_tensor else None
            if encoding and encoding.operand == 0 and encoding.maps[0].has_windows:
                wanted = replace(encoding, bcast_map=None, element_types=(value.element,) * 3)
                return wanted if fits(wanted, value.shape) else None
    return None


class _Fuser(Rewriter):
    """A tensor is encoded where it is defined, so also outside any loop that uses it."""

    def function(self, function: Function) -> Function:
        outside = _outside_dispatches(function.body)
        self.wanted: dict[Value, list[Encoding]] = defaultdict(list)
        for op in outside:
            if isinstance(op.kind, SetEncoding):
                wanted = self.wanted[op.operands[0]]
                wanted += [] if op.kind.encoding in wanted else [op.kind.encoding]
        #: What is needed plain by something other than a dispatch.
        self.in_memory = {
            value
            for op in outside
            if not isinstance(op.kind, Dispatch | SetEncoding)
            for value in (*op.operands, *(v for block in op.regions for v in block.results))
        } | set(function.body.results)
        self.captured = {
            v for op in function.body.walk() if isinstance(op.kind, Dispatch) for v in op.captures
        }
        self.encoded: dict[tuple[Value, Encoding], Value] = {}
        #: For a tensor that is kept only in encoded form, that form.
        self.stand_in: dict[Value, Value] = {}
        self.inside = False
        return super().function(function)

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        if self.inside:
            return super().body(block, args)
        self.bind(block.args, args)
        self._encode_apart(block.args)
        for op in block.ops:
            if isinstance(op.kind, SetEncoding):
                self.bind(op.results, [self.encoded[op.operands[0], op.kind.encoding]])
            else:
                self.emit(op)
            self._encode_apart(op.results)
        return self.mapped(block.results)

    def _encode_apart(self, values: Sequence[Value]) -> None:
        """Each encoding that no producer has taken gets a dispatch of its own."""
        for value in values:
            for encoding in self.wanted[value]:
                if (value, encoding) not in self.encoded:
                    encode = partial(self.add, SetEncoding(encoding), [self[value]])
                    (self.encoded[value, encoding],) = build.dispatch(self, encode)
                    if isinstance(value.kind, Constant):
                        self.stand_in.setdefault(value, self.encoded[value, encoding])

    def _forms(self, body: Block, outer: Value, inner: Value) -> list[Encoding | None]:
        """The encodings in which a dispatch stores a result. None is the plain form."""
        if not inner.is_tensor or inner.tensor.encoding or isinstance(inner.kind, InsertSlice):
            return [None]
        wanted = self.wanted[outer]
        if outer in self.in_memory:
            return [None, *wanted]
        if not wanted:
            return [_convolution_input(body, inner)]
        # Other dispatches read a left operand's layout as easily as the plain one.
        if outer in self.captured and all(encoding.operand != 0 for encoding in wanted):
            return [None, *wanted]
        return [*wanted]

    def visit(self, op: Op) -> Sequence[Value]:
        if self.inside or not isinstance(op.kind, Dispatch):
            return self.copy(op)
        (body,) = op.regions
        outputs = [
            (outer, inner, form)
            for outer, inner in zip(op.results, body.results)
            for form in self._forms(body, outer, inner)
        ]

        def inside() -> list[Value]:
            borrowed = {value: self[value] for value in op.captures if value in self.stand_in}
            for value in borrowed:
                self.mapping[value] = self.value(UnsetEncoding(), self.stand_in[value])
            self.inside = True
            self.body(body, [])
            self.inside = False
            results = [self.value(SetEncoding(e), self[v]) if e else self[v] for _, v, e in outputs]
            self.mapping.update(borrowed)
            return results

        plain = {}
        for (outer, _, encoding), result in zip(outputs, build.dispatch(self, inside)):
            if encoding is None:
                plain[outer] = result
                continue
            self.encoded[outer, encoding] = result
            if outer not in plain and (encoding.operand == 0 or outer not in self.stand_in):
                self.stand_in[outer] = result
        return [plain.get(outer) or self.stand_in[outer] for outer in op.results]


def fuse_encodings(module: Module) -> Module:
    return clone_producers(_Fuser().module(module))
