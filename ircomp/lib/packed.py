"""Weights that come in blocks of packed levels and scales. Each kind of number becomes a lazy
constant of its own, and one elementwise op dequantizes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from ircomp.errors import Error
from ircomp.ir import F32, I8, I32, SCALAR_TYPES, AffineMap, Array, ScalarType, index
from ircomp.ir.data import Data
from ircomp.ir.derived_data import Mapped, reshaped
from ircomp.ir.types import sign_extended
from ircomp.lib.formula import Term
from ircomp.lib.packed_formats import FORMATS, Factor, Integers
from ircomp.lib.quantization import level_value
from ircomp.lib.tensor import Tensor, constant, generate, structured
from ircomp.ops import build
from ircomp.ops.builder import Builder, require

__all__ = ["FORMATS", "dequantize_packed"]


def _integers(blocks: Array, numbers: Integers, zero: int, element: ScalarType) -> Array:
    found, done = np.zeros((), np.uint8), 0
    for width, places in numbers.planes:
        bytes, bits = np.divmod(places, 8)
        fields = blocks.view(np.uint8).take(bytes, axis=-1)
        if width < 8:
            fields >>= bits.astype(np.uint8)
            fields &= np.uint8(2**width - 1)
        found = fields * np.uint8(1 << done) | found if done else fields
        done += width
    return sign_extended(found - np.uint8(zero) if zero else found, element)


def _floats(blocks: Array, factor: Factor) -> Array:
    own = blocks[..., factor.start : factor.start + factor.element.bytes]
    found = np.ascontiguousarray(own).view(factor.element.dtype)
    return -found if factor.negated else found


class _ConstantBlocks:
    """The last axis runs over the bytes of a block, and the numbers take its place."""

    def __init__(self, b: Builder, blocks: Data) -> None:
        self.b, self.outer = b, blocks.shape[:-1]
        self.inputs = [(blocks, [*range(len(self.outer)), None])]

    def integers(
        self, numbers: Integers, zero: int, element: ScalarType, shape: Sequence[int]
    ) -> Tensor:
        given = element.dtype, numbers, zero, element
        return constant(
            self.b, Mapped(_integers, self.inputs, (*self.outer, *shape), *given), element
        )

    def floats(self, factor: Factor) -> Tensor:
        data = Mapped(_floats, self.inputs, self.outer, factor.element.dtype, factor)
        return constant(self.b, data, factor.element)


class _GivenBlocks:
    """The same for bytes that are known only when the program runs."""

    def __init__(self, blocks: Tensor) -> None:
        self.b, self.blocks = blocks.b, blocks

    def integers(
        self, numbers: Integers, zero: int, element: ScalarType, shape: Sequence[int]
    ) -> Tensor:
        def formula(*at: Term) -> Term:
            total, done = at[-1].to(I32).like(-zero), 0
            for (width, _), listed in zip(numbers.planes, places):
                place = listed.at(at[-1])
                byte = self.blocks.at(*at[:-1], place.op("arith.shrui", 3)).to(I32, unsigned=True)
                total += (byte.op("arith.shrui", place & 7) & 2**width - 1) * 2**done
                done += width
            return total.to(element)

        places = [constant(self.b, np.array(x.places, np.int32), I32) for x in numbers.planes]
        found = generate(self.b, self.blocks.resized(-1, numbers.count), formula)
        return found.reshape(self.blocks.resized(-1, *shape))

    def floats(self, factor: Factor) -> Tensor:
        def formula(*at: Term) -> Term:
            bytes = range(factor.element.bytes)
            parts = [self.blocks.at(*at, factor.start + n).to(word, True) * 256**n for n in bytes]
            found: Term = reduce(Term.__add__, parts).bitcast(factor.element)
            return -found if factor.negated else found

        word = SCALAR_TYPES[f"i{factor.element.bits}"]
        return generate(self.b, self.blocks.shape[:-1], formula)


def _blocks(
    b: Builder, raw: Data | Tensor, name: str, shape: Sequence[int]
) -> _ConstantBlocks | _GivenBlocks:
    if name not in FORMATS:
        raise Error(f"the format {name} is not supported, only {', '.join(FORMATS)}")
    size, count = FORMATS[name].bytes, FORMATS[name].levels.count
    if not shape or min(shape) < 0 or shape[-1] % count:
        raise Error(f"{name} needs rows of a multiple of {count} elements, not shape {[*shape]}")
    in_blocks = *shape[:-1], shape[-1] // count, size
    given = index.product(raw.shape)
    wanted = math.prod(in_blocks)
    message = f"{name} of shape {[*shape]} takes {wanted} bytes"
    require(given == wanted or not isinstance(given, int), f"{message}, but {given} are given")
    if isinstance(raw, Data):
        return _ConstantBlocks(b, reshaped(raw, in_blocks))
    build.assert_equal(b, given, wanted, message)
    return _GivenBlocks(raw.reshape(in_blocks))


def _product(number: Term, step: Term | None = None) -> Term:
    if number.type is I8:  # The two least powers are denormal.
        power = number.to(I32, unsigned=True)
        denormal = power.like(1 << 21).op("arith.shli", power)
        number = (power < 2).select(denormal, (power - 1) * (1 << 23)).bitcast(F32)
    return number.to(F32) * step.to(F32) if step else number.to(F32)


def dequantize_packed(
    b: Builder,
    raw: Data | Tensor,
    format: str,
    shape: Sequence[int],
    pick: Callable[[Tensor], Tensor] | None = None,
    name: str = "",
) -> Tensor:
    """The f32 tensor of ``shape`` whose bytes are ``raw``, in one of ``FORMATS``.

    ``pick`` may take a part along the axes before the last, such as one expert. It is applied to
    each stored tensor, so that only that part is read. ``name`` is for the levels.
    """
    blocks = _blocks(b, raw, format, shape)
    form = FORMATS[format]

    def stored(factor: Factor | None) -> Iterator[Tensor]:
        if factor:
            yield blocks.floats(factor)
            if steps := factor.steps:
                yield blocks.integers(steps, steps.zero, I8, [steps.count])

    def formula(level: Term, *terms: Term) -> Term:
        value = level_value(level, not form.levels.signed, form.levels.zero, form.table)
        scaled = value * _product(*terms[: len(scale)])
        return scaled + _product(*terms[len(scale) :]) if offset else scaled

    wide_enough = (f"i{bits}" for bits in range(form.levels.bits, 9))
    element = next(SCALAR_TYPES[each] for each in wide_enough if each in SCALAR_TYPES)
    levels = blocks.integers(form.levels, 0, element, form.block)
    levels.value.name = name
    scale, offset = list(stored(form.scale)), list(stored(form.offset))
    parts = [pick(x) if pick else x for x in (levels, *scale, *offset)]
    grouped = parts[0].shape
    reads = [(x, AffineMap.select(len(grouped), range(x.rank))) for x in parts]
    values = structured(b, reads, grouped, formula)[0]
    return values.reshape([*grouped[: -1 - len(form.block)], shape[-1]])
