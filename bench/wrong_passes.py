"""Whether ircomp.testing catches wrong passes: one for each scalar op, and ten structural ones."""

import argparse
import itertools
import sys
import time
from dataclasses import replace

from ircomp.ops import build
from ircomp.ops.builder import sizes_of
from ircomp.ops.scalar import Scalar
from ircomp.rewrite import Rewriter, constant, lib, matmul, rule, transposed
from ircomp.testing import fuzz_pass
from ircomp.testing.passes import outcomes
from ircomp.testing.strategies import Subject

EXAMPLES = 100
#: In each ring, an op is mistaken for the next.
_RINGS = """arith: addi xori ori, subi addi, muli andi, divsi floordivsi, divui ceildivui,
    ceildivsi divsi, remsi remui, shrsi shrui, shli muli, minsi minui, maxsi maxui,
    maxnumf maximumf, minnumf minimumf, extsi extui, index_cast index_castui, sitofp uitofp,
    fptosi fptoui;
    math: ctlz cttz ctpop, round roundeven, floor trunc, ceil round, exp exp2, log log2 log10,
    sin tan, cos cosh, asin atan, sinh tanh, asinh atanh, acos acosh, erf tanh, cbrt sqrt;
    complex: re im"""


def renamed(name):
    return lambda b, kind, *xs: b.value(replace(kind, op=name), *xs)


def swapped(b, kind, *xs):
    return b.value(kind, *xs[:-2], xs[-1], xs[-2])


def selecting(predicate):
    """Right but for NaN and signed zeros."""
    test = Scalar("arith.cmpf", predicate=predicate)
    return lambda b, kind, x, y: build.scalar(b, "arith.select", b.value(test, x, y), x, y)


def with_predicate(**changes):
    def rewrite(b, kind, *xs):
        return b.value(replace(kind, predicate=changes.get(kind.predicate, kind.predicate)), *xs)

    return rewrite


def formula(tree):
    """Of nested tuples that start with an op. "x", "y" and "z" are the operands."""

    def rewrite(b, kind, *xs):
        def value(part):
            if isinstance(part, tuple):
                return build.scalar(b, part[0], *map(value, part[1:]))
            is_operand = isinstance(part, str)
            return xs["xyz".index(part)] if is_operand else build.constant(b, xs[0].type, part)

        return value(tree)

    return rewrite


def of_magnitude(b, kind, x):
    return b.value(kind, build.scalar(b, "math.absf" if x.type.kind == "float" else "math.absi", x))


def without_zero_sign(b, kind, x):
    return b.value(kind, build.scalar(b, "arith.addf", x, build.constant(b, x.type, 0)))


def _mistakes():
    for group in _RINGS.split(";"):
        dialect, rings = group.strip().split(":")
        for ring in map(str.split, rings.split(",")):
            for name, other in zip(ring, [*ring[1:], ring[0]]):
                yield f"{dialect}.{name}", renamed(f"{dialect}.{other}")


#: What the wrong pass puts in each op's place. An op that is in two rings keeps its first.
WRONG = dict(reversed(list(_mistakes()))) | {
    **dict.fromkeys(("arith.subf", "arith.divf", "math.atan2", "math.copysign"), swapped),
    **dict.fromkeys(("arith.select", "complex.create", "math.ipowi"), swapped),
    **dict.fromkeys(("arith.extf", "arith.truncf"), without_zero_sign),
    **dict.fromkeys(("arith.trunci", "arith.bitcast"), of_magnitude),
    "arith.maximumf": selecting("ogt"),
    "arith.minimumf": selecting("olt"),
    "arith.cmpi": with_predicate(slt="ult", sgt="ugt"),
    "arith.cmpf": with_predicate(olt="ult", ogt="ugt"),
    "arith.addf": formula(("arith.negf", ("arith.subf", ("arith.negf", "x"), "y"))),
    "arith.mulf": formula(("arith.addf", ("arith.mulf", "x", "y"), 0)),
    "arith.negf": formula(("arith.subf", 0, "x")),
    "arith.remf": formula(("arith.remf", ("math.absf", "x"), "y")),
    "math.absi": formula(("arith.maxui", "x", ("arith.subi", 0, "x"))),
    "math.absf": formula(("arith.maxnumf", ("arith.maxnumf", "x", ("arith.negf", "x")), 0)),
    "math.powf": formula(("math.exp", ("arith.mulf", "y", ("math.log", "x")))),
    "math.fpowi": formula(("math.fpowi", "x", ("math.absi", "y"))),
    "math.fma": formula(("math.fma", "x", "z", "y")),
    "math.rsqrt": formula(("math.sqrt", ("arith.divf", 1, "x"))),
    "math.expm1": formula(("arith.subf", ("math.exp", "x"), 1)),
    "math.log1p": formula(("math.log", ("arith.addf", "x", 1))),
    "math.erfc": formula(("arith.subf", 1, ("math.erf", "x"))),
}


def rewriting(name, change):
    """A pass in which ``change`` gives what replaces an op of that name, or None."""

    class Wrong(Rewriter):
        def visit(self, op):
            results = self.copy(op)
            new = change(self, self.ops[-1]) if op.kind.name == name else None
            return [new] if new and new.type == results[0].type else results

    return lambda module: Wrong().module(module)


def same_kind_before(op, name=None):
    inner = op.operands[0].owner
    return inner if inner and inner.kind.name == (name or op.kind.name) else None


def cancel_transposes(b, op):
    """Whatever their permutations."""
    return (inner := same_kind_before(op)) and inner.operands[0]


def merge_slices(b, op):
    """Their offsets are added, as if the first had no strides."""
    if not (inner := same_kind_before(op)) or inner.kind.dropped:
        return None
    (first, _, _), (second, sizes, steps) = (x.kind.lists(x.operands) for x in (inner, op))
    offsets = build.sizes(b, [x + y for x, y in zip(sizes_of(first), sizes_of(second))])
    return b.value(op.kind, inner.operands[0], *offsets, *sizes, *steps)


def merge_pads(b, op):
    """Whatever they are filled with."""
    if not (inner := same_kind_before(op)):
        return None
    amounts = [x + y for x, y in zip(*(sizes_of(x.operands[2:]) for x in (inner, op)))]
    return b.value(op.kind, inner.operands[0], op.operands[1], *build.sizes(b, amounts))


def pack_without_padding(b, op):
    """With zeros, whatever the padding is."""
    if not op.kind.padding(op.operands):
        return None
    return b.value(op.kind, *op.operands[:-1], build.constant(b, op.result.element, 0))


def drop_epilogue(b, op):
    """A dispatch returns what its last op reads."""
    (body,) = op.regions
    last = body.results[0].owner
    if len(body.results) != 1 or last not in body.ops or last.kind.name != "linalg.generic":
        return None
    source = last.operands[0]
    if source.owner not in body.ops or source.type != body.results[0].type:
        return None
    return b.add(op.kind, op.operands, [replace(body, results=(source,))])[0]


def in_two_buffers(b, op):
    """As if each tensor were read by the next dispatch alone."""
    if len(op.results) != 1 or op.kind.buffers[0] < 2:
        return None
    return b.add(replace(op.kind, buffers=(op.kind.buffers[0] % 2,)), op.operands, op.regions)[0]


def merging(name):
    """Ops on the same operands count as equal, whatever else they state."""

    def change(b, op):
        key = name, op.result.type, *(x for x in op.inputs if x.is_tensor and not is_empty(x))
        return build.once(b, key, lambda: op.result) if len(op.results) == 1 else None

    def is_empty(value):
        return value.owner and value.kind.name == "tensor.empty"

    return rewriting(name, change)


@rule(lambda x, y: transposed(matmul(x, y)))
def transpose_factors(x, y):
    """But leave them in their order."""
    is_square = len({*x.shape, *y.shape[-2:]}) == 1
    return lib.matmul(x.moveaxis(-1, -2), y.moveaxis(-1, -2)) if is_square else None


@rule(lambda x, w, scale: matmul(x, constant(w)) * constant(scale))
def fold_any_scale(x, w, scale):
    """Also one for each row."""
    return lib.matmul(x, w * scale) if scale.shape[-2] in (1, w.shape[-2]) else None


DISPATCH, PACK, PAD = "flow.dispatch.region", "linalg.pack", "tensor.pad"
SLICE, TRANSPOSE = "tensor.extract_slice", "linalg.transpose"
#: Each with the ops that the fuzzer is told of, and the pass that it follows.
STRUCTURAL = {
    "cancel-transposes": (rewriting(TRANSPOSE, cancel_transposes), TRANSPOSE, None),
    "merge-transposes": (merging(TRANSPOSE), TRANSPOSE, None),
    "merge-slices": (rewriting(SLICE, merge_slices), SLICE, None),
    "merge-pads": (rewriting(PAD, merge_pads), PAD, "normalize"),
    "transpose-factors": (transpose_factors, None, None),
    "fold-any-scale": (fold_any_scale, None, "normalize"),
    "drop-epilogue": (rewriting(DISPATCH, drop_epilogue), None, "form-dispatches"),
    "merge-dispatches": (merging(DISPATCH), None, "clone-producers"),
    "zero-padding": (rewriting(PACK, pack_without_padding), PACK, "materialize-encodings"),
    "two-buffers": (rewriting(DISPATCH, in_two_buffers), None, "plan-memory"),
}


def wrong_pass(name):
    return rewriting(name, lambda b, op: WRONG[name](b, op.kind, *op.operands))


def described(name):
    return STRUCTURAL.get(name) or (wrong_pass(name), name, None)


def examples_until_caught(name: str, seed: int, named: bool = True) -> int | None:
    """Of the programs that ``fuzz_pass`` tries."""
    run, containing, after = described(name)
    subject = Subject.of(containing if named else None, getattr(run, "pattern", None))
    tried = itertools.islice(outcomes(run, subject, after, seed), EXAMPLES)
    for count, outcome in enumerate(tried, 1):
        if fault := outcome.fault:
            assert "result" in fault or "memory plan" in fault, fault
            return count
    return None


def shrinking(name: str, seed: int) -> tuple[float, int]:
    """The CPU seconds from the start to the report, and the lines of the program in it."""
    start = time.process_time()
    try:
        fuzz_pass(*described(name), examples=EXAMPLES, seed=seed)
    except AssertionError as error:
        given = str(error).partition("The pass was given:")[2].partition("It returned:")[0]
        return time.process_time() - start, len(given.strip().splitlines())
    sys.exit(f"{name} was not caught under seed {seed}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*STRUCTURAL, *sorted(WRONG)])
    parser.add_argument("--structural", action="store_true", help="only those ten")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--shrink", action="store_true", help="time the whole test instead")
    parser.add_argument("--unnamed", action="store_true", help="leave `containing` out")
    args, missed = parser.parse_args(), 0
    for name in STRUCTURAL if args.structural else args.names:
        if args.shrink:
            found = (shrinking(name, seed) for seed in range(args.seeds))
            cells = [f"{seconds:.1f} s, {lines} lines;" for seconds, lines in found]
        else:
            counts = [examples_until_caught(name, n, not args.unnamed) for n in range(args.seeds)]
            cells, missed = (
                [f"{count or 'MISSED':>6}" for count in counts],
                missed + counts.count(None),
            )
        print(f"{name:20}", *cells, flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
