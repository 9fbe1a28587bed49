"""What the compiler knows of a machine, and how ``--target`` names one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ircomp.errors import Error
from ircomp.host import ARCH
from ircomp.targets.costs import USUAL_COSTS, Costs
from ircomp.targets.features import aarch64_features

# Features have LLVM's names.
_X86_V2 = ("sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_X86_V3 = (*_X86_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_X86_V4 = (*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
BASES: dict[str, tuple[str, tuple[str, ...]]] = {
    "x86-64": ("x86_64", ("sse2",)),
    "x86-64-v2": ("x86_64", _X86_V2),
    "x86-64-v3": ("x86_64", _X86_V3),
    "x86-64-v4": ("x86_64", _X86_V4),
    **{f"armv8{minor}-a": ("aarch64", ("neon",)) for minor in ("", ".1", ".2", ".3")},
    **{f"armv{v}-a": ("aarch64", ("neon", "dotprod")) for v in ("8.4", "8.5", "9")},
    **{
        f"armv{v}-a": ("aarch64", ("neon", "dotprod", "i8mm", "bf16"))
        for v in ("8.6", "8.7", "8.8", "8.9", "9.1", "9.2")
    },
    "wasm32": ("wasm32", ("simd128",)),
    "cdna3": ("gpu", ("mfma",)),
    "sm_80": ("gpu", ("mma",)),
}
#: What may follow a ``+``, with every feature that it brings.
EXTENSIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "avxvnni": (*_X86_V3, "avxvnni"),
        "avx512vnni": (*_X86_V4, "avx512vnni"),
        "avx512bf16": (*_X86_V4, "avx512bf16"),
    },
    "aarch64": {"simd": (), "fp16": ("fullfp16",)} | {f: (f,) for f in ("dotprod", "i8mm", "bf16")},
    "wasm32": {},
    "gpu": {},
}


@dataclass(frozen=True, slots=True)
class Choice:
    """Tiles for a contraction that override the cost model's. Zero leaves one to the model.

    ``vectors`` is the width of the register tile; the others are the cache block's extents.
    """

    vectors: int = 0
    rows: int = 0
    columns: int = 0
    depth: int = 0


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    arch: str
    features: frozenset[str]
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    #: The CPU whose timings LLVM schedules for.
    tune: str = "generic"
    #: Choices by ``tuning_key``; the key ``*`` stands for every contraction.
    tuning: tuple[tuple[str, Choice], ...] = ()
    #: Vector instructions below which a task is not worth handing to another thread.
    smallest_task: int = 12_000
    costs: Costs = field(default=USUAL_COSTS, hash=False, repr=False)

    @property
    def f32_lanes(self) -> int:
        return self.vector_bytes // 4

    def choice(self, columns: object, depth: object) -> Choice:
        choices = dict(self.tuning)
        return choices.get(tuning_key(columns, depth)) or choices.get("*") or Choice()


def tuning_key(columns: object, depth: object) -> str:
    """Names contractions by N and K. K is rounded up, so that padding does not change the key."""
    n = columns if isinstance(columns, int) else "?"
    return f"{n}x{-(-depth // 8) * 8 if isinstance(depth, int) else '?'}"


def _target(name: str, arch: str, listed: Iterable[str]) -> Target:
    features = frozenset(listed)
    wide = "avx512f" in features
    vector_bytes = 64 if wide else 32 if "avx2" in features else 16
    # WebAssembly has to suit the CPUs with the fewest.
    registers = 16 if arch in ("x86_64", "wasm32") and not wide else 32
    l1_bytes, l2_bytes = 32 << 10, (1024 if wide else 512) << 10
    return Target(name, arch, features, vector_bytes, registers, l1_bytes, l2_bytes)


def _cache_bytes(level: int) -> int | None:
    for entry in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")):
        if int(entry.with_name("level").read_text()) == level:
            return int(entry.read_text().strip().removesuffix("K")) << 10
    return None


@cache
def host_target() -> Target:
    import llvmlite.binding as llvm

    arch = ARCH
    if arch not in ("x86_64", "aarch64"):
        raise Error(f"this host is {arch}: name an x86-64 or AArch64 target")
    if arch == "aarch64":
        present = aarch64_features() | {"neon"}
    else:
        present = {name for name, has in llvm.get_host_cpu_features().items() if has}
    sets = [features for a, features in BASES.values() if a == arch] + [*EXTENSIONS[arch].values()]
    usable = {feature for features in sets if present.issuperset(features) for feature in features}
    host = _target("host", arch, usable)
    l1, l2 = _cache_bytes(1) or host.l1_bytes, _cache_bytes(2) or host.l2_bytes
    return replace(host, l1_bytes=l1, l2_bytes=l2, tune=llvm.get_host_cpu_name())


def parse_target(name: str) -> Target:
    """``host``, or GCC's ``-march`` spelling."""
    if name in ("host", "native"):
        return host_target()
    base, *extensions = name.split("+")
    if base not in BASES:
        raise Error(f"unknown target '{base}': choose host, {', '.join(BASES)}")
    arch, features = BASES[base]
    for extension in extensions:
        if extension not in EXTENSIONS[arch]:
            known = ", ".join(f"+{known}" for known in EXTENSIONS[arch]) or "none"
            raise Error(f"unknown extension '+{extension}' of {base}: it has {known}")
        features += EXTENSIONS[arch][extension]
    return _target(name, arch, features)
