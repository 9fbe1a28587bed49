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

#: Each multiply-add waits for a load, and for what computes the RHS, but nothing is copied.
_FROM_MEMORY, _COMPUTED = 1, 2


def untiled(work: Work, cost: float = _COMPUTED) -> Plan:
    return Plan(cost, partial(lower_reduction, work), LOOPS if work.parallel else STAGE)


def plan(product: Product) -> Plan:
    if not product.fits_instruction:
        return untiled(product.work)
    if not product.work.parallel and dots.suits(product):  # Its vectors then run along K as well.
        return untiled(product.work, dots.COST)
    return untiled(product.work, _FROM_MEMORY if product.tiles else _COMPUTED)
