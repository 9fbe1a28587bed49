"""Time each supported ONNX op against ONNX Runtime, to find cliffs.

Each op runs at a usual size, at ten times that, and with extreme attributes. A NAME is an op, or a
pattern such as 'Reduce*' or 'MaxPool/wide*'. Memory is what the process gains in the first call,
with the results. The exit status is 1 if a case fails, differs, or is slower than --below.
"""

import argparse
import ctypes
import fnmatch
import math
import timeit
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import ircomp
from cases.ops import value
from common import hardware, memory_bytes, ort_session, parser_of
from ircomp.frontends.onnx.readers import READERS
from ircomp.frontends.onnx.survey import has_body
from race.op_cases import CASES, Case, Drawn

LARGER = 10
VERSIONS = {"com.microsoft": 1, "ai.onnx.ml": 3}
#: How long an engine's turn is, and what counts as a long call.
TURN_SECONDS, LONG_SECONDS = 0.015, 0.05
#: A case that seems too slow gets up to so many turns of under a second, since machines are noisy.
ATTEMPTS = 4
#: Of the difference's norm over the result's. Quantized results may be a level apart.
TOLERANCE = 2e-2
#: Less memory than this is lost in the allocator's noise.
FEW_BYTES = 1 << 17


class Measured(NamedTuple):
    """By engine. ONNX Runtime is missing where it lacks the op."""

    seconds: dict[str, float]
    bytes: dict[str, int]
    agrees: bool

    @property
    def speedup(self) -> float | None:
        return self.seconds["ort"] / self.seconds["ircomp"] if "ort" in self.seconds else None


def supported_ops() -> set[str]:
    schemas = (s for s in onnx.defs.get_all_schemas() if not s.domain and has_body(s))
    return {*READERS, *(schema.name for schema in schemas)}


def build_model(case: Case, scale: int, dynamic: bool) -> tuple[bytes, dict[str, np.ndarray]]:
    """The model and its arguments. With ``dynamic``, equal extents of arguments get one name."""
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    names, arguments, constants = [], {}, []
    for number, given in enumerate(case.inputs(scale)):
        names.append("" if given is None else f"x{number}")
        if isinstance(given, Drawn) and not given.is_constant:
            arguments[names[-1]] = given.draw(rng)
        elif given is not None:
            array = given.draw(rng) if isinstance(given, Drawn) else np.asarray(given)
            constants.append(numpy_helper.from_array(array, names[-1]))

    def shape_of(x: np.ndarray) -> list[int | str]:
        is_free = (dynamic and axis != 1 and n > 4 for axis, n in enumerate(x.shape))
        return [f"n{n}" if free else n for n, free in zip(x.shape, is_free)]

    results = [f"y{number}" for number in range(case.outputs)]
    nodes = case.nodes(names, results)
    inputs = [value(name, x.dtype, shape_of(x)) for name, x in arguments.items()]
    outputs = list(map(helper.make_empty_tensor_value_info, results))
    graph = helper.make_graph(nodes, "main", inputs, outputs, constants)
    opsets = [helper.make_opsetid(x.domain, VERSIONS[x.domain]) for x in nodes if x.domain]
    opsets.append(helper.make_opsetid("", case.opset))
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return model.SerializeToString(), arguments


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return memory_bytes("VmRSS")


def ort_call(model: bytes, arguments: dict, threads: int) -> Callable[[], Any] | None:
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    try:
        session = ort_session(model, threads)
    except (errors.Fail, errors.NotImplemented, errors.InvalidGraph):
        return None
    return lambda: session.run(None, arguments)


def agree(found: Any, expected: Sequence[np.ndarray]) -> bool:
    def is_near(x: np.ndarray, y: np.ndarray) -> bool:
        x, y = (np.nan_to_num(np.asarray(z, "f8"), posinf=1e30, neginf=-1e30) for z in (x, y))
        return x.shape == y.shape and np.linalg.norm(x - y) <= TOLERANCE * np.linalg.norm(y)

    return all(map(is_near, found if isinstance(found, tuple) else [found], expected))


def first_call(call: Callable[[], Any]) -> tuple[Any, int]:
    """Its results, and the bytes that the process gained."""
    before = resident_bytes()
    results = call()
    return results, max(resident_bytes() - before, 0)


def shortest(call: Callable[[], Any], seconds: float) -> float:
    """Of at least three calls, unless they are long."""
    times = [timeit.timeit(call, number=1)]
    while (total := sum(times)) < seconds or (len(times) < 3 and total < LONG_SECONDS):
        times.append(timeit.timeit(call, number=1))
    return min(times)


def measure(case: Case, scale: int, args: argparse.Namespace) -> Measured:
    model, arguments = build_model(case, scale, args.dynamic)
    main = ircomp.compile(onnx.load_from_string(model), threads=args.threads)["main"]
    ours = partial(main, *arguments.values())
    found, own_bytes = first_call(ours)
    seconds, gained, agrees = {"ircomp": math.inf}, {"ircomp": own_bytes}, True
    for attempt in range(ATTEMPTS):
        duration = TURN_SECONDS * (3 if attempt else 1)
        seconds["ircomp"] = min(seconds["ircomp"], shortest(ours, duration))
        if not (peer := ort_call(model, arguments, args.threads)):
            break
        if attempt == 0:
            expected, gained["ort"] = first_call(peer)
            agrees = case.is_random or agree(found, expected)
        seconds["ort"] = min(seconds.get("ort", math.inf), shortest(peer, duration))
        del peer  # Its workers spin for as long as the session lives.
        if seconds["ort"] >= args.below * seconds["ircomp"] or seconds["ircomp"] > 1:
            break
    return Measured(seconds, gained, agrees)


def row_of(name: str, found: Measured, usual: Measured | None) -> str:
    def pair(figures: dict, unit: float, digits: int) -> str:
        both = (figures.get(engine) for engine in ("ircomp", "ort"))
        return "".join(f"{'-':>10}" if x is None else f"{x / unit:10.{digits}f}" for x in both)

    speedup = f"{found.speedup:9.2f}" if found.speedup else f"{'-':>9}"
    row = f"{name:52}{pair(found.seconds, 1e-3, 3)}{speedup}{pair(found.bytes, 2**20, 1)}"
    if usual:
        row += f"  time ×{found.seconds['ircomp'] / usual.seconds['ircomp']:.1f}"
        now, before = (max(x.bytes["ircomp"], FEW_BYTES) for x in (found, usual))
        row += f", memory ×{now / before:.1f}"
    return row if found.agrees else f"{row}  DIFFERS"


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dynamic", action="store_true", help="leave most extents to the call")
    parser.add_argument("--below", type=float, default=0.7, help="the least speedup that passes")
    args = parser.parse_args()

    def is_wanted(case: Case) -> bool:
        own = case.name, case.name.partition("/")[0]
        return not args.names or any(fnmatch.filter(own, pattern) for pattern in args.names)

    if not (cases := list(filter(is_wanted, CASES))):
        parser.error("no case has such a name")
    onnxruntime.set_default_logger_severity(4)
    print(f"{hardware()}; {args.threads} threads; ONNX Runtime {onnxruntime.__version__}")
    print(f"{'':52}{'ms':>10}{'ORT ms':>10}{'speedup':>9}{'MiB':>10}{'ORT MiB':>10}")
    speedups, faulty = {}, []
    for case in cases:
        usual = None
        for scale in (1, LARGER) if case.grows else (1,):
            name = case.name if scale == 1 else f"{case.name} ×{scale}"
            try:
                found = measure(case, scale, args)
            except Exception as error:  # One case must not end the sweep.
                print(f"{name:52}FAILS: {str(error).splitlines()[0][:200]}", flush=True)
                faulty.append(name)
                break
            print(row_of(name, found, usual), flush=True)
            faulty += [] if found.agrees else [name]
            speedups |= {name: found.speedup} if found.speedup else {}
            usual = found
    slow = sorted((name for name in speedups if speedups[name] < args.below), key=speedups.get)
    missing = supported_ops() - {op for case in CASES for op in case.ops}
    if speedups:
        print(f"\n{len(speedups)} compared, geometric mean {geometric_mean(speedups.values()):.2f}")
    print(f"below {args.below}:", ", ".join(f"{x} {speedups[x]:.2f}" for x in slow) or "none")
    print("failed or different:", ", ".join(faulty) or "none")
    print("supported ops without a case:", ", ".join(sorted(missing)) or "none")
    return 1 if slow or faulty else 0
