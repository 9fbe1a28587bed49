"""Take encodings out of the dispatches that need them, and into those that produce the tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ircomp.analysis.uses import constant_values
from ircomp.ir import Block, Encoding, Function, Module, Op, Value
from ircomp.ops import build
from ircomp.ops.control import Dispatch
from ircomp.ops.encoding import SetEncoding, UnsetEncoding
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scalar import Constant
from ircomp.passes.dispatches import clone_producers
from ircomp.plan.encodings import Forms, plan_hoisting


class _Hoister(TensorRewriter):
    def function(self, function: Function) -> Function:
        self.constants = constant_values(function.body)
        self.leaving: dict[Op, list[Op]] = {}
        self.hoisted: dict[Op, Sequence[Value]] = {}
        return super().function(function)

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        if any(isinstance(op.kind, Dispatch) for op in block.ops):
            self.leaving |= plan_hoisting(block, self.constants)
        return super().body(block, args)

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op.kind, Dispatch):
            return self.hoisted.get(op) or self.copy(op)
        (body,) = op.regions
        for mark in filter(self.leaving.__contains__, body.ops):
            for feeding in dict.fromkeys(self.leaving[mark]):
                self.emit(feeding)
            key = (self[mark.operands[0]], mark.kind)
            if key not in self.available:
                self.available[key] = tuple(self.copy(mark))
            self.hoisted[mark] = self.available[key]
        self.location = op.location
        return build.dispatch(self, lambda: self.body(body, []), op.kind)


def hoist_encodings(module: Module) -> Module:
    return _Hoister().module(module)


class _Fuser(TensorRewriter):
    """A tensor is encoded where it is defined, so also outside any loop that uses it."""

    def function(self, function: Function) -> Function:
        self.forms = Forms(function)
        self.encoded: dict[tuple[Value, Encoding], Value] = {}
        #: For a tensor that is kept only in encoded form, that form.
        self.only_form: dict[Value, Value] = {}
        return super().function(function)

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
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
            for encoding in self.forms.wanted[value]:
                if (value, encoding) not in self.encoded:
                    encode = partial(self.add, SetEncoding(encoding), [self[value]])
                    (self.encoded[value, encoding],) = build.dispatch(self, encode)
                    if isinstance(value.kind, Constant):
                        self.only_form.setdefault(value, self.encoded[value, encoding])

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op.kind, Dispatch):
            return self.copy(op)
        (body,) = op.regions
        outputs = [
            (outer, inner, form)
            for outer, inner in zip(op.results, body.results)
            for form in self.forms.stored(op, outer, inner)
        ]

        def inside() -> list[Value]:
            borrowed = {value: self[value] for value in op.captures if value in self.only_form}
            for value in borrowed:
                self.mapping[value] = self.value(UnsetEncoding(), self.only_form[value])
            self.copier().body(body, [])
            results = [self.value(SetEncoding(e), self[v]) if e else self[v] for _, v, e in outputs]
            self.mapping.update(borrowed)
            return results

        plain = {}
        for (outer, _, encoding), result in zip(outputs, build.dispatch(self, inside, op.kind)):
            if encoding is None:
                plain[outer] = result
                continue
            self.encoded[outer, encoding] = result
            if outer not in plain and (encoding.operand == 0 or outer not in self.only_form):
                self.only_form[outer] = result
        return [plain.get(outer) or self.only_form[outer] for outer in op.results]


def fuse_encodings(module: Module) -> Module:
    return clone_producers(_Fuser().module(module))
