"""``--seed S``: random ops count on from a number of the seed's, not from each call's new bits."""

from __future__ import annotations

import hashlib
import numbers
from dataclasses import replace

from ircomp.ir import I64, Function, Module, Value
from ircomp.ir.core import INITIALIZER
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.control import GlobalStore
from ircomp.ops.entropy import ENTROPY, is_entropy
from ircomp.passes.common import Renamer

SEEDED = "random.seeded"


def with_seed(module: Module, seed: int | None) -> Module:
    if seed is None:
        return module
    require(isinstance(seed, numbers.Integral), f"seed must be an integer, not {seed!r}")
    if not is_entropy(ENTROPY, module.globals.get(ENTROPY)):
        return module
    require(SEEDED not in module.globals, f"there is a global @{SEEDED} already")
    # Counters that start near each other would give the same numbers, a few places on.
    start = int.from_bytes(hashlib.sha256(b"%x" % seed).digest()[:8], signed=True)
    b = Renamer({ENTROPY: SEEDED}, {})
    functions = list(b.module(module).functions)
    # After `normalize` there must be only one initializer, so the last one gets the store.
    last = next((f for f in reversed(functions) if f.initializes), None)

    def initialize() -> list[Value]:
        if last:
            b.body(last.body, [])
        b.add(GlobalStore(SEEDED), [build.constant(b, I64, start)])
        return []

    initializer = Function(INITIALIZER, b.block([], initialize), public=False, initializes=True)
    functions = [*(f for f in functions if f is not last), initializer]
    variables = {SEEDED if name == ENTROPY else name: t for name, t in module.globals.items()}
    return replace(module, functions=tuple(functions), globals=variables)
