"""Run PyTorch's own OpInfo samples through torch.compile(backend="ircomp"), and compare with eager.

For each op and type, --samples of its reference inputs are drawn, and an elementwise op also gets
all its small, large and extremal values. The samples of an op are compiled together. The code then
runs again with special values sprinkled over the floats. It needs the package `expecttest`.
"""

import contextlib
import gc
import itertools
import json
import logging
import math
import random
import re
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

from common import parser_of
from ircomp.errors import Unsupported

FLOATS = ["float32", "float16", "bfloat16"]
#: Each op gets one of these, by the seed, beside int64.
SMALL_INTEGERS = ["int32", "int16", "int8", "uint8", "bool"]
MOST_ELEMENTS, MOST_CANDIDATES = 20_000, 400
#: Relative to the element, and to the largest finite element of an op that is not elementwise.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float64: 1e-7}
F32_TOLERANCE, SMALLEST_SCALE = 2e-5, 0.1
#: Each list is sprinkled over the inputs in one more run. The last overflows f16 when multiplied.
SPECIAL_VALUES = [[math.nan], [math.inf, -math.inf], [0.0, -0.0, 1.0, -1.0, 0.5], [300.0, -300.0]]
#: From the worst to the best. An op's outcome is the worst of its samples'.
OUTCOMES = ["wrong", "crashed", "refused", "passed", "untraced", "skipped"]

# What PyTorch leaves open, by the names of the ops. No other difference is excused.

#: The results are uninitialized memory, or come from memory outside the input.
UNDEFINED = r"(new_)?empty.*|resize_.*|as_strided\.partial_views"
#: C does not say what integer a float becomes that is out of range.
CASTS = r"byte|char|short|int|long"
#: Of equal elements any may be chosen, so their indices have to point at equal elements.
ANY_OF_EQUALS = r"topk|kthvalue|sort|argsort|(masked\.|nan)?median"
#: An operand must stay sorted.
UNSPRINKLED = r"searchsorted|bucketize"
#: How far a NaN or an infinity spreads depends on the algorithm, such as an FFT's or the pivots'.
#: In the maximum of a bag, a NaN counts only if it comes first.
FINITE_INPUTS = (
    r"fft\..*fft.?|i?stft|linalg\.(det|slogdet|inv.*|solve.*|tensor.*|matrix_power|cond)|logdet"
    r"|nn\.functional\.embedding_bag"
)
#: Eager's NaN may come from its own way to compute: a running mean of infinities, an infinite scale
#: and shift, or a weight of zero for a masked key, a dropped element or a neighbouring pixel.
SPURIOUS_NAN = (
    r".*((batch|group|instance|layer)_norm|(var|std)_mean|attention|dropout|interpolate|upsample).*"
)


@dataclass
class Sample:
    op: object
    label: str
    leaves: list
    structure: object

    def is_one_of(self, names):
        return re.fullmatch(names, self.op.full_name)

    @property
    def tensors(self):
        return [x for x in self.leaves if isinstance(x, torch.Tensor)]

    def call(self, tensors):
        """The tensors among the op's results. Numbers become tensors."""
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        found = pytree.tree_leaves(self.op(*args, **kwargs))
        return [torch.as_tensor(x) for x in found if x is not None]

    def eager(self, tensors):
        """None if PyTorch refuses the values."""
        try:
            return self.call(list(map(copied, tensors)))
        except Exception:
            return None

    @cached_property
    def is_random(self):
        before = torch.get_rng_state()
        self.eager(self.tensors)
        return not torch.equal(before, torch.get_rng_state())

    def __str__(self):
        shown = [
            f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x
            for x in self.leaves
        ]
        return f"{self.label} {pytree.tree_unflatten(shown, self.structure)}"


def is_elementwise(op):
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)


def all_values(samples, dtype):
    """One sample of an elementwise op with the elements of all that are like the first."""
    plain = [s for s in samples if s.tensors and all(x.dtype == dtype for x in s.tensors)]
    most = max((len(s.tensors) for s in plain), default=0)
    plain = [s for s in plain if len(s.tensors) == most and len({x.shape for x in s.tensors}) == 1]
    if not plain:
        return []
    columns = zip(*(s.tensors for s in plain))
    joined = (torch.cat([x.flatten() for x in column]) for column in columns)
    leaves = [next(joined) if isinstance(x, torch.Tensor) else x for x in plain[0].leaves]
    return [replace(plain[0], leaves=leaves)]


def small_samples(op, name, inputs):
    for given in itertools.islice(inputs("cpu", getattr(torch, name)), MOST_CANDIDATES):
        sample = Sample(op, name, *pytree.tree_flatten(((given.input, *given.args), given.kwargs)))
        if all(x.layout == torch.strided and x.numel() <= MOST_ELEMENTS for x in sample.tensors):
            yield sample


def samples_of(op, name, count, draw):
    dtype = getattr(torch, name)
    if dtype not in op.supported_dtypes("cpu"):
        return []
    samples = list(small_samples(op, name, op.reference_inputs))
    samples = samples or list(small_samples(op, name, op.sample_inputs))
    if is_elementwise(op):
        samples = [s for s in samples if s.eager(s.tensors) is not None]
    extra = all_values(samples, dtype) if is_elementwise(op) else []
    draw.shuffle(samples)
    accepted = (s for s in [*extra, *samples] if s.eager(s.tensors))
    return list(itertools.islice(accepted, count))


def copied(x):
    """With the same strides. Samples share tensors, and some ops write to them."""
    if 0 in x.stride():
        return x.clone()
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)


def sprinkled(x, values):
    """About one float in eight becomes one of the values."""
    if not x.is_floating_point():
        return x
    choices = torch.tensor(values).to(x.dtype)[torch.randint(len(values), x.shape)]
    return copied(x).copy_(choices.where(torch.rand(x.shape) < max(1 / 8, 1 / (x.numel() + 1)), x))


def inputs_of(sample, values):
    """The sample's own, if PyTorch would refuse or leave open the result for those values."""
    is_open = sample.is_one_of(FINITE_INPUTS) and not all(map(math.isfinite, values))
    tensors = sample.tensors
    if values and not is_open and not sample.is_one_of(UNSPRINKLED):
        tensors = [sprinkled(x, values) for x in tensors]
    return sample.tensors if sample.eager(tensors) is None else tensors


def point_at_equals(x, found, expected):
    """Whether two tensors of indices do so along some axis of ``x``."""

    def along(axis):
        kept = (i if i.dim() == x.dim() else i.unsqueeze(axis) for i in (found, expected))
        ours, theirs = (x.gather(axis, i) for i in kept)
        return bool(((ours == theirs) | (ours != ours) & (theirs != theirs)).all())

    for axis in range(x.dim()):
        with contextlib.suppress(RuntimeError):  # The indices do not fit this axis.
            if along(axis):
                return True
    return False


def is_left_open(sample, tensors, found, expected):
    if sample.is_one_of(CASTS):
        return ~(tensors[0].double().abs() < 2**31)
    if sample.is_one_of(ANY_OF_EQUALS) and expected.dtype == torch.int64:
        return point_at_equals(tensors[0], found, expected)
    if sample.is_one_of(SPURIOUS_NAN) and not all(x.isfinite().all() for x in tensors):
        return expected.isnan()
    if expected.is_complex():  # A complex infinity may have a NaN as a part.
        return ~found.isfinite() & ~expected.isfinite()
    return False


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def comparison(sample, tensors, expected):
    """A function that tells which elements of two such results agree."""
    if not is_inexact(expected):
        return torch.eq
    tolerance = max(
        TOLERANCES.get(x.dtype, F32_TOLERANCE) for x in filter(is_inexact, [expected, *tensors])
    )
    scale = SMALLEST_SCALE
    if expected.numel() and not is_elementwise(sample.op):
        scale = max(float(expected.abs().double().nan_to_num(0, 0).max()), scale)
    wide = torch.complex128 if expected.is_complex() else torch.float64
    return lambda x, y: x.to(wide).isclose(y.to(wide), tolerance, tolerance * scale, equal_nan=True)


def difference(sample, tensors, found):
    """How the results differ from eager's. A float may instead be what eager gives in f64."""
    expected = sample.eager(tensors)
    kinds = [[(x.dtype, list(x.shape)) for x in side] for side in (found, expected)]
    if kinds[0] != kinds[1]:
        return f"got {kinds[0]}, expected {kinds[1]}"
    if sample.is_random:
        return ""
    for number, (ours, theirs) in enumerate(zip(found, expected)):
        agrees = comparison(sample, tensors, theirs)
        is_right = agrees(ours, theirs)
        if not is_right.all():
            is_right |= is_left_open(sample, tensors, ours, theirs)
        if not is_right.all() and is_inexact(theirs):
            exact = sample.eager([x.double() if x.is_floating_point() else x for x in tensors])
            if exact and exact[number].shape == theirs.shape:
                is_right |= agrees(ours, exact[number].to(theirs.dtype))
        if not is_right.all():
            alike = (x for x in (ours, theirs, *tensors) if x.shape == ours.shape)
            got, wanted, *given = (x[~is_right][:4].tolist() for x in alike)
            count = f"{int((~is_right).sum())} of {ours.numel()}"
            return f"result {number}: {count}, got {got}, expected {wanted}, from {given}"
    return ""


def compiled(samples):
    """One function of each sample's tensors."""

    @torch.compiler.allow_in_graph
    def calls(inputs):
        return [sample.call(tensors) for sample, tensors in zip(samples, inputs)]

    torch._dynamo.reset_code_caches()
    return torch.compile(
        lambda inputs: calls(inputs),
        backend="ircomp",
        fullgraph=True,
        dynamic=False,
        options={"cache": None},
    )


def run_together(samples):
    """What is wrong with each sample, or an empty string."""
    function, faults = compiled(samples), [""] * len(samples)
    for values in [[], *SPECIAL_VALUES]:
        inputs = [inputs_of(sample, values) for sample in samples]
        for n, found in enumerate(function([list(map(copied, tensors)) for tensors in inputs])):
            if fault := difference(samples[n], inputs[n], found):
                faults[n] += f"\n    with {values or 'its own values'}: {fault}"
    return faults


def outcome_of(sample, error):
    """A sample is untraced if PyTorch fails on it before it calls the backend."""
    cause = getattr(error, "inner_exception", error)
    message = f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"
    if sample.is_one_of("masked_select") and "Runtime assertion failed" in message:
        return "untraced", "PyTorch bounds the result by the input's size before it is broadcast"
    if isinstance(cause, Unsupported):
        return "refused", message
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(cause.__traceback__)
    ]
    if not any(name.startswith("ircomp") for name in modules):
        return "untraced", message
    is_pytorchs_rule = cause is not error and modules[-1].startswith("torch")
    return "refused" if is_pytorchs_rule else "crashed", message


def check(samples):
    """An outcome and a message for each sample. If they fail together, they run one by one, until
    the first two have been turned down alike."""
    try:
        return [("wrong" if fault else "passed", fault) for fault in run_together(samples)]
    except Exception as error:
        if len(samples) == 1:
            return [outcome_of(samples[0], error)]
    results = []
    for sample in samples:
        results += check([sample])
        if [outcome for outcome, _ in results] in (["refused"] * 2, ["untraced"] * 2):
            break
    return results


def check_op(op, args):
    start, draw = time.process_time(), random.Random(f"{args.seed} {op.full_name}")
    samples = []
    if not re.fullmatch(UNDEFINED, op.full_name):
        for name in args.types or [*FLOATS, "int64", draw.choice(SMALL_INTEGERS)]:
            samples += samples_of(op, name, args.samples, draw)
        samples = samples or samples_of(op, "complex64", args.samples, draw)
    torch.manual_seed(args.seed)
    results = check(samples) if samples else []
    outcomes = [outcome for outcome, _ in results]
    return {
        "op": op.full_name,
        "outcome": min(outcomes, key=OUTCOMES.index, default="skipped"),
        "samples": Counter(outcomes),
        "notes": [f"{a}: {s}: {b}" for s, (a, b) in zip(samples, results) if a != "passed"],
        "seconds": round(time.process_time() - start, 1),
    }


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--samples", type=int, default=2, help="for each op and type")
    parser.add_argument("--ops", type=int, help="how many ops to draw; all by default")
    parser.add_argument("--match", default="", help="only ops with such a name")
    parser.add_argument("--types", nargs="+", help="such as float64 complex64")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--log", type=Path, help="a line of JSON for each op; a run goes on from it"
    )
    parser.add_argument("--least", type=int, default=0, help="fail if fewer ops pass")
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # The database reseeds around random ops, which would hide that they are random.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    gc.freeze()

    ops = [op for op in database.op_db if re.search(args.match, op.full_name)]
    random.Random(args.seed).shuffle(ops)
    lines = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    done = {record["op"]: record for record in map(json.loads, lines)}
    records = []
    for op in ops[: args.ops]:
        records.append(record := done.get(op.full_name) or check_op(op, args))
        if args.log and op.full_name not in done:
            with args.log.open("a") as log:
                print(json.dumps(record), file=log)
        if record["outcome"] in ("wrong", "crashed"):
            print(op.full_name, *record["notes"], sep="\n  ", flush=True)
    counts = Counter(record["outcome"] for record in records)
    samples = sum((Counter(record["samples"]) for record in records), Counter())
    for title, found in (("ops", counts), ("samples", samples)):
        print(f"{found.total()} {title}:", ", ".join(f"{found[x]} {x}" for x in OUTCOMES))
    return int(counts["wrong"] + counts["crashed"] > 0 or counts["passed"] < args.least)
