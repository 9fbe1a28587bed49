"""The strategy that is always legal: the loops of any reduction, on no matrix kernel.

It serves one row times a computed matrix, depthwise convolutions and untiled contractions.
"""

from __future__ import annotations

from functools import partial

from ircomp.loops.reduction import lower_reduction
from ircomp.loops.strategies import dots
from ircomp.loops.strategies.product import Product
from ircomp.loops.work import Plan, Work
from ircomp.ops.kernel import LOOPS, STAGE


def _at(cost: float, work: Work) -> Plan:
    return Plan(cost, partial(lower_reduction, work), LOOPS if work.parallel else STAGE)


def untiled(work: Work) -> Plan:
    return _at(work.target.costs.kernels.loops_computed, work)


def plan(product: Product) -> Plan:
    work, costs = product.work, product.work.target.costs.kernels
    if not product.fits_instruction:
        return untiled(work)
    if not work.parallel and dots.suits(product):  # Its vectors then run along K as well.
        return _at(costs.dots, work)
    return _at(costs.loops_from_memory, work) if product.tiles else untiled(work)
