"""Matrix instructions, as records that the one kernel generator and the resolvers read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ircomp.errors import Error
from ircomp.ir import BF16, F16, F32, F64, I8, I16, I32, I64, Array, ScalarType
from ircomp.targets.target import Target

#: If two neighbours along K come to no more than this, their products with unsigned bytes add up
#: within 16 signed bits. It holds for all that are no larger than ``SMALL``.
LARGEST_PAIR, SMALL = 128, 64
#: Each row of a register tile takes a general register for its pointer.
_MOST_ROWS = 8
#: In WebAssembly, so many rows of the LHS are in registers at a time.
WASM_ROWS_AT_ONCE = 2


@dataclass(frozen=True, slots=True)
class Instruction:
    """Updates one vector of accumulators, an ``m`` by ``n`` tile, with ``k`` products each.

    ``llvm`` computes ``{r}`` from the accumulators ``{c}``, the ``n`` by ``k`` RHS
    ``{b}`` and the ``m`` by ``k`` LHS ``{a}``, which is repeated to the same length.
    ``{C}`` and ``{B}`` are their types, ``{n}`` counts the lanes of ``{c}``, and ``{w}`` is the
    vector's width in bits.
    """

    mnemonic: str
    feature: str
    operand: ScalarType
    accumulator: ScalarType
    llvm: str
    k: int = 1
    m: int = 1
    #: Whether the LHS and the RHS are unsigned.
    unsigned: tuple[bool, bool] = (False, False)
    #: Registers that it needs for intermediate values.
    temporaries: int = 0
    #: It is exact only if the RHS keeps to ``LARGEST_PAIR``.
    saturates: bool = False
    #: For a few steps on an RHS of few bits: a shorter form that keeps sums of 16 bits in ``{c}``,
    #: and what then turns ``{c}`` into the usual sums.
    in_halves: tuple[str, str] | None = None

    @property
    def name(self) -> str:
        """No two instructions that a target would choose between have the same."""
        lhs, rhs = (f"u{self.operand}" if unsigned else self.operand for unsigned in self.unsigned)
        return f"{self.mnemonic} {lhs} {rhs}"

    def lanes(self, target: Target) -> int:
        return target.vector_bytes // self.accumulator.bytes

    def rows(self, vectors: int, target: Target) -> int:
        """The height of the tallest register tile that is ``vectors`` wide."""
        width = vectors * self.m
        if target.arch == "aarch64" and not self.temporaries:
            # Each row has a register for its next steps along K, and the RHS gets the last two.
            return self.m * min((target.registers - 2) // (width + self.m), _MOST_ROWS // self.m)
        if target.arch == "wasm32":
            # The engine keeps a register for itself, and a product takes another.
            free = target.registers - 2 - WASM_ROWS_AT_ONCE
            return max(1, min((free - width) // width, _MOST_ROWS))
        free = target.registers - 1 - self.temporaries
        # A tile of one row always fits: it uses each RHS vector once, straight from memory.
        return self.m * max(1, min((free - width) // width, _MOST_ROWS // self.m))

    def reference(self, c: Array, a: Array, b: Array) -> Array:
        """What the instruction means, for ``c[m, n]``, ``a[m, k]`` and ``b[n, k]``."""
        a, b = (x.view(f"u{x.itemsize}") if u else x for x, u in zip((a, b), self.unsigned))
        result = c.copy()
        with np.errstate(all="ignore"):
            for i, j, k in np.ndindex(len(a), len(b), a.shape[1]):
                result[i, j] += a[i, k].astype(c.dtype) * b[j, k].astype(c.dtype)
        return result


def _fused(suffix: str) -> str:
    return f"{{r}} = call {{C}} @llvm.fmuladd.v{{n}}{suffix}({{B}} {{a}}, {{B}} {{b}}, {{C}} {{c}})"


_IN_ORDER, _SWAPPED = "{B} {a}, {B} {b}", "{B} {b}, {B} {a}"


def _call(intrinsic: str, operands: str = _IN_ORDER) -> str:
    return f"{{r}} = call {{C}} @llvm.{intrinsic}({{C}} {{c}}, {operands})"


_ADD = "\n{r} = add {C} {c}, {r}.p"
_MULTIPLY_ADD = "{r}.p = mul {C} {a}, {b}" + _ADD
_WASM_DOT = "{r}.p = call {C} @llvm.wasm.dot({B} {a}, {B} {b})" + _ADD
_WIDENING = (
    "{r}.a = sext {B} {a} to {C}\n{r}.b = sext {B} {b} to {C}\n{r}.p = mul {C} {r}.a, {r}.b" + _ADD
)


def _small_quads(feature: str, bytes: str, words: str, lanes: int) -> list[Instruction]:
    """Bytes are multiplied and summed in pairs, and those sums in pairs again."""
    halves, found = f"<{lanes} x i16>", []
    widen = f"call {{C}} @llvm.x86.{words}({halves} {{r}}.h, {halves} splat (i16 1))"
    for order, unsigned in ((_IN_ORDER, (True, False)), (_SWAPPED, (False, True))):
        pairs = f"call {halves} @llvm.x86.{bytes}({order})"
        llvm = f"{{r}}.h = {pairs}\n{{r}}.p = {widen}" + _ADD
        held = f"{{r}}.h = bitcast {{C}} {{c}} to {halves}\n"
        add = f"{{r}}.p = {pairs}\n{{r}}.s = add {halves} {{r}}.h, {{r}}.p\n"
        short = f"{held}{add}{{r}} = bitcast {halves} {{r}}.s to {{C}}", f"{held}{{r}} = {widen}"
        found.append(
            Instruction("vpmaddubsw", feature, I8, I32, llvm, 4, 1, unsigned, 2, True, short)
        )
    return found


def _pairs(feature: str, intrinsic: str) -> Instruction:
    llvm = f"{{r}}.p = call {{C}} @llvm.x86.{intrinsic}({{B}} {{a}}, {{B}} {{b}})" + _ADD
    return Instruction("pmaddwd", feature, I16, I32, llvm, k=2, temporaries=1)


def _vnni(feature: str) -> list[Instruction]:
    quads, pairs = "x86.avx512.vpdpbusd.{w}", "x86.avx512.vpdpwssd.{w}"
    return [
        Instruction("vpdpbusd", feature, I8, I32, _call(quads), 4, 1, (True, False)),
        Instruction("vpdpbusd", feature, I8, I32, _call(quads, _SWAPPED), 4, 1, (False, True)),
        Instruction("vpdpwssd", feature, I16, I32, _call(pairs), k=2),
    ]


def _neon_bytes(name: str, feature: str, k: int, m: int) -> list[Instruction]:
    order = _IN_ORDER if m > 1 else _SWAPPED  # Only the last operand can be one lane.
    signs = {f"s{name}": (False, False), f"u{name}": (True, True)}
    return [
        Instruction(op, feature, I8, I32, _call(f"aarch64.neon.{op}.v4i32.v16i8", order), k, m, u)
        for op, u in signs.items()
    ]


#: Best first.
INSTRUCTIONS = [
    *_vnni("avx512vnni"),
    Instruction("vdpbf16ps", "avx512bf16", BF16, F32, _call("x86.avx512bf16.dpbf16ps.{w}"), k=2),
    *_small_quads("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", 32),
    _pairs("avx512bw", "avx512.pmaddw.d.512"),
    *_vnni("avxvnni"),
    *_small_quads("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd", 16),
    _pairs("avx2", "avx2.pmadd.wd"),
    _pairs("sse2", "sse2.pmadd.wd"),
    *_neon_bytes("mmla", "i8mm", k=8, m=2),
    *_neon_bytes("dot", "dotprod", k=4, m=1),
    Instruction("bfmmla", "bf16", BF16, F32, _call("aarch64.neon.bfmmla"), k=4, m=2),
    Instruction("smlal", "neon", I16, I32, _WIDENING),
    Instruction("fmla", "fullfp16", F16, F16, _fused("f16")),
    Instruction("fmla", "neon", F32, F32, _fused("f32")),
    Instruction("fmla", "neon", F64, F64, _fused("f64")),
    Instruction("mla", "neon", I32, I32, _MULTIPLY_ADD),
    Instruction("vfmadd", "fma", F32, F32, _fused("f32")),
    Instruction("vfmadd", "fma", F64, F64, _fused("f64")),
    Instruction("mulps", "sse2", F32, F32, _fused("f32"), temporaries=1),
    Instruction("mulpd", "sse2", F64, F64, _fused("f64"), temporaries=1),
    Instruction("pmulld", "sse4.1", I32, I32, _MULTIPLY_ADD, temporaries=1),
    Instruction("pmuludq", "sse2", I32, I32, _MULTIPLY_ADD, temporaries=5),
    Instruction("vpmullq", "avx512dq", I64, I64, _MULTIPLY_ADD, temporaries=1),
    Instruction("pmuludq", "sse2", I64, I64, _MULTIPLY_ADD, temporaries=6),
    Instruction("mul", "neon", I64, I64, _MULTIPLY_ADD, temporaries=8),
    Instruction("i32x4.dot_i16x8_s", "simd128", I16, I32, _WASM_DOT, k=2, temporaries=1),
    Instruction("f32x4.mul", "simd128", F32, F32, _fused("f32"), temporaries=1),
    Instruction("f64x2.mul", "simd128", F64, F64, _fused("f64"), temporaries=1),
    Instruction("i32x4.mul", "simd128", I32, I32, _MULTIPLY_ADD, temporaries=1),
    Instruction("i64x2.mul", "simd128", I64, I64, _MULTIPLY_ADD, temporaries=6),
]


def computes(
    instruction: Instruction, types: Sequence[ScalarType], unsigned: Sequence[bool]
) -> bool:
    lhs, rhs, out = types
    operand, accumulator = instruction.operand, instruction.accumulator
    if accumulator.kind != out.kind or accumulator.bits < out.bits:
        return False
    if operand.kind == "float":
        if operand.bits < 32:
            return lhs is rhs is operand and (accumulator.bits > 16 or out is accumulator)
        return operand.bits == max(32, out.bits)
    if operand is accumulator:
        return accumulator.bits == max(32, out.bits)

    def fits(side: int) -> bool:
        type, is_unsigned = types[side], unsigned[side]
        if type.kind != "int" or (instruction.unsigned[side] and not is_unsigned):
            return False
        needs_sign_bit = is_unsigned and not instruction.unsigned[side]
        return type.bits < operand.bits if needs_sign_bit else type.bits <= operand.bits

    # LHS bytes of the other sign are shifted by 128, and the kernel's caller corrects the sums.
    return fits(1) and (fits(0) or (operand is I8 and lhs.kind == "int" and lhs.bits <= 8))


def available_instructions(target: Target) -> list[Instruction]:
    """A target with 512-bit vectors has no use for the 256-bit forms of AVX-VNNI."""
    features = target.features - ({"avxvnni"} if "avx512f" in target.features else set())
    return [instruction for instruction in INSTRUCTIONS if instruction.feature in features]


def is_shifted(instruction: Instruction, lhs: ScalarType, unsigned: bool) -> bool:
    """Whether the LHS has the wrong sign for the instruction, and needs 128 added or taken away."""
    fits_both = unsigned and lhs.bits < 8
    return instruction.operand is I8 and unsigned != instruction.unsigned[0] and not fits_both


def select_instruction(
    target: Target,
    types: Sequence[ScalarType],
    unsigned: Sequence[bool] = (False, False),
    small: bool = False,
    scaled: bool = False,
) -> Instruction | None:
    """The best instruction for factors and a result of these types. ``small`` says that the RHS
    keeps to ``LARGEST_PAIR``. The ``scaled`` kernel takes a row at a time, and shifts the
    RHS's bytes, never the LHS's."""
    usable = (i for i in available_instructions(target) if small or not i.saturates)
    flips = scaled and types[1] is I8
    signs = [unsigned, (unsigned[0], not unsigned[1])] if flips else [unsigned]
    found = [i for i in usable if any(computes(i, types, each) for each in signs)]
    direct = [i for i in found if not is_shifted(i, types[0], unsigned[0])]
    if scaled:
        return next((i for i in direct if i.m == 1 < i.k), None)
    return next((i for i in (*direct, *found) if i.mnemonic == found[0].mnemonic), None)


def named_instruction(target: Target, name: str) -> Instruction:
    for instruction in available_instructions(target):
        if instruction.name == name:
            return instruction
    raise Error(f"the encodings were materialized for {name}, which {target.name} does not have")
