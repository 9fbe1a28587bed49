"""Operands with Python's operators, so that numerical code reads as formulas."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable

from ircomp.backend.llvm.code import Code, Operand, bits_of, literal, mangled
from ircomp.records import record


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Lanes, Lanes | float], Lanes]:
    return lambda x, other: x.op(on_floats if x.is_float else on_integers, other)


@record()
class Lanes:
    """A scalar or vector. Operators emit one instruction each, without flags; ``>>`` is logical.
    A number stands for a literal of the same type."""

    code: Code
    operand: Operand

    @property
    def scalar(self) -> str:
        return self.operand.scalar

    @property
    def is_float(self) -> bool:
        return self.scalar in ("float", "double")

    @property
    def known(self) -> float | None:
        """The number in every lane, if this is such a literal. Integers are signed."""
        match = re.fullmatch(r"(?:splat \(\w+ )?(-?\d+|0x\w{16})\)?", self.operand.ref)
        if not match:
            return None
        if self.is_float:
            return float(struct.unpack(">d", bytes.fromhex(match[1][2:]))[0])
        return int(match[1])

    def like(self, other: Lanes | float, scalar: str = "") -> Lanes:
        if isinstance(other, Lanes):
            return other
        return Lanes(self.code, literal(scalar or self.scalar, other, self.operand.lanes))

    def op(self, opcode: str, other: Lanes | float) -> Lanes:
        return Lanes(self.code, self.code.binary(opcode, self.operand, self.like(other).operand))

    def cast(self, opcode: str, scalar: str) -> Lanes:
        return Lanes(self.code, self.code.cast(opcode, self.operand, scalar))

    def resized(self, scalar: str, extension: str = "zext") -> Lanes:
        return self.cast(extension if bits_of(scalar) > bits_of(self.scalar) else "trunc", scalar)

    def bits(self) -> Lanes:
        return self.cast("bitcast", "i32" if self.scalar == "float" else "i64")

    def from_bits(self) -> Lanes:
        return self.cast("bitcast", "float" if self.scalar == "i32" else "double")

    def intrinsic(self, name: str, *others: Lanes | float) -> Lanes:
        operands = (self.like(other).operand for other in others)
        return Lanes(self.code, self.code.intrinsic(name, self.operand, *operands))

    def converted(self, name: str, scalar: str) -> Lanes:
        """An intrinsic that is overloaded on its result and its operand."""
        lanes = self.operand.lanes
        name = f"llvm.{name}.{mangled(scalar, lanes)}.{mangled(self.scalar, lanes)}"
        return Lanes(self.code, self.code.call(scalar, lanes, name, self.operand))

    def fma(self, factor: Lanes | float, addend: Lanes | float) -> Lanes:
        """Fused only where the target can."""
        return self.intrinsic("fmuladd", factor, addend)

    def where(self, condition: Lanes, other: Lanes | float) -> Lanes:
        """``other`` where the condition holds, else this. Lanes not chosen may be poison."""
        chosen = self.code.select(condition.operand, self.like(other).operand, self.operand)
        return Lanes(self.code, chosen)

    def is_nan(self) -> Lanes:
        return self.op("fcmp uno", self)

    def __neg__(self) -> Lanes:
        negated = self.code.emit(self.scalar, self.operand.lanes, f"fneg {self.operand}")
        return Lanes(self.code, negated)

    def __abs__(self) -> Lanes:
        return self.intrinsic("fabs")

    __add__, __sub__ = _operator("add", "fadd"), _operator("sub", "fsub")
    __mul__, __truediv__ = _operator("mul", "fmul"), _operator("sdiv", "fdiv")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
