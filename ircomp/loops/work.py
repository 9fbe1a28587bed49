"""What lowering one stage of a dispatch takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, Protocol, TypeAlias

from ircomp.ir import Leaf, ScalarType, Size, index
from ircomp.loops.elements import Elements
from ircomp.loops.nodes import Buffer, Node, Statement
from ircomp.ops.kernel import MEMORY, PANEL, Kernel
from ircomp.plan.blocking import Blocks, MatrixProblem, derived
from ircomp.plan.memory import ALIGNMENT
from ircomp.plan.schedule import Stage
from ircomp.plan.vectors import Axis
from ircomp.records import record
from ircomp.targets import Target

#: Added to a pitch, since rows that are a power of two apart would compete for one cache set.
STAGGER = 16
_OPEN = Kernel()

Body: TypeAlias = list[Statement]
#: A stage's epilogue: what to do with its finished elements, one for each result.
Finish: TypeAlias = Callable[[Sequence[Node]], Body]


class Scratch:
    """The memory that each thread has to itself during a launch."""

    def __init__(self) -> None:
        self.bytes: Size = 0
        #: How many steps of the innermost shared loop the stages hold at once.
        self.rows: Size = 1
        #: The padded length of a stage's innermost dimension.
        self.pitches: dict[Buffer, Size] = {}

    def take(
        self,
        element: ScalarType,
        count: Size,
        rewritten_in: Sequence[Leaf] = (),
        reserve: bool = True,
    ) -> Buffer:
        """The next free bytes. Unless they are reserved, they are handed out again."""
        buffer = Buffer(element, count, start=self.bytes, rewritten_in=tuple(rewritten_in))
        if reserve:
            self.reserve(buffer)
        return buffer

    def reserve(self, buffer: Buffer) -> None:
        end = buffer.start + index.round_up(buffer.size * buffer.element.bytes, ALIGNMENT)
        self.bytes = derived(end)


@record()
class Work:
    """``axes`` are the stage's parallel loops. The rows and the columns may cover only part of
    their ranges."""

    stage: Stage
    axes: Sequence[Axis]
    finish: Finish
    elements: Elements
    scratch: Scratch
    #: Whether the stage is the whole launch, so that threads share its loops.
    parallel: bool
    #: The part of the outermost summed loop whose terms matter, if that is not all of it.
    summed: Axis | None = None
    #: What the IR states of a contraction's plan.
    kernel: Kernel = _OPEN

    @property
    def target(self) -> Target:
        return self.elements.options.target


@record()
class Nest:
    """Loops whose steps are independent, and their body."""

    axes: Sequence[Axis]
    body: Body
    #: Of a stage that is a whole launch: loops that start when all of these have ended.
    then: Nest | None = None


class Matrix(NamedTuple):
    problem: MatrixProblem
    blocks: Blocks


class MatrixLoops(Protocol):
    problem: MatrixProblem
    blocks: Blocks

    def lower(self) -> Nest: ...


@record()
class Plan:
    """How a strategy would compute a contraction. ``lower`` builds the loops, and cannot refuse."""

    #: Cycles for each vector of the multiply-adds that the IR states.
    cost: float
    lower: Callable[[], Nest]
    tasks: str
    #: On a matrix kernel, the nest has one loop, over these blocks.
    blocking: Callable[[], Matrix] | None = None
    #: All of this as the IR is to state it, once the plan is chosen.
    kernel: Kernel = _OPEN

    @staticmethod
    def on_matrix_kernel(cost: float, tasks: str, prepare: Callable[[], MatrixLoops]) -> Plan:
        """Only the plan that is chosen has its blocks worked out."""
        loops = cache(prepare)
        return Plan(
            cost, lambda: loops().lower(), tasks, lambda: Matrix(loops().problem, loops().blocks)
        )

    @property
    def matrix(self) -> Matrix | None:
        return self.blocking() if self.blocking else None

    @property
    def sources(self) -> tuple[str, ...]:
        if not self.matrix:
            return ()
        problem = self.matrix.problem
        return tuple(PANEL if fills else MEMORY for fills in (problem.fills_lhs, problem.fills_rhs))
