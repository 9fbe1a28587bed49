"""Any box of a deferred result is what the interpreter gives for the whole op."""

import numpy as np
import pytest

from ircomp import pipeline
from ircomp.interp import deferred
from ircomp.interp.machine import Machine
from ircomp.ir import boxes
from ircomp.ir.data import Held
from ircomp.targets import Options, parse_target

hypothesis = pytest.importorskip("hypothesis")
from ircomp.testing import programs  # noqa: E402

OPTIONS = Options(parse_target("x86-64-v3"))
EXAMPLES = 30


def check_boxes(module, arguments, checked):
    def observe(op, operands, results):
        if type(op.kind) not in deferred._RESULTS:
            return
        known = {value: Held(np.asarray(machine[value])) for value in op.inputs}
        for data, expected in zip(deferred.Constants(known).step(op), results):
            if data.held is None and data.size:
                ends = (sorted(rng.choice(n + 1, 2, replace=False)) for n in data.shape)
                box = tuple(range(int(low), int(high)) for low, high in ends)
                found, wanted = np.asarray(data.part(box)), np.asarray(expected[boxes.slices(box)])
                assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
                if any(getattr(op.kind, "reductions", ())) and op.result.element.kind != "int":
                    continue  # BLAS sums in an order that depends on the shapes.
                np.testing.assert_array_equal(found.astype(complex), wanted.astype(complex))
                checked.add(type(op.kind).__name__)

    rng, machine = np.random.default_rng(0), Machine(module, OPTIONS.target, observe)
    machine.initialize()
    machine.call("main", arguments)


def test_boxes_of_the_ops_of_random_programs(monkeypatch):
    monkeypatch.setattr(deferred, "FEW", 0)
    passes, checked = pipeline.passes_until("materialize-encodings"), set()

    @hypothesis.settings(
        max_examples=EXAMPLES,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs())
    def check(case):
        for module in (case.module, pipeline.run_passes(case.module, passes, OPTIONS)):
            check_boxes(module, case.arguments, checked)

    check()
    assert {"Generic", "Pack"} <= checked
