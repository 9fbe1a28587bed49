"""Bring any input to the one form that later passes expect.

Calls are inlined. Dispatch regions and encodings are dissolved, to be formed afresh. Scalars and
sizes are folded, equal ops merged, and extents of arguments that must be equal get one symbol.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ircomp.analysis.overwrites import reads_first
from ircomp.ir import Block, Function, Module, Op, Size, TensorType, Value, index
from ircomp.lib.folding import element_of, folded
from ircomp.ops import build
from ircomp.ops.builder import open_requirements, sizes_of
from ircomp.ops.control import Assert, Call, Dispatch, If
from ircomp.ops.encoding import AnyEncodingChange
from ircomp.ops.movement import AnyReshape, Concat, ExtractSlice, InsertSlice, Movement, Pad
from ircomp.ops.scalar import (
    AffineApply,
    Constant,
    Scalar,
    constant_of,
)
from ircomp.ops.tensor import Dim, Empty, Extract, FromElements, Parameter
from ircomp.passes.canonical import StructuredNormalizer
from ircomp.passes.common import inline_call
from ircomp.passes.state import thread_globals

#: Beyond this many pieces, each is stored on its own rather than chosen for every element.
_FEW_PIECES = 4


class _Normalizer(StructuredNormalizer):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.functions = {function.name: function for function in module.functions}
        self.equal: dict[Size, Size] = {}

    def representative(self, extent: Size) -> Size:
        while extent in self.equal:
            extent = self.equal[extent]
        return extent

    def arguments(self, old: Sequence[Value]) -> Sequence[Value]:
        if not self.equal and not any(arg.is_tensor and arg.tensor.encoding for arg in old):
            return old
        new = self.new_arguments(old)
        for arg in new:
            arg.type = arg.tensor.encoded(None) if arg.is_tensor else arg.type
        return new

    def region(self, block: Block) -> Block:
        types = [arg.tensor.encoded(None) if arg.is_tensor else arg.type for arg in block.args]
        return self.block(types, lambda *args: self.body(block, args))

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        return super().body(reads_first(block), args)

    def merge_equal_extents(self, function: Function) -> bool:
        """Note the extents of arguments that some op needs to be equal. True if there are any."""
        self.equal = {}
        extents = {n for arg in function.body.args for n in arg.shape if not isinstance(n, int)}
        for op in function.body.ops if extents else ():
            for left, right, exact, _ in open_requirements(op):
                slack = left - right
                pair: list[Size] = [leaf.expr for leaf in sorted(index.leaves(slack))]
                is_pair = exact and len(pair) == 2 and extents.issuperset(pair)
                if is_pair and slack in (pair[0] - pair[1], pair[1] - pair[0]):
                    first, second = map(self.representative, pair)
                    if first != second:
                        self.equal[second] = first
        return bool(self.equal)

    def normalized(self, function: Function) -> Function:
        self.merge_equal_extents(function)
        function = self.function(function)
        while self.merge_equal_extents(function):
            function = self.function(function)
        return function

    def visit(self, op: Op) -> Sequence[Value]:
        operands = self.mapped(op.operands)
        match kind := op.kind:
            case Call():
                return inline_call(self, self.functions[kind.callee], operands)
            case Dispatch():
                return self.body(op.regions[0], [])
            case If() if (taken := constant_of(operands[0])) is not None:
                return self.body(op.regions[0 if taken else 1], [])
            case Assert() if constant_of(operands[0]):
                return []
            case AnyEncodingChange():
                return operands
            case Empty():
                return self.add(Empty(kind.element), operands)
            case Constant(type=TensorType() as type) if kind.is_splat and kind.data.ndim:
                scalar = build.constant(
                    self, type.element, kind.data[(0,) * kind.data.ndim + (...,)]
                )
                return [build.fill(self, scalar, build.empty(self, type.shape, type.element))]
            case Constant(type=TensorType() as type) | FromElements(type) | Parameter(type=type):
                return self.add(replace(kind, type=type.encoded(None)), operands)
            case Dim():
                return [build.index_value(self, kind.result_size(operands) or 0)]
            case Scalar() | AffineApply():
                return [folded(self, kind, operands)]
            case Extract() if found := element_of(self, operands[0], sizes_of(operands[1:])):
                return [found]
            case Concat() if len(operands) > _FEW_PIECES:
                return [self._piece_by_piece(kind, operands)]
            case Movement():
                return [self._moved(kind, operands)]
        return super().visit(op)

    def _moved(self, kind: Movement, operands: Sequence[Value]) -> Value:
        result, source = self.value(kind, *operands), operands[0]
        assert result.owner
        if isinstance(kind, AnyReshape) and isinstance(source.kind, AnyReshape) and source.owner:
            source = (
                source.owner.operands[0]
                if source.owner.operands[0].shape == result.shape
                else source
            )
        if result.shape != source.shape:
            return result
        if isinstance(kind, AnyReshape) or (isinstance(kind, Concat) and len(operands) == 1):
            return source
        if isinstance(kind, Pad) and all(amount.size == 0 for amount in operands[2:]):
            return source
        if (
            isinstance(kind, ExtractSlice | InsertSlice)
            and kind.large(operands).shape == source.shape
        ):
            return source if all(step == 1 for _, _, step in kind.window(result.owner)) else result
        return result

    def _piece_by_piece(self, kind: Concat, operands: Sequence[Value]) -> Value:
        joined = build.empty(self, self.value(kind, *operands).shape, operands[0].element)
        offsets: list[Size] = [0] * len(joined.shape)
        for piece in operands:
            for axis, (mine, all_) in enumerate(zip(piece.shape, joined.shape)):
                if axis != kind.axis:
                    build.assert_equal(
                        self, mine, all_, "tensor.concat: the other extents must be equal"
                    )
            joined = build.insert_slice(self, piece, joined, offsets)
            offsets[kind.axis] += piece.shape[kind.axis]
        return joined


def normalize(module: Module) -> Module:
    module = thread_globals(module)
    normalizer = _Normalizer(module)
    kept = (function for function in module.functions if function.public or function.initializes)
    return module.with_functions(list(map(normalizer.normalized, kept)))
