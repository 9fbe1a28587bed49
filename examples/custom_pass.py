"""Two passes of one's own, and their fuzz tests.

ircomp check examples/dense.ir --after normalize=examples/custom_pass.py:fold_scale
pip install 'ircomp[fuzz]' pytest && pytest examples/custom_pass.py
"""

import numpy as np

from ircomp.rewrite import Tensor, constant, lib, matmul, order_of, rule, transposed, values_of


@rule(lambda x: transposed(transposed(x).named("inner")).named("outer"))
def merge_transposes(x: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
    """Two transposes are one, or none if they cancel."""
    return x.transpose([order_of(inner)[axis] for axis in order_of(outer)])


@rule(lambda x, w, scale: matmul(x, constant(w)) * constant(scale))
def fold_scale(x: Tensor, w: Tensor, scale: Tensor) -> Tensor | None:
    """A scale for each column of a product goes into the weights, while compiling."""
    is_by_column = all(extent == 1 for extent in scale.shape[:-1])
    size = abs(values_of(scale).astype(np.float64))
    # A scale of zero or infinity would move NaNs, and narrow floats would round differently.
    if is_by_column and w.element.name == "f32" and ((size > 0) & (size < np.inf)).all():
        return lib.matmul(x, w * scale)
    return None


def test_random_programs_keep_their_meaning(examples: int = 100) -> None:
    from ircomp.testing import fuzz_pass

    fuzz_pass(merge_transposes, examples=examples, seed=0)
    fuzz_pass(fold_scale, examples=examples, seed=0)
