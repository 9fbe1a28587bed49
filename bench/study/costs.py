"""Time the numbers of the cost record that can be timed, and print each beside the record's.

Each comes from code that ircomp generates for this machine, on one thread. An instruction is the
time of one vector multiply-add at the core's peak, and a cycle is `core.multiplies` of those.
"""

import itertools
import math
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter

import numpy as np

import ircomp
from common import hardware, parser_of, print_head, print_row
from ircomp.backend.peak import measure_peak
from ircomp.targets import host_target

TARGET = host_target()
LANES = TARGET.vector_bytes // 4
TRIALS = 30
#: The elements that one call passes over, which makes the cost of the call itself vanish.
ELEMENTS_PER_CALL = 1 << 23
#: How often a scalar op is applied to each element, so that it outweighs the load and the store.
APPLICATIONS = 4
#: Square weights that stay in cache, and that outgrow the caches of most machines.
CACHED_SIDE, STREAMED_SIDE = 384, 6144
NEGATION = "%y = arith.negf %x : f32"


def seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, timer=time.thread_time, number=1, repeat=TRIALS))


def round_seconds(side: int, body: str = NEGATION, read: str = "i, j") -> float:
    """One round of a loop that maps a square tensor to another. ``body`` makes ``%y`` of ``%x``,
    the element at ``read``."""
    type = f"tensor<{side}x{side}xf32>"
    maps = f"affine_map<(i, j) -> ({read})>, affine_map<(i, j) -> (i, j)>"
    module = ircomp.parse(f"""
    func.func @main(%start: {type}, %rounds: index) -> {type} {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %result = scf.for %n = %zero to %rounds step %one iter_args(%old = %start) -> {type} {{
        %empty = tensor.empty() : {type}
        %new = linalg.generic {{indexing_maps = [{maps}],
            iterator_types = ["parallel", "parallel"]}}
            ins(%old : {type}) outs(%empty : {type}) {{
        ^bb0(%x: f32, %unused: f32):
          {body}
          linalg.yield %y : f32
        }} -> {type}
        scf.yield %new : {type}
      }}
      return %result : {type}
    }}""")
    main = ircomp.compile(module, threads=1)["main"]
    start = np.random.default_rng(0).uniform(1, 2, (side, side)).astype(np.float32)
    rounds = min(max(ELEMENTS_PER_CALL // side**2, 16), 1 << 14)
    return seconds(partial(main, start, rounds)) / rounds


def side_within(bytes: int) -> int:
    """That of two square tensors that fill so many bytes, in whole vectors."""
    return math.isqrt(bytes // 8) // LANES * LANES


def repeated(op: str) -> str:
    """A body that applies ``op`` several times, each time to the ``{}`` before."""
    names = ["%x", *(f"%t{n}" for n in range(APPLICATIONS - 1)), "%y"]
    return "\n".join(f"{new} = {op.format(old)} : f32" for old, new in itertools.pairwise(names))


def product_seconds(rows: int, side: int) -> float:
    """So many rows times a constant square matrix."""
    x, w = f"tensor<{rows}x{side}xf32>", f"tensor<{side}x{side}xf32>"
    module = ircomp.parse(f"""
    util.global private @w = #flow.parameter.named<"w"> : {w}
    func.func @main(%x: {x}) -> {x} {{
      %w = util.global.load @w : {w}
      %y = linalg.matmul ins(%x, %w : {x}, {w}) outs(%x : {x}) -> {x}
      return %y : {x}
    }}""")
    weights = np.random.default_rng(0).random((side, side), np.float32)
    main = ircomp.compile(module, parameters={"w": weights}, threads=1)["main"]
    return seconds(partial(main, np.ones((rows, side), np.float32)))


def measurements() -> Iterator[tuple[str, float]]:
    """Each field's path in the record, and what it is here."""
    peak = measure_peak(TARGET)
    instruction = 2 * LANES / peak / 1e9
    cycle = instruction * TARGET.costs.core.multiplies
    yield "core.latency", 2 * LANES / measure_peak(TARGET, chains=1) / 1e9 / cycle

    multiply_add = product_seconds(CACHED_SIDE, CACHED_SIDE) / CACHED_SIDE**3
    fetch = product_seconds(1, STREAMED_SIDE) / STREAMED_SIDE**2
    yield "kernels.gemm", multiply_add * LANES / cycle
    yield "memory.fetch_rows", fetch / multiply_add

    start = round_seconds(2)
    yield "loops.tile_start", start / instruction

    def per_vector(side: int, body: str = NEGATION, read: str = "i, j") -> float:
        return (round_seconds(side, body, read) - start) / (side**2 / LANES) / instruction

    small = side_within(TARGET.l1_bytes * 3 // 4)
    in_l1 = per_vector(small)
    in_l2 = per_vector(side_within(TARGET.l2_bytes // 2))
    beyond = per_vector(side_within(8 * TARGET.l2_bytes))
    yield "memory.cached_bytes_per_instruction", 2 * TARGET.vector_bytes / in_l1
    yield "memory.bytes_per_instruction", 2 * TARGET.vector_bytes / in_l2
    yield "memory.beyond_l2", beyond / in_l2

    # Each takes the place of a contiguous load, which costs 1.
    yield "access.run", 1 + per_vector(small, read=f"i, {small - 1} - j") - in_l1
    yield "access.transposed", 1 + per_vector(small, read="j, i") - in_l1

    # Both keep the elements normal and finite, however many rounds there are.
    yield "scalars.division", per_vector(small, repeated("math.sqrt {}")) / APPLICATIONS
    yield "scalars.polynomial", per_vector(small, repeated("math.tanh {}")) / APPLICATIONS


def main() -> None:
    parser_of(__doc__).parse_args()
    print(hardware(), end="\n\n")
    print_head("field", "record", "measured")
    for path, measured in measurements():
        print_row(f"`{path}`", f"{attrgetter(path)(TARGET.costs):g}", f"{measured:.3g}")
