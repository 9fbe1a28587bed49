"""What calibration found out about a model, as the data of an option."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ircomp.ir import Array
from ircomp.ir.data import Data

#: The bits that weights may be given, and the precision whose rules each then follows.
WIDTHS = {4: "int4", 5: "int4", 6: "int4", 8: "int8", 16: "bf16", 32: "f32"}


class InputFit(NamedTuple):
    """How a product is quantized, given the inputs that it has had. The first three have the shape
    of K. In exact arithmetic the result stays the same:

        x @ w = ((x - centre) / spread) @ (spread * w) + centre @ w
    """

    centre: Array
    spread: Array
    #: What a squared error in each row of ``spread * w`` costs, once others have made up for it.
    importance: Array
    #: For each block of K, its flat positions from the least important to the most.
    orders: Array
    #: For each block, in that order: the share of each later row's error that a row makes up for.
    feedback: Array


class Width(NamedTuple):
    """The choice for some weights, and what they are called in reports."""

    bits: int
    name: str


def weights_key(weights: Data) -> str:
    """The same in any process, and for no other weights."""
    return weights.fact("key", lambda: weights.fingerprint()[:16])


def input_key(weights: Data, summed: Sequence[int]) -> str:
    return ".".join([weights_key(weights), *map(str, summed)])


class Calibration:
    """``fits`` are by ``input_key``, and products with one input share one. ``widths`` are by
    ``weights_key``, and ``--precision`` decides for other weights."""

    def __init__(self, fits: Mapping[str, InputFit], widths: Mapping[str, Width]) -> None:
        self.fits, self.widths = fits, widths

    def __deepcopy__(self, memo: object) -> Calibration:
        return self

    def __repr__(self) -> str:
        """Caches tell options apart by their text."""
        digest = hashlib.sha256(repr([sorted(self.fits), sorted(self.widths.items())]).encode())
        for key in sorted(self.fits):
            for array in self.fits[key]:
                digest.update(array.tobytes())
        return f"Calibration({digest.hexdigest()})"
