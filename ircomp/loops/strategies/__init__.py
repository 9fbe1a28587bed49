"""The ways to compute a contraction. Each says what it costs, where it is legal, and its loops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ircomp.loops.reduction import lower_reduction
from ircomp.loops.strategies import dots, gemm, scaled, winograd
from ircomp.loops.strategies.product import kernel_column
from ircomp.loops.work import Nest, Work
from ircomp.ops.structured import generic_of
from ircomp.plan.kernels import Problem
from ircomp.plan.schedule import Stage
from ircomp.plan.winograd import cost as winograd_cost


@dataclass(frozen=True)
class Strategy:
    #: Cycles for each vector of multiply-adds that the IR states; infinite if it is not legal.
    cost: Callable[[Problem], float]
    lower: Callable[[Work], Nest]


def _vector_loops_cost(problem: Problem) -> float:
    """Each multiply-add waits for a load, and for what computes the RHS, but nothing is copied."""
    return 1 if problem.rhs_is_ready else 2


#: Matrix-vector products on a computed matrix, depthwise convolutions and untiled contractions.
VECTOR_LOOPS = Strategy(_vector_loops_cost, lower_reduction)
STRATEGIES = {
    "vector-loops": VECTOR_LOOPS,
    "gemm": Strategy(gemm.cost, gemm.lower),
    "dots": Strategy(dots.cost, dots.lower),
    "scaled": Strategy(scaled.cost, lambda work: scaled.lower(work) or lower_reduction(work)),
    "winograd-4": Strategy(partial(winograd_cost, 4), partial(winograd.lower, 4)),
    "winograd-6": Strategy(partial(winograd_cost, 6), partial(winograd.lower, 6)),
}


def strategy_of(stage: Stage) -> Strategy:
    """Vector loops also serve reductions that are not contractions."""
    kernel = generic_of(stage.op).kernel if kernel_column(stage) else None
    return STRATEGIES[kernel.strategy] if kernel else VECTOR_LOOPS
