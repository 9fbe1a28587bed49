"""The results of updates, loops and branches are computed where the caller will find them."""

import numpy as np
import pytest
from lib_programs import assert_gives, module_for

import ircomp
from ircomp import lib, pipeline
from ircomp.analysis.overwrites import storage
from ircomp.lib.dynamic_control import either
from ircomp.plan.memory import planned_buffers
from ircomp.targets import Options, host_target

X = np.random.default_rng(0).standard_normal((90, 70), "f4")


def in_workspace(module):
    planned = pipeline.run_passes(module, pipeline.PASSES, Options(host_target()))
    body = ircomp.parse(str(planned)).functions[0].body
    buffers = planned_buffers(body)
    return [buffers[storage(value)] >= 0 for value in body.results]


def test_updates_in_a_loop_but_not_tensors_that_change_places():
    def build(x):
        def step(i, rows, first, second):
            row = rows.slice(0, i.value.size, 1) * 2
            return [rows.with_window([i.value.size, 0], row), second, first]

        return lib.repeat(3, [x, x + 1, x + 2], step)

    module = module_for(build, [X])
    assert in_workspace(module) == [False, True, True]
    assert_gives(ircomp.compile(module)["main"], [X], [np.vstack([X[:3] * 2, X[3:]]), X + 2, X + 1])


def test_branches_of_different_shapes():
    def build(x):
        own = x * 3
        return either(
            x.at(0, 0) > 0, lambda: [x + 1, x, own], lambda: [x.slice(0, 1, 80), x * 2, own + 1]
        )

    module = module_for(build, [X])
    assert in_workspace(module)[:2] == [False, False]
    main, high, low = ircomp.compile(module)["main"], abs(X), -abs(X)
    assert_gives(main, [high], [high + 1, high, high * 3])
    assert_gives(main, [low], [low[1:81], low * 2, low * 3 + 1])


def test_a_result_whose_size_depends_on_data_outlives_its_program():
    def build(x, places):
        found = lib.flat_nonzero(lib.apply(lambda v: v > 0, x))
        return [found, found, lib.take(x, places, 0)]

    module = module_for(build, [X, np.int64([0])])
    assert not any(in_workspace(module))
    main = ircomp.compile(module)["main"]
    with pytest.raises(ircomp.Error, match="out of range"):
        main(X, np.int64([90]))
    results = [main(x, np.int64([0])) for x in (X, -X)]
    del main
    for (found, again, _), x in zip(results, (X, -X)):
        np.testing.assert_array_equal(found, np.flatnonzero(x > 0))
        assert found.flags.writeable and not np.shares_memory(found, again)
        np.testing.assert_array_equal(found, again)
