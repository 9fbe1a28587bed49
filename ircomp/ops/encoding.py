"""Ops that give a tensor an encoding, take it away, or ask for its storage size."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.ir import INDEX, Block, Encoding, Kind, Op, ScalarType, TensorType, Type, Value
from ircomp.ops.builder import sizes_of, tensor_of
from ircomp.ops.movement import Index, Movement, Piece
from ircomp.ops.writer import Writer
from ircomp.records import record


class AnyEncodingChange(Movement):
    """An encoding never changes a tensor's values."""

    __slots__ = ()

    def pull(self, op: Op, at: Index) -> list[Piece]:
        return [Piece(op.operands[0], at)]

    def push(self, op: Op, at: Index) -> Piece | None:
        return Piece(op.result, at)


@record()
class SetEncoding(AnyEncodingChange):
    mnemonic = "iree_encoding.set_encoding"
    encoding: Encoding

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [tensor_of(operands[0]).encoded(self.encoding)]

    def write(self, op: Op, writer: Writer) -> str:
        source = writer.values(op.operands) + writer.encoding_dims(op.result)
        return f"{source} : {writer.types(op.operands)} -> {writer.types(op.results)}"


@record()
class UnsetEncoding(AnyEncodingChange):
    mnemonic = "iree_encoding.unset_encoding"

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [tensor_of(operands[0]).encoded(None)]

    def write(self, op: Op, writer: Writer) -> str:
        source = writer.values(op.operands) + writer.encoding_dims(op.operands[0])
        result = writer.types(op.results) + writer.dims(op.operands[0])
        return f"{source} : {writer.types(op.operands)} -> {result}"


@record()
class SizeOf(Kind):
    """The bytes that a tensor of these extents takes once its encoding is resolved."""

    mnemonic = "stream.tensor.sizeof"
    element: ScalarType
    encoding: Encoding | None

    def measured(self, operands: Sequence[Value]) -> TensorType:
        return TensorType(sizes_of(operands), self.element, self.encoding)

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        self.measured(operands)
        return [INDEX]

    def write(self, op: Op, writer: Writer) -> str:
        return f"{writer.shaped(self.measured(op.operands), op.operands)} : index"
