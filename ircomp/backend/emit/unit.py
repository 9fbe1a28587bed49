"""The functions of one variant. Identical ones, such as a model's repeated layers, exist once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ircomp.backend.emit.matrix_kernel import (
    STRIP_PARAMETERS,
    TILE_PARAMETERS,
    emit_strip,
    emit_tile,
)
from ircomp.backend.generated import Generated, Variant
from ircomp.backend.llvm.code import Code
from ircomp.errors import Error
from ircomp.loops.nodes import TileShape
from ircomp.targets import Options


class Unit:
    def __init__(self, generated: Generated, options: Options) -> None:
        self.generated, self.options, self.target = generated, options, options.target
        self.number = len(generated.variants)
        self.variant = Variant(self.target)
        generated.variants.append(self.variant)
        self._names: dict[object, str] = {}
        self._statuses: dict[object, int] = {}

    def code(self) -> Code:
        return Code(self.target, self.generated.declarations)

    def define(self, stem: str, result: str, parameters: str, code: Code) -> str:
        """Add a function, and return its name."""
        body = code.text()
        if (parameters, body) not in self._names:
            name = self._names[parameters, body] = (
                f"{stem}.{self.number}.{len(self.variant.definitions)}"
            )
            head = f"define internal {result} @{name}({parameters}) noinline #{self.number}"
            self.variant.definitions.append(f"{head} {{\n{body}\n}}\n")
        return self._names[parameters, body]

    def _once(
        self, key: object, stem: str, result: str, parameters: str, emit: Callable[[Code], None]
    ) -> str:
        if key not in self._names:
            emit(code := self.code())
            self._names[key] = self.define(stem, result, parameters, code)
        return self._names[key]

    def tile(self, shape: TileShape, height: int) -> str:
        stem = f"mmt4d.{shape.instruction.mnemonic}.{height}x{shape.vectors}"
        return self._once(
            (shape, height), stem, "ptr", TILE_PARAMETERS,
            lambda code: emit_tile(code, shape, height),
        )  # fmt: skip

    def matrix_kernel(self, shape: TileShape, heights: Iterable[int]) -> str:
        tiles = {height: self.tile(shape, height) for height in sorted(set(heights))}
        tallest = shape.instruction.rows(shape.vectors, self.target)
        return self._once(
            (shape, tuple(tiles)), "strip", "void", STRIP_PARAMETERS,
            lambda code: emit_strip(code, shape, tiles, tallest),
        )  # fmt: skip

    def status(self, error: Error) -> int:
        key = (error.message, error.location)
        if key not in self._statuses:
            self.generated.errors.append(error)
            self._statuses[key] = len(self.generated.errors)
        return self._statuses[key]
