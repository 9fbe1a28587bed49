"""Steps that put an op of a given name into a random program."""

from __future__ import annotations

import difflib
import random
from collections.abc import Sequence
from functools import partial

import numpy as np

from ircomp.errors import Error
from ircomp.frontends.mlir import read_contractions
from ircomp.ir import I64, Block, Value
from ircomp.ops import build
from ircomp.ops.rewrite import without_dead_ops
from ircomp.ops.scalar import SIGNATURES
from ircomp.testing import arithmetic, chains, edges, movement, named, state
from ircomp.testing.draft import Draft


def _with_sizes(d: Draft, x: Value) -> Value:
    """A dynamic vector with a number added that is computed from its length."""
    vector = d.sequence([d.extent(33)], 0, I64)
    size = build.convert(d, build.index_value(d, vector.shape[0] * d.pick([2, 3]) // 4 + 1), I64)
    d.results.append(
        build.elementwise(d, [vector], I64, lambda v: build.scalar(d, "arith.addi", v, size))
    )
    return x


def _with_indices(d: Draft, x: Value) -> Value:
    return arithmetic.argmax(d, x) if d.chance(50) else arithmetic.gather(d, x)


_STEPS: dict[str, chains.Step] = {
    **{name: partial(named.contraction, name=name) for name in read_contractions.NAMES},
    "linalg.generic": lambda d, x: d.pick(chains.STRAIGHT_STEPS)(d, x),
    "linalg.index": _with_indices,
    "linalg.fill": named.fill,
    "linalg.copy": named.copy,
    "linalg.elementwise": named.elementwise,
    "linalg.transpose": named.transpose,
    "linalg.broadcast": named.broadcast,
    "linalg.pack": movement.pack,
    "linalg.unpack": movement.unpack,
    "tensor.empty": arithmetic.elementwise,
    "tensor.dim": _with_sizes,
    "tensor.extract": arithmetic.gather,
    "tensor.insert": movement.insert,
    "tensor.from_elements": movement.from_elements,
    "tensor.extract_slice": movement.extract_slice,
    "tensor.insert_slice": movement.insert_slice,
    "tensor.pad": movement.pad,
    "tensor.concat": movement.concat,
    "tensor.collapse_shape": movement.reshape,
    "tensor.expand_shape": movement.reshape,
    "flow.tensor.reshape": movement.reshape,
    "util.optimization_barrier": movement.barrier,
    "util.global.load": state.accumulator,
    "util.global.store": state.accumulator,
    "affine.apply": _with_sizes,
    "arith.constant": arithmetic.normalization,
    "cf.assert": state.guard,
    "func.call": chains.call,
    "scf.for": chains.for_loop,
    "scf.if": chains.branch,
    "scf.while": chains.while_loop,
}
#: Ops that passes make, each with a step that leads to it.
_LATER_STEPS: dict[str, chains.Step] = {
    "flow.dispatch.region": chains.dispatches,
    "iree_encoding.set_encoding": arithmetic.contraction,
    "iree_encoding.unset_encoding": arithmetic.contraction,
}
NAMES = (*SIGNATURES, *_STEPS)
#: Ops that rewrites often take together. They are tried on a pass whose ops are not named.
THEMES = (
    ("linalg.transpose",),
    ("linalg.transpose", "linalg.matmul"),
    ("linalg.matmul",),
    ("linalg.conv_2d_nchw_fchw",),
    ("linalg.broadcast", "linalg.elementwise"),
    ("linalg.pack", "linalg.unpack"),
    ("tensor.pad",),
    ("tensor.concat",),
    ("tensor.extract_slice",),
    ("tensor.extract_slice", "tensor.insert_slice"),
    ("tensor.extract_slice", "tensor.pad"),
    ("tensor.extract_slice", "tensor.concat"),
    ("tensor.extract", "tensor.insert"),
    ("tensor.collapse_shape", "tensor.expand_shape"),
)


def checked(names: Sequence[str]) -> Sequence[str]:
    for name in names:
        if name not in (*NAMES, *_LATER_STEPS):
            near = difflib.get_close_matches(str(name), NAMES)
            hint = f"; did you mean {' or '.join(near)}?" if near else ""
            raise Error(f"no random program holds an op named {name!r}{hint}")
    return names


def most(name: str) -> int:
    """How many times a program may include the op."""
    return 5 if name in SIGNATURES else 2


def include(chain: chains.Chain, name: str, others: Sequence[str]) -> None:
    """Add an op of that name, so that one of the program's results depends on it."""
    d = chain.draft
    if name in SIGNATURES:
        scalars = [other for other in others if other in SIGNATURES]
        edges.on_edges(d, name, scalars)
        if d.chance(15):
            edges.on_numbers(d, name)
        if d.chance(25):
            chain.extend(partial(edges.on_tensor, name=name, wanted=scalars))
        return
    d.results.append(applied(chain, name))


def applied(chain: chains.Chain, name: str, step: chains.Step | None = None) -> Value:
    """A tensor that depends on a new op of that name, which takes the chain's last if it can."""
    d = chain.draft
    while True:
        start, results = len(d.ops), len(d.results)
        x = chain.extend(step or (_STEPS | _LATER_STEPS)[name])
        added = without_dead_ops(Block((), tuple(d.ops[start:]), (x, *d.results[results:])))
        if name in _LATER_STEPS or any(op.kind.name == name for op in added.walk()):
            return x
        # The step chose other ops, or cannot take this tensor.
        d.choose_with(random.Random(int(d.random.integers(np.iinfo(np.int32).max))).randrange)
        if d.chance(50):
            chain.restart()


def include_together(chain: chains.Chain, names: Sequence[str]) -> None:
    """Ops of these names as a rewrite looks for them: one on the other's result, or side by side
    and nearly alike. At times something stands between them, or also reads what is between."""
    d = chain.draft
    order = d.shuffled(names, 50)
    for _ in range(d.pick([0, 1, 1]) + (len(names) == 1)):
        order.insert(d.below(len(order) + 1), d.pick(names))
    for name in order:
        step = (_STEPS | _LATER_STEPS)[name]
        if d.chance(30):
            step = partial(chains.twice, step=step, side_by_side=d.chance(80))
        (d.results if d.chance(10) else chain.needed).append(applied(chain, name, step))
        if d.chance(12):
            chain.extend(d.pick([arithmetic.elementwise, arithmetic.cast, movement.transpose]))
