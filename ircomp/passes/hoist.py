"""Take encodings out of the dispatches that need them, and into those that produce the tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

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


class _Hoister(InsideDispatches):
    def function(self, function: Function) -> Function:
        self.constants = constant_values(function.body)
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

    def enter(self, op: Op) -> None:
        local = set(self.dispatch.ops)
        self.hoisted: dict[Op, Value] = {}
        for inner in self.dispatch.ops:
            if not isinstance(inner.kind, SetEncoding):
                continue
            source, operand = inner.operands[0], inner.kind.encoding.operand
            feeding = self._feeding(source, local)
            if feeding is None or (operand == 2 and source not in self.constants):
                continue  # What is added to the sums is read once, where it lies.
            read = sum(
                volume(v.shape)
                for part in feeding
                for v in part.inputs
                if v.is_tensor and v.owner not in local
            )
            if feeding and (operand != 1 or read < volume(source.shape)):
                continue
            for part in dict.fromkeys(feeding):
                self.emit(part)
            key = (self[source], inner.kind)
            if key not in self.available:
                self.available[key] = tuple(self.copy(inner))
            (self.hoisted[inner],) = self.available[key]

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
        if isinstance(op.kind, Generic) and op.operands and op.operands[0].is_tensor:
            encoding = op.operands[0].tensor.encoding
            if encoding and encoding.maps[0].has_windows and op.result.shape == value.shape:
                fits = len(encoding.maps[0].results) == len(value.shape) and encoding.operand == 0
                return (
                    replace(encoding, bcast_map=None, element_types=(value.element,) * 3)
                    if fits
                    else None
                )
    return None


class _Fuser(Rewriter):
    """A tensor is encoded where it is defined, so also outside any loop that uses it."""

    def function(self, function: Function) -> Function:
        self.wanted: dict[Value, list[Encoding]] = defaultdict(list)
        self.in_memory = {
            value
            for op in _outside_dispatches(function.body)
            if not isinstance(op.kind, Dispatch | SetEncoding)
            for value in (*op.operands, *(v for block in op.regions for v in block.results))
        } | set(function.body.results)
        for op in _outside_dispatches(function.body):
            if (
                isinstance(op.kind, SetEncoding)
                and op.kind.encoding not in self.wanted[op.operands[0]]
            ):
                self.wanted[op.operands[0]].append(op.kind.encoding)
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
        for value in values:
            for encoding in self.wanted[value]:
                if (value, encoding) not in self.encoded:
                    (self.encoded[value, encoding],) = build.dispatch(
                        self, lambda v=value, e=encoding: self.add(SetEncoding(e), [self[v]])
                    )  # type: ignore[misc]
                    if isinstance(value.kind, Constant):
                        self.stand_in.setdefault(value, self.encoded[value, encoding])

    def visit(self, op: Op) -> Sequence[Value]:
        if self.inside or not isinstance(op.kind, Dispatch):
            return self.copy(op)
        (body,) = op.regions
        outputs: list[tuple[Value, Value, Encoding | None]] = []
        for outer, inner in zip(op.results, body.results):
            wanted = (
                []
                if isinstance(inner.kind, InsertSlice) or inner.tensor.encoding
                else self.wanted[outer]
            )
            if (
                not wanted
                and outer not in self.in_memory
                and (kept := _convolution_input(body, inner))
            ):
                wanted = [kept]
            # Other dispatches read a left operand's layout as easily as the plain one.
            readable = outer not in self.captured or any(
                encoding.operand == 0 for encoding in wanted
            )
            plain = outer in self.in_memory or not wanted or not readable
            outputs += [(outer, inner, encoding) for encoding in [*[None] * plain, *wanted]]

        def inside() -> list[Value]:
            self.inside = True
            borrowed = {value: self[value] for value in op.captures if value in self.stand_in}
            self.mapping.update(
                {v: self.value(UnsetEncoding(), self.stand_in[v]) for v in borrowed}
            )
            self.body(body, [])
            self.mapping.update(borrowed)
            self.inside = False
            return [
                self.value(SetEncoding(e), self[inner]) if e else self[inner]
                for _, inner, e in outputs
            ]

        results = dict(zip(((outer, e) for outer, _, e in outputs), build.dispatch(self, inside)))
        for (outer, encoding), result in results.items():
            if encoding:
                self.encoded[outer, encoding] = result
                if (outer, None) not in results and (
                    encoding.operand == 0 or outer not in self.stand_in
                ):
                    self.stand_in[outer] = result
        return [results.get((outer, None)) or self.stand_in[outer] for outer in op.results]


def fuse_encodings(module: Module) -> Module:
    return clone_producers(_Fuser().module(module))
