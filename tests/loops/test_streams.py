"""Products with few rows read their weights in several streams."""

import numpy as np
import pytest
from lib_programs import module_for
from other_cpus import Unavailable, run_somewhere

from ircomp import lib, pipeline
from ircomp.ir import F16, F32


@pytest.mark.parametrize("target", ["x86-64-v3", "armv8-a"])
def test_one_row_takes_the_streams_and_the_tiles_that_they_leave(target):
    rng = np.random.default_rng(0)
    w = rng.integers(-8, 8, (16 * 10 + 5, 4101)).astype(np.float16)
    rows = [rng.integers(-8, 8, (count, w.shape[1])).astype(np.float32) for count in (1, 2, 0)]

    def build(x):
        return [lib.linear(x.reshape([x.shape[0], w.shape[1]]), lib.constant(x.b, w, F16).to(F32))]

    module = module_for(build, rows[:1], dynamic=True)
    generated, _ = pipeline.generate(module, pipeline.options_of(target, "f32"))
    assert sum("@strip." in text[:40] for text in generated.variants[0].definitions) == 2
    try:
        results = run_somewhere(generated, [("main", [x]) for x in rows])
    except Unavailable as lacking:
        pytest.skip(str(lacking))
    for x, (y,) in zip(rows, results, strict=True):
        np.testing.assert_array_equal(y, x @ w.T.astype(np.float32))
