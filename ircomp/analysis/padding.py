"""What the padding of a packed tensor holds after an elementwise op, and whether that matters."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ircomp.ir import Array, Op, ScalarType, Value
from ircomp.ops.scalar import Scalar, constant_of

Evaluate = Callable[[Scalar, Sequence[ScalarType], Sequence[Array]], Array]


def is_zero(padding: Array | None) -> bool:
    return padding is not None and bool(padding == 0)


def needs_mask(padding: Array | None, other: Array | None, element: ScalarType) -> bool:
    """Whether a factor's padding may spoil a sum, given the other factor's.

    One zero makes an integer product zero, but zero times infinity or NaN is not.
    """
    finite = element.kind == "int" or (padding is not None and bool(np.isfinite(padding)))
    return not (is_zero(padding) or (finite and is_zero(other)))


def padding_after(op: Op, paddings: Sequence[Array | None], evaluate: Evaluate) -> Array | None:
    """The padding of the result, given that of each input; None is anything at all.

    An input that is broadcast along the padded dim has real data there, so it counts as anything:
    ``(0 - zero_point) * scale`` is not zero, and neither is ``0 * scale`` if the scale is infinite.
    """
    (body,) = op.regions
    known: dict[Value, Array | None] = dict(zip(body.args, paddings))

    def get(value: Value) -> Array | None:
        return known[value] if value in known else constant_of(value)

    for inner in body.ops:
        if isinstance(inner.kind, Scalar):
            operands = [get(value) for value in inner.operands]
            given = [operand for operand in operands if operand is not None]
            if len(given) == len(operands):
                types = [value.element for value in inner.operands]
                known[inner.result] = evaluate(inner.kind, types, given)
            elif inner.kind.op in ("arith.muli", "arith.andi"):
                known[inner.result] = next(filter(is_zero, operands), None)
    return get(body.results[0])
