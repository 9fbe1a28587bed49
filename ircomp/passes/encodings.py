"""Mark contractions with encodings, and move those to the edges of their dispatches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ircomp.analysis import access
from ircomp.analysis.bodies import is_map, is_matrix_product, is_reduction, uses_position
from ircomp.analysis.ranges import Ranges
from ircomp.analysis.reuse import is_repeatable
from ircomp.analysis.uses import constant_values, users_in
from ircomp.analysis.views import as_map
from ircomp.ir import AffineMap, Block, Encoding, Function, Module, Op, Value
from ircomp.ops import build
from ircomp.ops.encoding import AnyEncodingChange, SetEncoding, UnsetEncoding
from ircomp.ops.movement import AnyReshape, Pad, reindex
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.structured import generic_of
from ircomp.ops.tensor import Empty
from ircomp.plan.kernels import encoding_of, serves_any_rows
from ircomp.plan.layouts import fits


class _Marker(TensorRewriter):
    def __init__(self) -> None:
        super().__init__()
        self.ranges = Ranges()

    def function(self, function: Function) -> Function:
        self.constants = constant_values(function.body)
        return super().function(function)

    def visit(self, op: Op) -> Sequence[Value]:
        if not is_matrix_product(op) or any(value.tensor.encoding for value in op.operands):
            return self.copy(op)
        encoding = encoding_of(op, 0, self.ranges)
        if any(x in self.constants and serves_any_rows(encoding, x) for x in op.operands[:2]):
            encoding = replace(encoding, any_rows=True)
        operands = [
            self.value(SetEncoding(replace(encoding, operand=number)), self[value])
            for number, value in enumerate(op.operands)
        ]
        return [self.value(UnsetEncoding(), *self.copy(op, operands))]


def set_encoding(module: Module) -> Module:
    return _Marker().module(module)


def _composed(encoding: Encoding, step: AffineMap) -> Encoding | None:
    """The encoding of a tensor whose dims ``step`` gives from those of the encoded one, or None if
    no dim of the contraction is left."""
    bcast = step.after(encoding.bcast_map) if encoding.bcast_map else step
    moved = replace(encoding, bcast_map=None if bcast == AffineMap.identity(bcast.dims) else bcast)
    return moved if moved.tensor_map.used else None


def _takes_encodings(op: Op) -> bool:
    """Whether an op can run on tiles as it does on plain tensors."""
    if not is_map(op) or uses_position(op):
        return False
    return all(map.is_projection for map in generic_of(op).maps)


def _under_unset(value: Value) -> Value | None:
    """The encoded tensor that ``value`` is the plain form of."""
    op = value.owner
    return op.operands[0] if op and isinstance(op.kind, UnsetEncoding) else None


class _Propagator(TensorRewriter):
    """Encodings move within their block, so they stop at the edge of a dispatch."""

    def __init__(self) -> None:
        super().__init__()
        self.users: dict[Value, list[Op | None]] = {}
        self.local: set[Op] = set()
        #: The block's last reduction and what follows it.
        self.epilogue: set[Op] = set()

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        if not any(isinstance(op.kind, AnyEncodingChange) for op in block.ops):
            return super().body(block, args)
        outer = self.users, self.local, self.epilogue
        reductions = [n for n, op in enumerate(block.ops) if is_reduction(op)]
        self.users = users_in(block)
        self.local = set(block.ops)
        self.epilogue = set(block.ops[reductions[-1] :] if reductions else ())
        results = super().body(block, args)
        self.users, self.local, self.epilogue = outer
        return results

    def visit(self, op: Op) -> Sequence[Value]:
        if isinstance(op.kind, SetEncoding) and fits(op.kind.encoding, op.result.shape):
            return [self._encoded(op.operands[0], op.kind.encoding)]
        if op in self.epilogue and _takes_encodings(op) and (encoding := self._of_sums(op)):
            return [self.value(UnsetEncoding(), self._on_encoded(op, encoding))]
        return self.copy(op)

    def _of_sums(self, op: Op) -> Encoding | None:
        """The encoding of a contraction's result that ``op`` reads in the order that it writes."""
        maps = generic_of(op).maps
        for value, map in zip(self.mapped(op.operands[:-1]), maps):
            source = _under_unset(value) if map == maps[-1] else None
            encoding = source.tensor.encoding if source else None
            if encoding and encoding.operand == 2 and fits(encoding, value.shape):
                return encoding
        return None

    def _on_encoded(self, op: Op, encoding: Encoding) -> Value:
        loops = generic_of(op).maps[-1].inverse()
        pairs = zip(op.operands, generic_of(op).maps)
        operands = [self._encoded(v, _composed(encoding, map.after(loops))) for v, map in pairs]
        self.location = op.location
        return self.copy(op, operands)[0]

    def _encoded(self, old: Value, encoding: Encoding | None) -> Value:
        """``old`` with an encoding, set as far upstream as it can be."""
        if encoding is None or not old.is_tensor:
            return self[old]
        new = build.once(self, ("encoded", old, encoding), lambda: self._upstream(old, encoding))
        if not isinstance(new.kind, SetEncoding):  # It takes the place of the plain tensor.
            new.name = new.name or old.name
        return new

    def _upstream(self, old: Value, encoding: Encoding) -> Value:
        op = old.owner
        new = self[old]
        if (source := _under_unset(new)) and source.tensor.encoding == encoding:
            return source
        if op and op in self.local and (is_repeatable(op) or len(self.users[old]) == 1):
            if isinstance(op.kind, Empty):
                return build.empty(self, new.shape, new.element, encoding)
            if _takes_encodings(op) and op not in self.epilogue:
                return self._on_encoded(op, encoding)
            if step := self._step(op):
                source = self._encoded(op.operands[0], _composed(encoding, step))
                if source.tensor.encoding:
                    plain = self.value(UnsetEncoding(), source)
                    (new,) = self.copy(op, [plain, *self.mapped(op.operands[1:])])
                    new.name = old.name
        return self.value(SetEncoding(encoding), new)

    @staticmethod
    def _step(op: Op) -> AffineMap | None:
        """Which dims of a reshape's or pad's source those of its result are, if that is affine."""
        whole = AffineMap.identity(len(op.result.shape))
        if not isinstance(op.kind, AnyReshape):
            return whole if isinstance(op.kind, Pad) else None
        ranged = access.variables(op.result.shape)
        return as_map(reindex(ranged, op.result.shape, op.operands[0].shape), ranged)


def propagate_encodings(module: Module) -> Module:
    return _Propagator().module(module)
