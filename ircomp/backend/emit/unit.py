"""The functions of one variant. Identical ones, such as a model's repeated layers, exist once."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ircomp.backend.emit import matrix_kernel
from ircomp.backend.emit.matrix_kernel import KernelShape
from ircomp.backend.generated import Generated, Variant
from ircomp.backend.llvm.code import Code
from ircomp.errors import Error
from ircomp.ir import Value
from ircomp.plan.memory import storage
from ircomp.targets import Target


class Unit:
    def __init__(self, generated: Generated, target: Target) -> None:
        self.generated, self.target, self.options = generated, target, generated.options
        self.number = len(generated.variants)
        self.variant = Variant(target)
        generated.variants.append(self.variant)
        #: Set while a version whose tiles are one vector wide is being made.
        self.few_columns = False
        self.bit_packed: set[Value] = set()
        self._names: dict[object, str] = {}
        self._statuses: dict[object, int] = {}

    def stored_bits(self, value: Value) -> int | None:
        """What an element takes, if several share a byte."""
        return value.element.bits if storage(value) in self.bit_packed else None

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

    def tile(self, shape: KernelShape, height: int) -> str:
        stem = f"mmt4d.{shape.instruction.mnemonic}.{height}x{shape.vectors}"
        return self._once(
            (shape, height), stem, "ptr", matrix_kernel.TILE_PARAMETERS,
            lambda code: matrix_kernel.emit_tile(code, shape, height),
        )  # fmt: skip

    def strip(self, shape: KernelShape, heights: Iterable[int]) -> str:
        tiles = {height: self.tile(shape, height) for height in sorted(set(heights))}
        tallest = shape.instruction.rows(shape.vectors, self.target)
        return self._once(
            (shape, tuple(tiles)), "strip", "void", matrix_kernel.STRIP_PARAMETERS,
            lambda code: matrix_kernel.emit_strip(code, shape, tiles, tallest),
        )  # fmt: skip

    def status(self, error: Error) -> int:
        key = (error.message, error.location)
        if key not in self._statuses:
            self.generated.errors.append(error)
            self._statuses[key] = len(self.generated.errors)
        return self._statuses[key]
