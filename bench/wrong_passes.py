"""Whether ircomp.testing catches a wrong pass for each scalar op, and how fast a failure shrinks.

python bench/wrong_passes.py [--seeds N] [--shrink] [--unnamed] [OP...]
"""

import argparse
import sys
import time
from contextlib import suppress
from dataclasses import replace

import hypothesis

from ircomp.ops import build
from ircomp.ops.rewrite import Rewriter
from ircomp.ops.scalar import Scalar
from ircomp.testing import check_pass, fuzz_pass, programs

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
    def rule(b, kind, *xs):
        return b.value(replace(kind, predicate=changes.get(kind.predicate, kind.predicate)), *xs)

    return rule


def formula(tree):
    """Of nested tuples that start with an op. "x", "y" and "z" are the operands."""

    def rule(b, kind, *xs):
        def value(part):
            if isinstance(part, tuple):
                return build.scalar(b, part[0], *map(value, part[1:]))
            is_operand = isinstance(part, str)
            return xs["xyz".index(part)] if is_operand else build.constant(b, xs[0].type, part)

        return value(tree)

    return rule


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


def wrong_pass(name):
    class Wrong(Rewriter):
        def visit(self, op):
            if op.kind.name != name:
                return self.copy(op)
            return [WRONG[name](self, op.kind, *self.mapped(op.operands))]

    return lambda module: Wrong().module(module)


class _Caught(BaseException):
    """It stops Hypothesis before it shrinks."""


def examples_until_caught(name: str, seed: int, named: bool = True) -> int | None:
    outcomes = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=EXAMPLES, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(programs(name if named else None))
    def test(case):
        try:
            check_pass(wrong_pass(name), case)
            outcomes.append(False)
        except AssertionError as error:
            assert " is wrong in " in str(error), error
            outcomes.append(True)
            raise _Caught from None

    with suppress(_Caught):
        test()
    return outcomes.index(True) + 1 if any(outcomes) else None


def shrinking(name: str, seed: int) -> tuple[float, int]:
    """The CPU seconds from the start to the report, and the lines of the program in it."""
    start = time.process_time()
    try:
        fuzz_pass(wrong_pass(name), containing=name, examples=EXAMPLES, seed=seed)
    except AssertionError as error:
        given = str(error).partition("The pass was given:")[2].partition("It returned:")[0]
        return time.process_time() - start, len(given.strip().splitlines())
    sys.exit(f"{name} was not caught under seed {seed}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=sorted(WRONG))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--shrink", action="store_true", help="time the whole test instead")
    parser.add_argument("--unnamed", action="store_true", help="leave `containing` out")
    args, missed = parser.parse_args(), 0
    for name in args.ops:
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
