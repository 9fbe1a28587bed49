"""A seeded search for programs that the compiler gets wrong.

It makes the choices itself, since more than half of what Hypothesis tries is a near repeat and
each trial costs a compilation.
"""

from __future__ import annotations

import random
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ircomp.backend.library import jit
from ircomp.errors import Error
from ircomp.frontends.mlir import parse
from ircomp.interp.machine import Machine
from ircomp.ir import Array, Block, Function, Op, Value
from ircomp.ops.rewrite import Rewriter, without_dead_ops
from ircomp.pipeline import generate
from ircomp.targets import Options, Target, host_target
from ircomp.testing.checks import check_compiler, isolated
from ircomp.testing.draft import Case
from ircomp.testing.strategies import random_case
from ircomp.testing.targets import random_target


@dataclass(frozen=True, slots=True)
class Trial:
    case: Case
    target: Target
    threads: int
    foreign: Target | None

    def fault(self) -> str:
        """What goes wrong, or the empty string."""
        return isolated(lambda: check_compiler(self.case, self.target, self.threads, self.foreign))


def random_trial(seed: int) -> Trial:
    choose = random.Random(seed).randrange
    target, foreign, threads = random_target(choose), random_target(choose, False), 1 + choose(4)
    return Trial(random_case(choose), target, threads, foreign if threads == 3 else None)


def warm_up() -> None:
    """Compile the runtime here, rather than in each child process."""
    jit(generate(parse("func.func @main() { return }"), Options(host_target()))[0], 1)


def symptom(fault: str) -> str:
    """What two reports of one fault are likely to share."""
    summary = re.findall(r"^(?:\S+Error|the process).*", fault, re.MULTILINE) or [fault]
    return re.sub(r", result.*|\d+", "", summary[-1])


def _cut(case: Case, results: Sequence[Value], given: dict[Value, Array]) -> Case:
    """What computes ``results``, if the ``given`` values are arguments."""
    (function,), rewriter = case.module.functions, Rewriter()
    ops = tuple(op for op in function.body.ops if not op.results or op.result not in given)
    args = [Value.fresh(value.type) for value in given]
    whole = Block(tuple(given), ops, tuple(results))
    body = without_dead_ops(rewriter.block_of(args, lambda *args: rewriter.body(whole, args)))
    used = {*body.results, *(value for op in body.ops for value in op.inputs)}
    kept = {arg: array for arg, array in zip(args, given.values()) if arg in used}
    main = Function("main", replace(body, args=tuple(kept)))
    return Case(parse(str(case.module.with_functions([main]))), tuple(kept.values()))


def _parts(case: Case) -> Iterator[Case]:
    """The program with a single result, or with an argument in place of an op."""
    body = case.module.functions[0].body
    arrays: dict[Value, Array] = {}

    def observe(op: Op, operands: Sequence[Array], results: Sequence[Array]) -> None:
        arrays.update(zip(op.results, results))

    Machine(case.module, observe=observe).call("main", case.arguments)
    arguments = dict(zip(body.args, case.arguments))
    ops = [op for op in body.ops if op.results and op.result.is_tensor and op.operands]
    ops = [op for op in ops if op.kind.name not in ("tensor.empty", "linalg.fill")]
    fewer = [[v for v in body.results if v is not dropped] for dropped in body.results]
    cuts: list[tuple[Sequence[Value], dict[Value, Array]]] = [
        *(([value], {}) for value in body.results),
        *((results, {}) for results in fewer if len(results) > 1),
        *((body.results, {v: arrays[v].copy() for v in op.results}) for op in reversed(ops)),
        *((op.results, {}) for op in ops),
    ]
    for results, more in cuts:
        with suppress(Error):
            yield _cut(case, results, arguments | more)


def shrunk(trial: Trial, fault: str, seconds: float) -> tuple[Trial, str]:
    """As short a part of the program as still has the same symptom."""
    deadline, lines = time.monotonic() + seconds, str(trial.case.module).count("\n")
    with suppress(Error):  # The fault may be that the interpreter refuses the program.
        for case in _parts(trial.case):
            if time.monotonic() < deadline and str(case.module).count("\n") < lines:
                smaller = replace(trial, case=case)
                if symptom(found := smaller.fault()) == symptom(fault):
                    return shrunk(smaller, found, deadline - time.monotonic())
    return trial, fault
