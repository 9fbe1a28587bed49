"""Random machines to compile for."""

from __future__ import annotations

from dataclasses import replace

from ircomp.targets import Choice, Target, host_target, parse_target
from ircomp.testing.draft import Choose

_TARGETS = (
    "x86-64", "x86-64-v3", "x86-64-v4", "x86-64-v4+avx512vnni+avx512bf16",
    "armv8-a", "armv8.2-a+dotprod+fp16", "armv8.6-a", "cdna3", "sm_80",
)  # fmt: skip


def random_target(choose: Choose, runnable: bool = True) -> Target:
    """With caches, blocks and tasks so small that small programs have several of each."""

    def pick(*options: int) -> int:
        return options[choose(len(options))]

    host = host_target()
    others = [parse_target(name) for name in _TARGETS]
    runs = [t for t in others if t.arch == host.arch and t.features <= host.features]
    options = [host, host, *runs] if runnable else others
    target = options[choose(len(options))]
    if runnable and target.vector_bytes == 32 and pick(0, 0, 1):
        # LLVM splits wide vectors, but not the intrinsics that these two features bring.
        narrow = target.features - {"avx2", "sse2", "avxvnni"}
        target = replace(target, features=narrow, vector_bytes=64, registers=32)
    vectors, rows = pick(0, 0, 1, 2, 3, 4), pick(0, 1, 5, 12)
    choice = Choice(vectors, rows, columns=pick(0, 1, 16, 40), depth=pick(0, 1, 8, 20))
    return replace(
        target,
        l1_bytes=pick(target.l1_bytes, 256, 2048),
        l2_bytes=pick(target.l2_bytes, 1024, 4096, 32768),
        smallest_task=pick(target.smallest_task, 1, 50),
        tuning=(("*", choice),) if pick(0, 1) else (),
    )
