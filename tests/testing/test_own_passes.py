"""ircomp.testing as the author of a pass uses it."""

import random
import re
import runpy

import numpy as np
import pytest
from commands import ROOT
from hypothesis import HealthCheck, given, seed, settings

import ircomp
from ircomp.ops import build
from ircomp.ops.rewrite import Rewriter, without_dead_ops
from ircomp.ops.scalar import SIGNATURES
from ircomp.testing import check_pass, fuzz_pass, programs, wanted

BENCH = runpy.run_path(str(ROOT / "bench" / "wrong_passes.py"))


def cases(count, containing=None):
    found = []

    @seed(0)
    @settings(max_examples=count, deadline=None, suppress_health_check=list(HealthCheck))
    @given(programs(containing))
    def collect(case):
        found.append(case)

    collect()
    return found


def live_ops(case):
    bodies = (without_dead_ops(function.body) for function in case.module.functions)
    return {op.kind.name for body in bodies for op in body.walk()}


@pytest.mark.slow
def test_a_wrong_pass_is_caught_for_every_scalar_op():
    assert not [name for name in SIGNATURES if not BENCH["examples_until_caught"](name, seed=0)]


@pytest.mark.parametrize("name", ["cancel-transposes", "fold-any-scale", "two-buffers"])
def test_a_wrong_structural_pass_is_caught(name):
    assert BENCH["examples_until_caught"](name, seed=0)


def test_the_ops_that_a_pass_rewrites_are_found_without_being_named():
    assert BENCH["examples_until_caught"]("merge-pads", seed=0, named=False)


def test_a_wrong_plan_of_a_kernel_is_caught_by_compiling_it(monkeypatch):
    def other_strategy(module):
        return ircomp.parse(re.sub(r'strategy = "[\w-]+"', 'strategy = "scaled"', str(module)))

    monkeypatch.setattr("ircomp.testing.passes._SHRINKING_SECONDS", 0)
    with pytest.raises(AssertionError, match="wrong in what it leads to"):
        fuzz_pass(other_strategy, "linalg.matmul", "select-kernels", seed=0)


def test_programs_hold_every_op_that_can_be_named():
    names = sorted(set(wanted.NAMES) - set(SIGNATURES))
    random.Random(0).shuffle(names)
    for start in range(0, len(names), 8):
        group = [*names[start : start + 8], "arith.divsi"]
        for case in cases(2, group):
            assert set(group) <= live_ops(case)


def test_an_unknown_op_gets_a_suggestion():
    with pytest.raises(ircomp.Error, match=r"did you mean arith\.divsi"):
        programs(containing="arith.divs")


def test_arguments_hold_what_breaks_passes():
    found = cases(40)
    arrays = [[np.asarray(x) for x in case.arguments] for case in found]

    def share(holds, kind="fiub"):
        return np.mean([any(holds(x) for x in xs if x.dtype.kind in kind) for xs in arrays])

    assert share(lambda x: np.isnan(x).any(), "f") > 0.2
    assert share(lambda x: np.isinf(x).any(), "f") > 0.2
    assert share(lambda x: np.signbit(x[x == 0]).any(), "f") > 0.2
    assert share(lambda x: (x == np.iinfo(x.dtype).min).any(), "i") > 0.2
    assert share(lambda x: 1 in x.shape) > 0.1 and share(lambda x: 0 in x.shape) > 0


@pytest.mark.slow
def test_a_pass_that_loses_the_state_is_caught():
    class Forget(Rewriter):
        """Only stores that the same call does not read back, so the first call stays right."""

        def function(self, function):
            self.last = {
                op.kind.symbol: op for op in function.body.walk() if "global" in op.kind.name
            }
            return function if function.initializes else super().function(function)

        def visit(self, op):
            if op.kind.name != "util.global.store" or op is not self.last[op.kind.symbol]:
                return self.copy(op)
            new = self[op.operands[0]]
            return self.add(op.kind, [build.full(self, new.shape, new.element, 0)])

    with pytest.raises(AssertionError, match=r"of call [1-9]\d* is wrong"):
        fuzz_pass(lambda module: Forget().module(module), "util.global.store", seed=0)


def test_a_pass_that_deletes_matmuls_is_caught():
    class Delete(Rewriter):
        def visit(self, op):
            return [self[op.operands[2]]] if op.kind.name == "linalg.matmul" else self.copy(op)

    with pytest.raises(AssertionError, match="is wrong"):
        fuzz_pass(lambda module: Delete().module(module), "linalg.matmul", seed=0)


def test_a_large_failure_is_shown_as_one_op_on_one_element(monkeypatch):
    monkeypatch.setattr("ircomp.testing.passes._SHRINKING_SECONDS", 600)  # However busy the CPU.
    case = max(cases(6, ["arith.divsi", "scf.for", "linalg.matmul"]), key=lambda c: len(repr(c)))
    assert len(str(case.module).splitlines()) > 40
    with pytest.raises(AssertionError) as caught:
        check_pass(BENCH["wrong_pass"]("arith.divsi"), case)
    titles = "The pass was given:|It returned:|The arguments:"
    _, before, after, arguments = re.split(titles, str(caught.value))
    assert len(before.strip().splitlines()) <= 12
    assert "arith.divsi" in before and "arith.floordivsi" in after
    assert re.fullmatch(r"(\s+%\w+ = \[?-?\d+\]?)+\s*", arguments)


def test_a_pass_that_changes_nothing_is_not_tested():
    (case,) = cases(1, "arith.addi")
    assert check_pass(lambda module: Rewriter().module(module), case) is False
    assert check_pass(lambda m: ircomp.parse(str(m).replace("%0", "%x")), case) is True
    with pytest.raises(AssertionError, match="changed none of 3 programs"):
        fuzz_pass(lambda module: module, examples=3, seed=0)


@pytest.mark.parametrize(
    ("run", "what"), [(str, "an object of type str"), (lambda module: None, "None")]
)
def test_a_pass_must_return_a_module(run, what):
    with pytest.raises(ircomp.Error, match=f"returned {what}, but it must return a Module"):
        fuzz_pass(run, seed=0)
