"""The functions of one variant. Identical ones, such as a model's repeated layers, exist once."""

from __future__ import annotations

from collections.abc import Iterable

from ircomp.backend.emit.matrix_kernel import STRIP_PARAMETERS, TILE_PARAMETERS, Tile, emit_strip
from ircomp.backend.emit.scaled_kernel import ScaledTile
from ircomp.backend.emit.streamed_kernel import StreamedTile
from ircomp.backend.generated import Generated, Variant
from ircomp.backend.llvm.code import Code
from ircomp.errors import Error
from ircomp.loops.nodes import Failure, TileShape
from ircomp.loops.scaled_shape import ScaledShape
from ircomp.loops.strategies.streams import StreamedShape
from ircomp.targets import Options


class Unit:
    def __init__(self, generated: Generated, options: Options) -> None:
        self.generated = generated
        self.options = options
        self.target = options.target
        self.number = len(generated.variants)
        self.variant = Variant(self.target)
        generated.variants.append(self.variant)
        self._names: dict[object, str] = {}
        self._statuses: dict[Failure, int] = {}

    def code(self) -> Code:
        return Code(self.target, self.generated.declarations)

    def define(
        self, stem: str, result: str, parameters: str, code: Code, optimized: bool = True
    ) -> str:
        """Add a function, and return its name."""
        body = code.text()
        if (parameters, body) not in self._names:
            name = f"{stem}.{self.number}.{len(self.variant.definitions)}"
            self._names[parameters, body] = name
            attributes = f"noinline {'' if optimized else 'optnone '}#{self.number}"
            head = f"define internal {result} @{name}({parameters}) {attributes}"
            self.variant.definitions.append(f"{head} {{\n{body}\n}}\n")
            if self.generated.on_definition:
                self.generated.on_definition(self.generated)
        return self._names[parameters, body]

    def tile(self, shape: TileShape, height: int) -> str:
        if (shape, height) not in self._names:
            code = self.code()
            stem = f"mmt4d.{shape.instruction.mnemonic}.{height}x{shape.vectors}"
            if isinstance(shape, ScaledShape):
                ScaledTile(code, shape, height).emit()
            elif isinstance(shape, StreamedShape):
                StreamedTile(code, shape).emit()
            else:
                Tile(code, shape, height).emit()
            self._names[shape, height] = self.define(stem, "ptr", TILE_PARAMETERS, code)
        return self._names[shape, height]

    def matrix_kernel(self, shape: TileShape, heights: Iterable[int]) -> str:
        tiles = {height: self.tile(shape, height) for height in sorted(heights)}
        if (key := (shape, tuple(tiles))) not in self._names:
            code = self.code()
            emit_strip(code, shape, tiles)
            self._names[key] = self.define("strip", "void", STRIP_PARAMETERS, code)
        return self._names[key]

    def status(self, failure: Failure) -> int:
        if failure not in self._statuses:
            self.generated.errors.append(Error(failure.message, failure.location))
            self._statuses[failure] = len(self.generated.errors)
        return self._statuses[failure]
