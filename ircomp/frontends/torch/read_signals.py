"""Complex numbers as pairs, and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp import lib
from ircomp.frontends.torch.numbers import term
from ircomp.frontends.torch.readers import READERS, reads
from ircomp.ir import Size, index
from ircomp.lib import Tensor, signal
from ircomp.lib.reinterpret import as_pairs, from_pairs

READERS["view_as_real"] = as_pairs
READERS["view_as_complex"] = from_pairs


def _transformed(pairs: Tensor, axes: Sequence[int], inverse: bool) -> Tensor:
    for axis in axes:
        pairs = signal.dft(pairs, axis, pairs.shape[axis], pairs.shape[axis], inverse)
    return pairs


def _normalized(x: Tensor, count: Size, mode: int, inverse: bool) -> Tensor:
    """The modes divide by 1, the root of ``count``, and ``count``, as an inverse already has."""
    exponent = (1 if inverse else 0) - mode / 2
    factor = term(x.b, count, x.element).math("powf", exponent)
    return lib.apply(lambda v: v * factor, x) if exponent else x


@reads("_fft_c2c")
def complex_transform(x: Tensor, axes: Sequence[int], mode: int, forward: bool) -> Tensor:
    pairs = _transformed(as_pairs(x), axes, not forward)
    count = index.product(x.shape[n] for n in axes)
    return from_pairs(_normalized(pairs, count, mode, not forward))


@reads("_fft_r2c")
def real_transform(x: Tensor, axes: Sequence[int], mode: int, is_half: bool) -> Tensor:
    length = x.shape[axes[-1]]
    count = index.product(x.shape[axis] for axis in axes)
    pairs = signal.dft(x.unsqueeze(-1), axes[-1], length, length // 2 + 1 if is_half else length)
    return from_pairs(_normalized(_transformed(pairs, axes[:-1], False), count, mode, False))


@reads("_fft_c2r")
def inverse_real_transform(x: Tensor, axes: Sequence[int], mode: int, length: Size) -> Tensor:
    half = _transformed(as_pairs(x), axes[:-1], inverse=True)
    real = signal.inverse_real_dft(half, axes[-1], length)
    return _normalized(real, index.product(real.shape[axis] for axis in axes), mode, inverse=True)
