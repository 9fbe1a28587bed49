"""Fourier transforms, and random numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ircomp import lib
from ircomp.dtypes import float_info
from ircomp.frontends.onnx.files import element_type
from ircomp.frontends.onnx.readers import Node, known, reads, scalar, size
from ircomp.ir import F32, F64, I1, I32, Requirement
from ircomp.lib import random, signal
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.builder import require


@reads("DFT")
def dft(
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Tensor:
    (along,) = known([-2 if axis is None else size(axis)])
    require(x.axis(along) < x.rank - 1, "the last axis holds the parts, and cannot be transformed")
    build.check(x.b, Requirement.at_most(x.shape[-1], 2, "a number has too many parts"))
    gives_reals = inverse and onesided
    if dft_length:
        length = lib.as_extent(x.b, size(dft_length))
    else:
        length = 2 * x.shape[along] - 2 if gives_reals else x.shape[along]
    if gives_reals:
        return signal.inverse_real_dft(x, along, length).unsqueeze(-1)
    return signal.dft(x, along, length, length // 2 + 1 if onesided else length, bool(inverse))


@reads("STFT")
def stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    require(x.element.kind == "float", "the signal must be of floats")
    require(size(step) != 0, "the step must be positive")
    x = x.unsqueeze(2) if x.rank == 2 else x
    if window:
        length = window.shape[0]
    else:
        length = lib.as_extent(x.b, size(frame_length)) if frame_length else x.shape[1]
    frames = signal.frames(lib.widened(x), length, lib.as_extent(x.b, size(step)))
    frames = frames * lib.widened(window).along(2, frames) if window else frames
    terms = signal.dft(frames, 2, length, length // 2 + 1 if onesided else length)
    return _off_the_cut(terms.to(x.element))


def _off_the_cut(terms: Tensor) -> Tensor:
    """Turn complex numbers by far less than their rounding, so that a negative real one gets a
    positive imaginary part. PyTorch gives it the phase pi, but exports atan2 with a test that gives
    -pi where that part is exactly zero, as it is in the first and last bins of a real signal."""
    angle = float(float_info(terms.element.dtype).eps) / 1024

    def formula(part: Term, real: Term) -> Term:
        return lib.loop_index(terms.b, terms.rank - 1).equals(0).select(part, part - real * angle)

    return lib.apply(formula, terms, terms.slice(-1, 0, 1))


@reads("MelWeightMatrix")
def mel_weight_matrix(
    bins: Tensor,
    dft_length: Tensor,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int,
) -> Tensor:
    b, count = bins.b, lib.as_extent(bins.b, size(bins))
    low, high = ((scalar(edge).cast(F64) / 700).math("log1p") for edge in (lowest, highest))
    step = (high - low) / lib.size_term(b, count + 2).cast(F64)

    def place(band: Term) -> Term:
        hertz = (band.cast(F64) * step + low).math("expm1") * 700
        return ((scalar(dft_length).cast(F64) + 1) * hertz / scalar(rate).cast(F64)).math("floor")

    element = element_type(output_datatype)
    real = F64 if element[0] is F64 else F32
    edges = lib.generate(b, [count + 2], lambda band: place(band).cast(real))

    def weight(j: Term, first: Term, centre: Term, last: Term, up: Term, down: Term) -> Term:
        slope = (j < centre).select((j - first) * up, (last - j) * down)
        return j.equals(centre).select(j.like(1), (slope > 0).select(slope, 0)).cast(*element)

    first, centre, last = (edges.slice(0, n, count) for n in range(3))
    rows = [lib.as_extent(b, size(dft_length)) // 2 + 1, 1]
    places = lib.generate(b, rows, lambda j, _: j.cast(I32).cast(real))
    return lib.apply(weight, places, first, centre, last, 1 / (centre - first), 1 / (last - centre))


def _seed(seed: float | None) -> int | None:
    return None if seed is None else int(np.float32(seed).view(np.uint32))


@reads("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Tensor | None = None, *, node: Node, low: float, high: float,
    shape: Sequence[int] = (), dtype: int = 0, seed: float | None = None,
) -> Tensor:  # fmt: skip
    drawn = random.uniform(node.b, like.shape if like else shape, _seed(seed))
    return (drawn * (high - low) + low).to(
        like.element if like and not dtype else element_type(dtype)[0]
    )


@reads("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Tensor | None = None, *, node: Node, mean: float, scale: float,
    shape: Sequence[int] = (), dtype: int = 0, seed: float | None = None,
) -> Tensor:  # fmt: skip
    drawn = random.normal(node.b, like.shape if like else shape, _seed(seed))
    return (drawn * scale + mean).to(like.element if like and not dtype else element_type(dtype)[0])


@reads("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    type = element_type(dtype) if dtype else (x.element, False)
    drawn = random.uniform(x.b, x.shape, _seed(seed))
    return lib.apply(lambda u, p: (u < p.cast(F32)).cast(*type), drawn, x)


@reads("Multinomial")
def multinomial(x: Tensor, *, dtype: int, sample_size: int, seed: float | None = None) -> Tensor:
    return random.categorical(x, sample_size, _seed(seed)).to(*element_type(dtype))


@reads("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training: Tensor | None = None,
    *,
    node: Node,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if training is None or (training.data is not None and not training.data.any()):
        return x, lib.full(x.b, x.shape, I1 if node.opset >= 10 else x.element, 1)
    is_on = scalar(training).cast(F32)
    share = is_on * (scalar(ratio).cast(F32) if isinstance(ratio, Tensor) else 0.5)
    kept = lib.apply(lambda u: u >= share, random.uniform(x.b, x.shape, seed))
    wide = lib.widened(x)
    y = lib.apply(lambda v, keeps: keeps.select(v / (1 - share).cast(v.type), 0), wide, kept)
    return y.to(x.element), kept
