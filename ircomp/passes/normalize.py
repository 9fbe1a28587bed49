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
from ircomp.ops.movement import UNEQUAL_PIECES, AnyReshape, AnySlice, Concat, Movement, Pad
from ircomp.ops.scalar import AffineApply, Constant, Scalar, constant_of
from ircomp.ops.tensor import Dim, Empty, Extract, FromElements, Parameter
from ircomp.passes.canonical import StructuredNormalizer
from ircomp.passes.common import Unencoding, inline_call
from ircomp.passes.state import thread_globals

#: Beyond this many pieces, each is stored on its own rather than chosen for every element.
_FEW_PIECES = 4


def _unless_idle(result: Value) -> Value:
    """The result of a movement, or the earlier tensor that it is no different from."""
    op = result.owner
    assert op
    source = op.operands[0]
    if isinstance(op.kind, AnyReshape) and isinstance(source.kind, AnyReshape) and source.owner:
        before = source.owner.operands[0]
        source = before if before.shape == result.shape else source
    if result.shape != source.shape:
        return result
    match op.kind:
        case Concat():
            is_idle = len(op.operands) == 1
        case Pad():
            is_idle = all(amount.size == 0 for amount in op.operands[2:])
        case AnySlice():
            is_whole = op.kind.large(op.operands).shape == source.shape
            is_idle = is_whole and all(step == 1 for _, _, step in op.kind.window(op))
        case _:
            is_idle = isinstance(op.kind, AnyReshape)
    return source if is_idle else result


class _Normalizer(StructuredNormalizer, Unencoding):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.functions = {function.name: function for function in module.functions}
        self.equal: dict[Size, Size] = {}

    def representative(self, extent: Size) -> Size:
        while extent in self.equal:
            extent = self.equal[extent]
        return extent

    def arguments(self, old: Sequence[Value]) -> Sequence[Value]:
        return self.new_arguments(old) if self.equal else super().arguments(old)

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
            case Constant(type=TensorType() as type) if kind.is_splat and type.shape:
                scalar = build.constant(self, type.element, kind.source.element(0))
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
                return [_unless_idle(self.value(kind, *operands))]
        return super().visit(op)

    def _piece_by_piece(self, kind: Concat, operands: Sequence[Value]) -> Value:
        joined = build.empty(self, self.value(kind, *operands).shape, operands[0].element)
        offsets: list[Size] = [0] * len(joined.shape)
        for piece in operands:
            for axis, extents in enumerate(zip(piece.shape, joined.shape)):
                if axis != kind.axis:
                    build.assert_equal(self, *extents, UNEQUAL_PIECES)
            joined = build.insert_slice(self, piece, joined, offsets)
            offsets[kind.axis] += piece.shape[kind.axis]
        return joined


def normalize(module: Module) -> Module:
    module = thread_globals(module)
    normalizer = _Normalizer(module)
    kept = (function for function in module.functions if function.public or function.initializes)
    return module.with_functions(list(map(normalizer.normalized, kept)))
