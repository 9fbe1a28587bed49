"""Fourier transforms. A last axis holds real and imaginary parts.

A short transform is a product with a matrix. A long one takes a few such products, one for each
factor of its length, in Stockham's order, which needs no reordering at the end. A length with a
large prime factor becomes a cyclic convolution of a better length, as Bluestein showed.

Between those steps, tensors are *planar*: batch, parts, terms, and a second batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ircomp.ir import F64, I64, INDEX, Size, index
from ircomp.lib.contraction import einsum, matmul
from ircomp.lib.control import repeat_while
from ircomp.lib.dynamic_control import either
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.movement import flip, pad_axis, stack
from ircomp.lib.reductions import widened
from ircomp.lib.tensor import Tensor, apply, generate, structured

#: A transform is one product if its matrix has up to so many elements for each term.
_MOST_DENSE = 256
#: A factor of the length is chosen up to the first number, and put up with up to the second.
_USUAL_RADIX, _LARGEST_RADIX = 32, 128


def _roots(
    like: Tensor, shape: Sequence[Size], power: Callable[..., Term], period: Size, inverse: bool
) -> list[Tensor]:
    """Cosines and sines of ``power(*indices) / period`` turns, clockwise unless ``inverse``. Whole
    quarters are taken out first, so they are exact and the rest loses no digits."""
    b, whole = like.b, size_term(like.b, period).cast(F64)

    def parts() -> list[Term]:
        steps = power(*(loop_index(b, n).cast(F64) for n in range(len(shape))))
        quarters = (steps * 4 / whole).math("roundeven")
        angle = ((steps * 4 - quarters * whole) * (math.pi / 2) / whole).cast(like.element)
        quadrant = (quarters - (quarters * 0.25).math("floor") * 4).cast(like.element)
        cos, sin = angle.math("cos"), angle.math("sin")
        is_odd = quadrant.equals(1) | quadrant.equals(3)
        cos, sin = is_odd.select(-sin, cos), is_odd.select(cos, sin)
        cos, sin = ((quadrant >= 2).select(-part, part) for part in (cos, sin))
        return [cos, sin if inverse else -sin]

    return structured(b, [], shape, parts)


def _matrix(like: Tensor, length: Size, given: Size, count: Size, inverse: bool) -> Tensor:
    """From the parts of ``like`` and its first terms, to both parts of the first ``count``."""
    cos, sin = _roots(like, [given, count], Term.__mul__, length, inverse)
    of_real, of_imaginary = stack([cos, sin], 1), stack([apply(Term.__neg__, sin), cos], 1)
    return stack([of_real, of_imaginary]).slice(0, 0, like.shape[1])


def _turned(z: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The products of complex numbers. The factor's parts are broadcast against the last axes."""

    def part(own: Term, other: Term, cos: Term, sin: Term) -> Term:
        return own * cos + other * loop_index(z.b, 1).equals(0).select(-sin, sin)

    return apply(part, z, flip(z, 1), cos, sin)


def _by_matrix(z: Tensor, count: Size, inverse: bool) -> Tensor:
    matrix = _matrix(z, z.shape[2], z.shape[2], count, inverse)
    return einsum([(matrix, "pjqk"), (z, "bpji")], "bqki")


def _step(z: Tensor, radix: Size, rest: Size, inverse: bool) -> Tensor:
    """From transforms of ``radix * rest`` terms to ``radix`` times as many of ``rest`` terms."""
    batch, parts, _, inner = z.shape
    y = _by_matrix(z.reshape([batch, parts, radix, rest * inner]), radix, inverse)
    y = y.reshape([batch, 2, radix, rest, inner]).transpose([0, 1, 3, 2, 4])
    twiddles = _roots(z, [rest, radix], Term.__mul__, radix * rest, inverse)
    y = _turned(y, *(part.unsqueeze(-1) for part in twiddles))
    return y.reshape([batch, 2, rest, radix * inner])


def _radices(length: int) -> list[int] | None:
    """Factors of about equal size, or None if a prime one is too large."""
    if length <= _USUAL_RADIX:
        return [length]
    divisors = [n for n in range(2, _LARGEST_RADIX + 1) if length % n == 0]
    if not divisors:
        return None
    ideal = math.log(length) / math.ceil(math.log(length, _USUAL_RADIX) - 1e-9)
    radix = min(divisors, key=lambda n: abs(math.log(n) - ideal))
    others = _radices(length // radix) if radix < length else []
    return None if others is None else [radix, *others]


def _radix_of(length: Term) -> Term:
    """The same choice in a call: the greatest of the usual divisors, which may be 1."""
    (radix,) = repeat_while(
        lambda n: (n > 1) & ~length.op("arith.remui", n).equals(0),
        [length.like(_USUAL_RADIX // 2)],
        lambda n: [n - 1],
    )
    return radix  # type: ignore[no-any-return]


def _by_factors(z: Tensor, count: Size, inverse: bool) -> Tensor:
    """At least the first ``count`` terms, for a length without large prime factors."""
    b, (batch, _, length, inner) = z.b, z.shape
    if isinstance(length, int):
        *radices, last = _radices(length) or [length]
        for radix in radices:
            z = _step(z, radix, z.shape[2] // radix, inverse)
        wanted = index.ceildiv(count, length // last)
        return _by_matrix(z, wanted, inverse).reshape([batch, 2, wanted * (length // last), inner])

    def step(left: Term, z: Tensor) -> list[Term | Tensor]:
        usual = _radix_of(left)
        radix = (usual > 1).select(usual, left)
        sizes = radix, left / radix, size_term(b, length) / left
        first, rest, done = (as_extent(b, size_of(n)) for n in sizes)
        y = _step(z.reshape([batch, 2, first * rest, done * inner]), first, rest, inverse)
        return [left / radix, y.reshape(z.shape)]

    start = [size_term(b, length), pad_axis(z, 1, 0, 2 - z.shape[1])]
    done: Tensor = repeat_while(lambda left, _: left > 1, start, step)[1]
    return done


def _convolution_length(least: Term) -> Size:
    """A small number times a power of two."""
    bits = (least.like(61) - least.max(1).to(I64).math("ctlz").to(INDEX)).max(0)
    unit = least.like(1).op("arith.shli", bits)
    return as_extent(least.b, size_of((least + unit - 1) / unit * unit))


def _by_chirps(z: Tensor, count: Size, inverse: bool) -> Tensor:
    """``j k = (j² + k² - (k - j)²) / 2``, so the sum over ``j`` is a convolution."""
    b, length = z.b, z.shape[2]
    cycle = _convolution_length(size_term(b, length + count - 1))

    def chirp(terms: Size) -> list[Tensor]:
        return _roots(z, [terms, 1], lambda j, _: j * j, 2 * length, inverse)

    def square_of_lag(i: Term, _: Term) -> Term:
        lag = (i < size_term(b, count).cast(F64)).select(i, size_term(b, cycle).cast(F64) - i)
        return lag * lag

    signal = _turned(pad_axis(z, 1, 0, 2 - z.shape[1]), *chirp(length))
    signal = _by_factors(pad_axis(signal, 2, 0, cycle - length), cycle, False)
    filter = stack(_roots(z, [cycle, 1], square_of_lag, 2 * length, not inverse)).unsqueeze(0)
    filter = _divided(_by_factors(filter, cycle, False), cycle)
    product = _turned(signal, filter.slice(1, 0, 1), filter.slice(1, 1, 1))
    return _turned(_by_factors(product, count, True).slice(2, 0, count), *chirp(count))


def _divided(x: Tensor, length: Size) -> Tensor:
    share = (1 / size_term(x.b, length).cast(F64)).cast(x.element)
    return apply(lambda v: v * share, x)


def _transformed(z: Tensor, count: Size, inverse: bool) -> Tensor:
    length = z.shape[2]

    def by_factors() -> list[Tensor]:
        return [_by_factors(z, count, inverse).slice(2, 0, count)]

    if isinstance(length, int):
        return by_factors()[0] if _radices(length) else _by_chirps(z, count, inverse)
    (left,) = repeat_while(
        lambda n: (n > _LARGEST_RADIX) & (_radix_of(n) > 1),
        [size_term(z.b, length)],
        lambda n: [n / _radix_of(n)],
    )
    (y,) = either(left <= _LARGEST_RADIX, by_factors, lambda: [_by_chirps(z, count, inverse)])
    return y.reshape([z.shape[0], 2, count, z.shape[3]])


def _without_false_parts(y: Tensor, length: Size) -> Tensor:
    """The first and the middle term of a real signal are real, whatever the rounding."""

    def part(value: Term) -> Term:
        twice = loop_index(y.b, 2) * 2
        is_real = twice.equals(0) | twice.equals(size_term(y.b, length))
        return (is_real & loop_index(y.b, 1).equals(1)).select(value.like(0), value)

    return apply(part, y)


def dft(x: Tensor, axis: int, length: Size, count: Size, inverse: bool = False) -> Tensor:
    """The first ``count`` terms. The axis is cut, or padded with zeros, to ``length`` first."""
    axis, parts = x.axis(axis), x.shape[-1]
    given = index.minimum(x.shape[axis], length)
    before, after = x.shape[:axis], x.shape[axis + 1 : -1]
    batch, inner = index.product(before), index.product(after)
    wide = widened(x).slice(axis, 0, given).reshape([batch, given, inner, parts])
    planar = wide.transpose([0, 3, 1, 2])
    if index.at_most(parts * given * 2 * count, _MOST_DENSE * length):
        matrix = _matrix(planar, length, given, count, inverse).transpose([1, 0, 3, 2])
        rows = wide.transpose([0, 2, 1, 3]).reshape([batch * inner, given * parts])
        y = matmul(rows, matrix.reshape([given * parts, 2 * count]))
        y = y.reshape([batch, inner, count, 2]).transpose([0, 2, 1, 3])
    else:
        y = _transformed(
            pad_axis(planar, 2, 0, length - given).reshape(planar.resized(2, length)),
            count,
            inverse,
        )
        y = (_without_false_parts(y, length) if parts == 1 else y).transpose([0, 2, 3, 1])
    y = _divided(y, length) if inverse else y
    return y.reshape([*before, count, *after, 2]).to(x.element)


def inverse_real_dft(x: Tensor, axis: int, length: Size) -> Tensor:
    """The real signal, without an axis of parts, whose transform starts with the terms of ``x``.

    A term that has a mirror image among those left out counts twice. Of the first and the middle
    term only the real part is read, and the terms after the middle are not read at all.
    """
    b, axis = x.b, x.axis(axis)

    def weighted(value: Term) -> Term:
        k = loop_index(b, axis)
        real_part = loop_index(b, x.rank - 1).equals(0).select(value, 0)
        return ((k > 0) & (k * 2 < size_term(b, length))).select(value * 2, real_part)

    half = widened(x).slice(axis, 0, index.minimum(x.shape[axis], length // 2 + 1))
    pairs = dft(apply(weighted, half), axis, length, length, inverse=True)
    return pairs.slice(-1, 0, 1).reshape(pairs.shape[:-1]).to(x.element)


def frames(x: Tensor, length: Size, step: Size) -> Tensor:
    """From batch, time and parts to batch, frames, time within a frame and parts."""
    batch, time, parts = x.shape
    hop = size_term(x.b, step)
    shape = [batch, as_extent(x.b, (time - length) // step + 1), length, parts]
    return generate(x.b, shape, lambda n, frame, t, part: x.at(n, frame * hop + t, part))
