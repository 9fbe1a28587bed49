"""The bits of the runtime's ``Processor.features`` that must be set for a feature to be usable."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

from ircomp import host

_LEAF_1_ECX, _LEAF_7_EBX, _LEAF_7_ECX, _LEAF_7_1_EAX, _EXTENDED_ECX, _XCR0 = (
    1 << 32 * word for word in range(6)
)
# The operating system has to save the wider registers, too.
_YMM, _ZMM = _XCR0 * 0x06, _XCR0 * 0xE6
_HWCAP, _HWCAP2 = 1, 1 << 64
AT_HWCAP, AT_HWCAP2 = 16, 26

_X86 = {
    "sse2": 0,
    "sse3": _LEAF_1_ECX << 0,
    "ssse3": _LEAF_1_ECX << 9,
    "sse4.1": _LEAF_1_ECX << 19,
    "sse4.2": _LEAF_1_ECX << 20,
    "movbe": _LEAF_1_ECX << 22,
    "popcnt": _LEAF_1_ECX << 23,
    "lzcnt": _EXTENDED_ECX << 5,
    "bmi": _LEAF_7_EBX << 3,
    "bmi2": _LEAF_7_EBX << 8,
    "fma": _YMM | _LEAF_1_ECX << 12,
    "avx": _YMM | _LEAF_1_ECX << 28,
    "f16c": _YMM | _LEAF_1_ECX << 29,
    "avx2": _YMM | _LEAF_7_EBX << 5,
    "avxvnni": _YMM | _LEAF_7_1_EAX << 4,
    "avx512f": _ZMM | _LEAF_7_EBX << 16,
    "avx512dq": _ZMM | _LEAF_7_EBX << 17,
    "avx512cd": _ZMM | _LEAF_7_EBX << 28,
    "avx512bw": _ZMM | _LEAF_7_EBX << 30,
    "avx512vl": _ZMM | _LEAF_7_EBX << 31,
    "avx512vnni": _ZMM | _LEAF_7_ECX << 11,
    "avx512bf16": _ZMM | _LEAF_7_1_EAX << 5,
}
_AARCH64 = {
    "neon": _HWCAP << 1,
    "fullfp16": _HWCAP << 9 | _HWCAP << 10,
    "dotprod": _HWCAP << 20,
    "i8mm": _HWCAP2 << 13,
    "bf16": _HWCAP2 << 14,
}
#: What all of Apple's processors have, and macOS's names for what only some have.
APPLE_FEATURES = ("neon", "fullfp16", "dotprod")
APPLE_OPTIONS = {"i8mm": "hw.optional.arm.FEAT_I8MM", "bf16": "hw.optional.arm.FEAT_BF16"}
#: An engine refuses a module that has instructions which it lacks.
_WEBASSEMBLY = {"simd128": 0}


def required_bits(features: Iterable[str]) -> int:
    bits = 0
    for feature in features:
        bits |= (_X86 | _AARCH64 | _WEBASSEMBLY)[feature]
    return bits


def _macos_has(name: str) -> bool:
    number = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(number))
    places = ctypes.byref(number), ctypes.byref(size)
    host.c_library().sysctlbyname(name.encode(), *places, None, ctypes.c_size_t(0))
    return bool(number.value)


def aarch64_features() -> set[str]:
    """The features that the kernel reports. LLVM leaves the newer ones out."""
    if host.SYSTEM == "macos":
        return {*APPLE_FEATURES, *(x for x, name in APPLE_OPTIONS.items() if _macos_has(name))}
    getauxval = host.c_library().getauxval
    # ctypes reads the result as a C int, which holds all the bits that matter here.
    bits = getauxval(AT_HWCAP) % 2**32 * _HWCAP | getauxval(AT_HWCAP2) % 2**32 * _HWCAP2
    return {name for name, needed in _AARCH64.items() if bits & needed == needed}
