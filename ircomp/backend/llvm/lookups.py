"""Looking up a table of sixteen bytes for all the lanes of a vector, with one shuffle."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.backend.llvm.code import Code, Operand, bits_of
from ircomp.backend.llvm.lanes import Lanes
from ircomp.backend.llvm.shuffles import joined

_ENTRIES = 16
#: By the bytes of a vector, the widest first: the feature that has the shuffle, and its name.
_SHUFFLES = (
    (64, "avx512bw", "x86.avx512.pshuf.b.512"),
    (32, "avx2", "x86.avx2.pshuf.b"),
    (16, "ssse3", "x86.ssse3.pshuf.b.128"),
    (16, "neon", "aarch64.neon.tbl1.v16i8"),
    (16, "simd128", "wasm.swizzle"),
)


def shuffled_bytes(code: Code, table: Sequence[int], places: Operand) -> Operand:
    """``table[place]`` for each byte of ``places``, all of which are below sixteen."""
    for width, feature, name in _SHUFFLES:
        if feature in code.target.features and places.lanes % width == 0:
            listed = ", ".join(f"i8 {(entry + 128) % 256 - 128}" for entry in table)
            entries = Operand("i8", f"<{', '.join([listed] * (width // _ENTRIES))}>", width)
            parts = (code.lanes(places, first, width) for first in range(0, places.lanes, width))
            return joined(code, [code.call("i8", width, f"llvm.{name}", entries, x) for x in parts])
    at = Lanes(code, places)
    found = [at.like(entry) for entry in table]
    for bit in range(_ENTRIES.bit_length() - 1):
        is_set = (at & 1 << bit).op("icmp ne", 0)
        found = [even.where(is_set, odd) for even, odd in zip(found[::2], found[1::2])]
    return found[0].operand


def signed_entries(table: Sequence[int], places: Lanes) -> Lanes:
    """The same for lanes of 16 bits or more. The top byte of each is looked up and shifted down."""
    code, (scalar, _, lanes) = places.code, places.operand
    spare = bits_of(scalar) - 8
    as_bytes = code.cast("bitcast", (places << spare).operand, "i8", lanes * bits_of(scalar) // 8)
    found = code.cast("bitcast", shuffled_bytes(code, table, as_bytes), scalar, lanes)
    return Lanes(code, found).op("ashr", spare)
