"""Affine quantization, with a scale and a zero point for a tensor, an axis, or blocks of an
axis."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.analysis.bodies import accumulator_type
from ircomp.dtypes import float_info
from ircomp.ir import F32, I8, I32, ScalarType, index
from ircomp.lib.formula import Term
from ircomp.lib.movement import pad_axis
from ircomp.lib.reductions import limits, reduce_axes
from ircomp.lib.tensor import Formula, Tensor, apply
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.scalar import Lookup

#: With this added, the low bits of a small whole f32 are that integer.
_INTEGER_BIAS = 1.5 * 2**23


def saturated(x: Term, element: ScalarType, unsigned: bool = False) -> Term:
    """A float as the nearest value of a type. For integers it must be whole already, and a NaN
    gives the least one."""
    if element.kind == "int":
        low, high = limits(element, unsigned)
        if x.type is F32 and element.bits <= 16:  # Four instructions, where a conversion has ten.
            raised = (x > low).select(x, low)
            biased = (raised < high).select(raised, high) + _INTEGER_BIAS
            return biased.bitcast(I32).cast(element, unsigned)
        raised = x.op("arith.maxnumf", low) if low else x.max(low)  # A NaN converts to 0.
        return raised.min(high).cast(element, unsigned)
    largest = float(float_info(element.dtype).max)
    return x.cast(accumulator_type(x.type)).clamp(-largest, largest).cast(element)


def _per_block(
    formula: Formula, x: Tensor, given: Sequence[Tensor], axis: int, block: int
) -> Tensor:
    """``formula`` of each element and of the ``given`` parameters for it."""
    if all(index.product(p.shape) == 1 for p in given):
        return apply(formula, x, *(p.reshape([]) for p in given))
    if not block:
        return apply(formula, x, *(p.along(axis, x) for p in given))
    axis = x.axis(axis)
    require(block > 0 and given[0].rank == x.rank, "expected a scale for each block")
    extent, count = x.shape[axis], given[0].shape[axis]
    build.assert_equal(x.b, index.ceildiv(extent, block), count, "expected a scale for each block")
    blocks = pad_axis(x, axis, 0, count * block - extent).reshape(x.resized(axis, count, block))
    result = apply(formula, blocks, *(p.unsqueeze(axis + 1) for p in given))
    return result.reshape(x.resized(axis, count * block)).slice(axis, 0, extent)


def quantize(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int = 1, block: int = 0, saturate: bool = True
) -> Tensor:
    """In the type of ``zero``. Ties go to the even level."""

    def formula(value: Term, step: Term, point: Term) -> Term:
        step = step if step.type.bits >= 16 and step.type.kind == "float" else step.cast(F32)
        level = (value.cast(step.type) / step).cast(accumulator_type(step.type))
        level = level.math("roundeven") if point.type.kind == "int" else level
        level += point.cast(level.type)
        is_limited = saturate or point.type.kind == "int"
        return (
            saturated(level, point.type, point.unsigned) if is_limited else level.cast(point.type)
        )

    return _per_block(formula, x, [scale, zero], axis, block)


def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    element: ScalarType,
    axis: int = 1,
    block: int = 0,
) -> Tensor:
    wide = accumulator_type(element)

    def formula(level: Term, step: Term, point: Term | None = None) -> Term:
        exact = I32 if level.type.kind == "int" else wide
        level = level.cast(exact) - point.cast(exact) if point else level
        return (level.cast(wide) * step.cast(wide)).cast(element)

    is_zero = zero is None or (zero.data is not None and not zero.data.any())
    return _per_block(formula, x, [scale, zero] if zero and not is_zero else [scale], axis, block)


def level_value(level: Term, unsigned: bool, zero: int = 0, table: Sequence[int] = ()) -> Term:
    """What a level stands for before it is scaled, in f32. With a ``table``, they are uneven."""
    if table:
        return Term(level.b, level.b.value(Lookup(table=tuple(table)), level.value)).to(F32)
    return level.to(F32, unsigned) - zero if zero else level.to(F32, unsigned)


def centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """The levels less their zero point, as i32. A list of zero points runs along ``axis``."""
    if zero is None:
        return x.to(I32)
    if index.product(zero.shape) == 1:
        zero = zero.reshape([])
    elif zero.rank == 1:
        zero = zero.along(axis, x)
    return apply(lambda level, z: level.cast(I32) - z.cast(I32), x, zero)


def dynamic_parameters(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point with which unsigned bytes cover all of ``x`` and zero."""
    axes = range(x.rank)
    low, high = (reduce_axes(x, axes, how, 0, keep=False) for how in (Term.min, Term.max))
    scale = apply(
        lambda a, z: a.equals(z).select(a.like(1), (z.max(0) - a.min(0)) / 255), low, high
    )
    return scale, apply(
        lambda a, s: saturated((-a.min(0) / s).math("roundeven"), I8, True), low, scale
    )
