"""Ops that make a tensor or look into one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ircomp.errors import Error
from ircomp.ir import Block, Kind, Op, Requirement, Size, Value, index
from ircomp.ir.types import INDEX, Encoding, ScalarType, TensorType, Type
from ircomp.ops.builder import require, sizes_of, tensor_of
from ircomp.ops.movement import not_negative
from ircomp.ops.writer import Writer
from ircomp.records import record


@record()
class Empty(Kind):
    """MLIR leaves the contents undefined; here they are zero."""

    mnemonic = "tensor.empty"
    element: ScalarType
    encoding: Encoding | None = None

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [TensorType(sizes_of(operands), self.element, self.encoding)]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        return not_negative(op.result.shape)

    def write(self, op: Op, writer: Writer) -> str:
        return f"({writer.dynamic(op.operands)}) : {writer.type(op.result.type)}"


@record()
class Dim(Kind):
    """Operands: the tensor, and the axis as a constant."""

    mnemonic = "tensor.dim"

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        source = tensor_of(operands[0])
        (axis,) = sizes_of(operands[1:])
        if axis not in range(len(source.shape)):
            raise Error(f"{source} has no dimension {axis}")
        return [INDEX]

    def result_size(self, operands: Sequence[Value]) -> Size | None:
        axis = operands[1].size
        assert isinstance(axis, int)
        return operands[0].shape[axis]

    def write(self, op: Op, writer: Writer) -> str:
        return f"{writer.values(op.operands)} : {writer.type(op.operands[0].type)}"


@record()
class Extract(Kind):
    """One element. Each index is clamped to its dimension, and an empty tensor gives zero."""

    mnemonic = "tensor.extract"

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        source = tensor_of(operands[0])
        rank = len(source.shape)
        require(len(sizes_of(operands[1:])) == rank, f"expected {rank} indices")
        return [source.element]

    def write(self, op: Op, writer: Writer) -> str:
        source, *at = op.operands
        return f"{writer.value(source)}[{writer.values(at)}] : {writer.type(source.type)}"


@record()
class Insert(Kind):
    """Operands: an element, the tensor that gets it, and indices, which are clamped."""

    mnemonic = "tensor.insert"

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        (element,) = Extract().infer(operands[1:], regions)
        require(operands[0].type is element, f"expected an element of type {element}")
        return [operands[1].type]

    def requirements(self, op: Op) -> Iterator[Requirement]:
        return (Requirement.at_most(1, n, "the tensor is empty") for n in op.result.shape)

    def write(self, op: Op, writer: Writer) -> str:
        element, into, *at = op.operands
        place = f"{writer.value(into)}[{writer.values(at)}]"
        return f"{writer.value(element)} into {place} : {writer.type(into.type)}"


@record()
class FromElements(Kind):
    """``buffers`` is as for a dispatch."""

    mnemonic = "tensor.from_elements"
    type: TensorType
    buffers: tuple[int, ...] | None = None

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        require(all(isinstance(n, int) for n in self.type.shape), "the shape must be static")
        count = index.product(self.type.shape)
        require(len(operands) == count, f"expected {count} elements")
        element = self.type.element
        require(all(value.type is element for value in operands), f"expected {element} elements")
        return [self.type]

    def write(self, op: Op, writer: Writer) -> str:
        plan = f" {{ircomp.buffers = {list(self.buffers)}}}" if self.buffers else ""
        return f"{writer.values(op.operands)}{plan} : {writer.type(self.type)}"


@record()
class Parameter(Kind):
    """A weight that a parameter file supplies. It becomes a constant before anything runs."""

    mnemonic = "flow.tensor.constant"
    scope: str
    key: str
    type: TensorType

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        require(all(isinstance(n, int) for n in self.type.shape), "the shape must be static")
        return [self.type]

    def write(self, op: Op, writer: Writer) -> str:
        name = f"{writer.string(self.scope)}::{writer.string(self.key)}"
        return f"#flow.parameter.named<{name}> : {writer.type(self.type)}"


@record()
class Barrier(Kind):
    """Its operand, which passes may not look through."""

    mnemonic = "util.optimization_barrier"
    opaque_sizes = True

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        return [operands[0].type]

    def write(self, op: Op, writer: Writer) -> str:
        return writer.typed(op.operands)
