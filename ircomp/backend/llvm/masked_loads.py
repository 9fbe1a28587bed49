"""Masked loads that touch no memory in their disabled lanes.

For AVX and AVX2, LLVM 22 may read a whole register where it finds late, while it selects
instructions, that the mask is constant. That happens to the upper part of a wide mask of which only
the first lanes can be on. So each load is one register wide, and its mask is either a constant
from the start or hidden from LLVM.
"""

from __future__ import annotations

from ircomp.backend.llvm import shuffles
from ircomp.backend.llvm.code import Code, Operand, bits_of, mangled

#: AVX has masked loads for these elements. LLVM reads others lane by lane.
_ELEMENT_BITS = (32, 64)
_WIDEST_REGISTER_BITS = 256
_NARROWEST_REGISTER_BITS = 128


def _constant_or_hidden(code: Code, mask: Operand, bits: int) -> Operand:
    """It is hidden in the form that the instruction takes, which costs nothing."""
    signs = code.cast("sext", mask, f"i{max(bits, _NARROWEST_REGISTER_BITS // mask.lanes)}")
    is_constant = code.call("i1", 1, f"llvm.is.constant.{mangled('i1', mask.lanes)}", mask)
    return code.binary("icmp slt", code.select(is_constant, signs, code.opaque(signs)), 0)


def masked_load(code: Code, scalar: str, address: Operand, mask: Operand) -> Operand:
    features, bits = code.target.features, bits_of(scalar)
    is_avx = "avx" in features and "avx512f" not in features
    if not is_avx or bits not in _ELEMENT_BITS or address.lanes > 1:
        return code.masked_load(scalar, address, mask)
    width = min(_WIDEST_REGISTER_BITS // bits, mask.lanes)
    parts = []
    for first in range(0, mask.lanes, width):
        enabled = _constant_or_hidden(code, code.lanes(mask, first, width), bits)
        parts.append(code.masked_load(scalar, code.offset(address, scalar, first), enabled))
    return shuffles.joined(code, parts)
