"""How far a lower precision may move a result: enough for its rounding, not for a wrong scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ircomp.analysis.access import as_int
from ircomp.ir import Array, Module, Op
from ircomp.ops.structured import generic_of
from ircomp.plan.precision import PrecisionPlan
from ircomp.targets import Options
from ircomp.testing.tolerance import Bounding

#: The error of a product of two factors, as a share of the product of the largest ones. Errors
#: have either sign, so a sum's grows with the root of its length.
_SHARES = {"bf16": 0.02, "int8": 0.04, "int4": 0.25}


class LossyBounding(Bounding):
    """For the module that ``lower-precision`` is given."""

    def __init__(self, options: Options, module: Module, observe: Callable[..., None]) -> None:
        super().__init__(module, observe)
        plans = [PrecisionPlan(f, options, lambda _: None) for f in module.functions]
        self._share = _SHARES[options.precision]
        self._products = {op for plan in plans for op in plan.schemes}
        # State is rounded too, and so are tables, whose rows go anywhere.
        self.lost = bool(module.globals) or any(plan.tables for plan in plans)

    def _largest(self, array: Array) -> float:
        largest = float((np.abs(array.astype(np.float64)) + self.bound(array)).max(initial=0))
        return largest if math.isfinite(largest) else math.inf

    def _generic(self, op: Op, arrays: Sequence[Array]) -> list[Array]:
        bounds = super()._generic(op, arrays)
        if op not in self._products:
            return bounds
        kind = generic_of(op)
        extents = kind.extents([array.shape for array in arrays])
        depth = math.prod(as_int(n) for n, sums in zip(extents, kind.reductions) if sums)
        error = self._share * math.sqrt(depth) * self._largest(arrays[0]) * self._largest(arrays[1])
        return [bounds[0] + (error if math.isfinite(error) else np.inf)]
