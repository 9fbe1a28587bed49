"""The block formats of GGUF files, as data: which bits of a block hold which numbers.

In each of them an element is ``(level - zero) * scale + offset``.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ircomp.ir import F16, F32, I8, ScalarType


class Plane(NamedTuple):
    """``width`` bits of each of some integers, by the place of the lowest in the block."""

    width: int
    places: tuple[int, ...]


class Integers(NamedTuple):
    """The ``planes`` go from the low bits to the high ones. ``zero`` is taken from each number."""

    planes: tuple[Plane, ...]
    zero: int = 0
    signed: bool = False

    @property
    def bits(self) -> int:
        return sum(plane.width for plane in self.planes)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.planes[0].places)


class Factor(NamedTuple):
    """The block's float at byte ``start``, times one of ``steps`` for each group if it has any.
    In place of a float, a byte stands for ``2 ** (byte - 128)``."""

    start: int
    steps: Integers | None = None
    element: ScalarType = F16
    negated: bool = False


class Format(NamedTuple):
    bytes: int
    levels: Integers
    scale: Factor
    offset: Factor | None = None
    #: What each of sixteen levels stands for, if they are uneven.
    table: tuple[int, ...] = ()

    @property
    def block(self) -> tuple[int, ...]:
        """Its elements: their number, or that of its groups and that of the elements of each."""
        count, steps = self.levels.count, self.scale.steps
        return (steps.count, count // steps.count) if steps else (count,)


def _picked(width: int, *parts: tuple[Iterable[int], int]) -> Plane:
    """Each part is some bytes, and the bit of those at which the fields start."""
    return Plane(width, tuple(8 * byte + bit for bytes, bit in parts for byte in bytes))


def _plane(start: int, count: int, width: int, run: int = 1) -> Plane:
    """A ``run`` of bytes gives the lowest field of each, then the next of each, and so on."""
    runs = (range(at, at + run) for at in range(start, start + count * width // 8, run))
    return _picked(width, *((bytes, bit) for bytes in runs for bit in range(0, 8, width)))


def _unsigned(*planes: Plane, zero: int = 0) -> Integers:
    return Integers(planes, zero)


def _bytes(start: int, count: int) -> Integers:
    return Integers((_plane(start, count, 8),), signed=True)


def _six_bit_steps(own: range, bit: int) -> Integers:
    """Four lie in their ``own`` bytes, whose spare bits are the high ones of four more."""
    low = _picked(4, (own, 0), (range(12, 16), bit))
    return _unsigned(low, _picked(2, (own, 4), (own, 6)))


_K_SCALE = Factor(0, _six_bit_steps(range(4, 8), 0))
_K_OFFSET = Factor(2, _six_bit_steps(range(8, 12), 4), negated=True)
_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

FORMATS = {
    "Q4_0": Format(18, _unsigned(_plane(2, 32, 4, 16), zero=8), Factor(0)),
    "Q4_1": Format(20, _unsigned(_plane(4, 32, 4, 16)), Factor(0), Factor(2)),
    "Q5_0": Format(22, _unsigned(_plane(6, 32, 4, 16), _plane(2, 32, 1), zero=16), Factor(0)),
    "Q5_1": Format(24, _unsigned(_plane(8, 32, 4, 16), _plane(4, 32, 1)), Factor(0), Factor(2)),
    "Q8_0": Format(34, _bytes(2, 32), Factor(0)),
    "Q8_1": Format(36, _bytes(4, 32), Factor(0)),
    "Q2_K": Format(
        84,
        _unsigned(_plane(16, 256, 2, 32)),
        Factor(80, _unsigned(_picked(4, (range(16), 0)))),
        Factor(82, _unsigned(_picked(4, (range(16), 4))), negated=True),
    ),
    "Q3_K": Format(
        110,
        _unsigned(_plane(32, 256, 2, 32), _plane(0, 256, 1, 32), zero=4),
        Factor(108, _unsigned(_plane(96, 16, 4, 8), _plane(104, 16, 2, 4), zero=32)),
    ),
    "Q4_K": Format(144, _unsigned(_plane(16, 256, 4, 32)), _K_SCALE, _K_OFFSET),
    "Q5_K": Format(
        176, _unsigned(_plane(48, 256, 4, 32), _plane(16, 256, 1, 32)), _K_SCALE, _K_OFFSET
    ),
    "Q6_K": Format(
        210,
        _unsigned(_plane(0, 256, 4, 64), _plane(128, 256, 2, 32), zero=32),
        Factor(208, _bytes(192, 16)),
    ),
    "Q8_K": Format(292, _bytes(4, 256), Factor(0, element=F32)),
    "MXFP4": Format(17, _unsigned(_plane(1, 32, 4, 16)), Factor(0, element=I8), table=_TWICE_FP4),
    "IQ4_NL": Format(18, _unsigned(_plane(2, 32, 4, 16)), Factor(0), table=_UNEVEN),
    "IQ4_XS": Format(
        136,
        _unsigned(_plane(8, 256, 4, 16)),
        Factor(0, _unsigned(_plane(4, 8, 4), _plane(2, 8, 2), zero=32)),
        table=_UNEVEN,
    ),
}
