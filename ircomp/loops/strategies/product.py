"""A data-tiled contraction as a matrix kernel sees it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from ircomp.analysis.bodies import as_contraction
from ircomp.errors import Error
from ircomp.ir import I8, Leaf, Size, index
from ircomp.loops import nodes
from ircomp.loops.nodes import Const, Node
from ircomp.loops.reduction import added_to, converted
from ircomp.loops.strategies import operands
from ircomp.loops.work import Work
from ircomp.ops.movement import Unpack
from ircomp.ops.structured import Generic, generic_of
from ircomp.plan.schedule import Stage
from ircomp.plan.vectors import Axis, flattened
from ircomp.targets.instructions import computes, is_shifted, named_instruction


def kernel_column(stage: Stage) -> Leaf | None:
    """The variable along which the vectors of a stage's matrix kernel run, if it has one."""
    unpack, kind = stage.unpack, stage.op.kind
    kernel = kind.kernel if isinstance(kind, Generic) else None
    if not kernel or not kernel.instruction or not unpack or not isinstance(unpack.kind, Unpack):
        return None
    tiled = [axis for axis, size in unpack.kind.tiles(unpack.operands).items() if size != 1]
    return stage.free.get(tiled[0])


class Product:
    def __init__(self, work: Work) -> None:
        self.work, self.stage, self.elements = work, work.stage, work.elements
        op, kernel = work.stage.op, work.kernel
        contraction = as_contraction(op)
        column = kernel_column(work.stage)
        assert contraction and column
        self.kernel, self.column, self.summed = kernel, column, work.stage.summed
        self.instruction = named_instruction(work.target, kernel.instruction)
        self.width = kernel.vectors * self.instruction.lanes(work.target)
        self.height = self.instruction.rows(kernel.vectors, work.target)
        self._unsigned, lhs = contraction.unsigned, 1 - kernel.rhs
        if column in index.leaves(*generic_of(op).maps[lhs](work.stage.point)):
            raise Error(f"operand {kernel.rhs} is not the one whose tiles span the columns")
        types = contraction.types[lhs], contraction.types[kernel.rhs], contraction.types[2]
        signs = self._unsigned[lhs], self._unsigned[kernel.rhs]
        is_whole = index.product(leaf.count for leaf in self.summed) % self.instruction.k == 0
        #: Whether the instruction can multiply the factors themselves, and not just their levels.
        self.fits_instruction = is_whole and computes(self.instruction, types, signs)
        # Bytes of the wrong sign have 128 added or taken away, and the sums are corrected.
        self.shifted = is_shifted(self.instruction, contraction.types[lhs], self._unsigned[lhs])
        #: The correction is the product of one more row of the LHS, which holds the shift alone.
        self.extra_rows = 1 if self.shifted else 0

    @cached_property
    def tiles(self) -> operands.PackedTiles | None:
        """The RHS, if it lies in memory as the kernel reads it."""
        rhs, column = self.rhs({}), self.column
        return operands.tiles_in_memory(rhs, column, self.summed, self.width, self.instruction)

    @cached_property
    def rows(self) -> Axis:
        """A loop that the RHS ignores is more rows, even if the op calls it a batch."""
        others = (axis for axis in self.work.axes if axis.leaf is not self.column)
        varying = nodes.dependencies(self.rhs({}))
        free = [axis for axis in others if varying.isdisjoint((axis.leaf, *axis.aliases))]
        cut = (axis for axis in free if not axis.is_whole or axis.aliases)
        return next(cut, None) or flattened([axis.leaf for axis in free])

    @property
    def batch(self) -> list[Axis]:
        taken = {self.column, self.rows.leaf, *self.rows.aliases}
        return [axis for axis in self.work.axes if axis.leaf not in taken]

    def _operand(self, number: int, replaced: Mapping[Leaf, Size]) -> Node:
        op = self.stage.op
        at = generic_of(op).maps[number](self.stage.point)
        moved = tuple(index.substitute(i, replaced) for i in at)
        return self.elements.at(op.operands[number], moved)

    def _factor(self, number: int, replaced: Mapping[Leaf, Size]) -> Node:
        element = self._operand(number, replaced)
        # A variable that the ranges of the loops cancel may come back once another is replaced.
        # The factor does not depend on it, so no strategy has to give it a value.
        needed = nodes.dependencies(self._operand(number, {})) | index.leaves(*replaced.values())
        if cancelled := nodes.dependencies(element) & index.leaves(*self.stage.point) - needed:
            element = self._operand(number, {**replaced, **dict.fromkeys(cancelled, 0)})
        return converted(element, self.instruction.operand, self._unsigned[number])

    def lhs(self, replaced: Mapping[Leaf, Size] | None = None) -> Node:
        node = self._factor(1 - self.kernel.rhs, replaced or {})
        return nodes.apply("arith.xori", node, nodes.number(I8, -128)) if self.shifted else node

    def rhs(self, replaced: Mapping[Leaf, Size]) -> Node:
        """The factor that varies along ``column``, with some variables replaced."""
        return self._factor(self.kernel.rhs, replaced)

    def initial(self) -> Node:
        """What the products are added to."""
        return self._operand(-1, {})

    def result(self, total: Node) -> Node:
        """The contraction's element, given a kernel's sum of its products, which starts from +0."""
        initial = self.initial()
        if isinstance(initial, Const) and initial.is_zero:
            return converted(total, initial.type)
        if total.type.kind != "float":
            return added_to(initial, total, "arith.addi")
        # A kernel's empty sum is +0, which would change an initial -0.
        has_terms = [leaf.count - 1 for leaf in self.summed]
        total = nodes.guarded(has_terms, total, nodes.number(total.type, -0.0))
        return added_to(initial, total, "arith.addf")
