"""Running totals along an axis."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.ir import Block, Kind, Op, Value
from ircomp.ir.types import Type
from ircomp.ops.builder import require, tensor_of
from ircomp.ops.scalar import Scalar
from ircomp.ops.writer import Writer
from ircomp.records import record

#: The scalar ops that a scan may combine its terms with.
SCANNED = {
    f"arith.{name}"
    for name in "addf addi mulf muli maximumf minimumf maxsi minsi maxui minui".split()
}


@record()
class Scan(Kind):
    """Each element combines its own term with all those before it, grouped in any way."""

    mnemonic = "ircomp.scan"
    combiner: str
    axis: int

    def infer(self, operands: Sequence[Value], regions: Sequence[Block]) -> Sequence[Type]:
        terms = tensor_of(operands[0])
        require(self.combiner in SCANNED, f"it cannot combine terms with {self.combiner}")
        require(0 <= self.axis < len(terms.shape), f"{terms} has no dimension {self.axis}")
        require(not terms.encoding, "its terms cannot have an encoding")
        Scalar(self.combiner).result_type([terms.element] * 2)  # Raises unless it takes them.
        return [terms]

    def write(self, op: Op, writer: Writer) -> str:
        return f"{writer.string(self.combiner)} dimension({self.axis}) {writer.typed(op.operands)}"
