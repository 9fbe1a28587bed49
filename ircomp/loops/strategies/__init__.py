"""The ways to compute a contraction. Each gives a plan where it is legal, and that gives loops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ircomp.errors import Error
from ircomp.loops.strategies import dots, gemm, scaled, vector_loops, winograd
from ircomp.loops.strategies.product import Product, kernel_column
from ircomp.loops.work import Plan, Work
from ircomp.ops.kernel import BLOCKS, Kernel, field_text

STRATEGIES: dict[str, Callable[[Product], Plan | None]] = {
    "vector-loops": vector_loops.plan,
    "gemm": gemm.plan,
    "dots": dots.plan,
    "scaled": scaled.plan,
    "winograd-4": partial(winograd.plan, 4),
    "winograd-6": partial(winograd.plan, 6),
}


def _plans(work: Work) -> dict[str, Plan]:
    """Those of the stated strategy, or of all."""
    stated = work.kernel.strategy
    if stated and stated not in STRATEGIES:
        raise Error(f"unknown strategy '{stated}': the strategies are {', '.join(STRATEGIES)}")
    if not work.kernel.instruction or not kernel_column(work.stage):
        return {"vector-loops": vector_loops.untiled(work)}
    product = Product(work)
    plans = {name: STRATEGIES[name](product) for name in ([stated] if stated else STRATEGIES)}
    return {name: plan for name, plan in plans.items() if plan}


def _check_against(stated: Kernel, decided: Kernel) -> None:
    if stated.blocks and decided.blocks:
        sizes = zip(stated.blocks, decided.blocks)
        stated = replace(stated, blocks=tuple(size or open for size, open in sizes))
    for name, value in stated.stated().items():
        if value != (own := getattr(decided, name)):
            instead = f", only {field_text(own)}" if own else ""
            what = f"{name} = {field_text(value)}{instead}"
            raise Error(f"the strategy {decided.strategy} cannot have {what}")


def plan_kernel(work: Work) -> Plan:
    """The cheapest plan that is as the op's kernel states. That may leave nothing open."""
    stated = work.kernel
    try:
        plans = _plans(work)
        if stated.strategy and stated.strategy not in plans:
            raise Error(f"the strategy {stated.strategy} cannot compute this contraction")
        name, plan = min(plans.items(), key=lambda entry: entry[1].cost)
        decided = replace(
            stated,
            strategy=name,
            sources=plan.sources,
            blocks=plan.matrix.blocks.limits if plan.matrix else (),
            tasks=plan.tasks,
            alternates=stated.alternates and plan.tasks == BLOCKS,
        )
        _check_against(stated, decided)
    except Error as error:
        raise Error(error.message, work.stage.op.location) from None
    return replace(plan, kernel=decided)
