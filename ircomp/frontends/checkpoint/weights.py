"""Stored tensors as constants of the IR, and the products with them."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp import lib
from ircomp.errors import Location
from ircomp.frontends.checkpoint.tensors import FLOATS, Stored, Tensors
from ircomp.ir import F32, AffineMap, Size, Value
from ircomp.ir.core import printable_name
from ircomp.lib import Tensor
from ircomp.lib.formula import compute, multiply_add
from ircomp.lib.packed import dequantize_packed
from ircomp.ops import build
from ircomp.ops.builder import Builder


class Weights:
    def __init__(self, b: Builder, tensors: Tensors, source: str) -> None:
        self.b = b
        self.tensors = tensors
        self.source = source
        self.nodes = 0

    def begin(self, kind: str, name: str) -> None:
        """The ops that follow are those of this node, in messages and reports."""
        self.nodes += 1
        self.b.location = Location(self.source, self.nodes, 0, node=f"{kind} {name!r}")

    def _value(self, stored: Stored, entry: Size | None = None) -> Tensor:
        """Floats in their stored type, or dequantized. ``entry`` picks one of a stack."""
        name = printable_name(stored.name)

        def pick(x: Tensor) -> Tensor:
            return x if entry is None else x.slice(0, entry, 1)

        def floats() -> Value:
            value = lib.constant(self.b, stored.data, FLOATS[stored.type]).value
            value.name = name
            return value

        if stored.type in FLOATS:
            x = pick(Tensor(self.b, build.once(self.b, stored.name, floats)))
        else:
            x = dequantize_packed(self.b, stored.data, stored.type, stored.shape, pick, name)
        return x if entry is None else x.reshape(x.shape[1:])

    def vector(self, name: str, length: Size) -> Tensor:
        return self._value(self.tensors.get(name, [length])).to(F32)

    def rows(self, stored: Stored, numbers: Tensor) -> Tensor:
        return lib.gather(self._value(stored), [numbers], numbers.shape).to(F32)

    def product(self, x: Tensor, stored: Stored, entry: Size | None = None) -> Tensor:
        """``x`` times the transpose of a matrix, or of that ``entry`` of a stack of them. The
        product widens the weights itself, so they stay as narrow as they are stored."""
        matrix = self._value(stored, entry)
        rows = range(x.rank - 1)
        column = x.rank - 1
        step = x.rank
        loops: list[Sequence[int]] = [[*rows, step], [column, step], [*rows, column]]
        maps = [AffineMap.select(x.rank + 1, each) for each in loops]
        zeros = build.full(self.b, x.resized(-1, matrix.shape[0]), F32, 0)
        return x.like(compute(self.b, [x.value, matrix.value], zeros, maps, multiply_add()))
