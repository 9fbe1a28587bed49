"""Stored tensors as constants of the IR, and the products with them."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp import lib
from ircomp.errors import Location, Unsupported
from ircomp.frontends.checkpoint.tensors import FLOATS, Stored, Tensors
from ircomp.ir import F32, AffineMap, Size
from ircomp.ir.core import printable_name
from ircomp.lib import Tensor
from ircomp.lib.formula import compute, multiply_add
from ircomp.ops import build
from ircomp.ops.builder import Builder


class Weights:
    def __init__(self, b: Builder, tensors: Tensors, source: str) -> None:
        self.b, self.tensors, self.source = b, tensors, source
        self.nodes = 0

    def begin(self, kind: str, name: str) -> None:
        """The ops that follow are those of this node, in messages and reports."""
        self.nodes += 1
        self.b.location = Location(self.source, self.nodes, 0, node=f"{kind} {name!r}")

    def _constant(self, stored: Stored) -> Tensor:
        def make() -> Tensor:
            if stored.type not in FLOATS:
                raise Unsupported(f"{stored.name} has the type {stored.type}")
            return lib.constant(self.b, stored.data, FLOATS[stored.type])

        value = build.once(self.b, stored.name, lambda: make().value)
        value.name = printable_name(stored.name)
        return Tensor(self.b, value)

    def vector(self, name: str, length: int) -> Tensor:
        return self._constant(self.tensors.get(name, [length])).to(F32)

    def rows(self, stored: Stored, numbers: Tensor) -> Tensor:
        return lib.gather(self._constant(stored), [numbers], numbers.shape).to(F32)

    def product(self, x: Tensor, stored: Stored, entry: Size | None = None) -> Tensor:
        """``x`` times the transpose of a matrix, or of that ``entry`` of a stack of them. The
        product widens the weights itself, so they stay as narrow as they are stored."""
        matrix = self._constant(stored)
        if entry is not None:
            matrix = matrix.slice(0, entry, 1).reshape(matrix.shape[1:])
        rows, column, step = range(x.rank - 1), x.rank - 1, x.rank
        loops: list[Sequence[int]] = [[*rows, step], [column, step], [*rows, column]]
        maps = [AffineMap.select(x.rank + 1, each) for each in loops]
        zeros = build.full(self.b, x.resized(-1, matrix.shape[0]), F32, 0)
        return x.like(compute(self.b, [x.value, matrix.value], zeros, maps, multiply_add()))
