"""Numbers, assertions, branches and loops. A subgraph is a function from inputs to outputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from ircomp import lib
from ircomp.frontends.torch.arithmetic import FUNCTIONS
from ircomp.frontends.torch.numbers import Number, term
from ircomp.frontends.torch.readers import READERS, Node, name_of, reads
from ircomp.ir import F64, I1, I64, Requirement, Size, index
from ircomp.lib import Tensor, Term, dynamic_control
from ircomp.ops import build
from ircomp.ops.control import Assert

Subgraph: TypeAlias = Callable[..., list[Any]]


def _arithmetic(name: str, *operands: Any, node: Node) -> Number:
    is_listed = isinstance(operands[0], list | tuple)
    return FUNCTIONS[name](node.b, *(operands[0] if is_listed else operands))


for _name in FUNCTIONS:
    for _home in (operator, math, torch):
        if hasattr(_home, _name) and (_home is not torch or "sym_" in _name):
            READERS[name_of(getattr(_home, _name))] = partial(_arithmetic, _name)
READERS[name_of(round)] = partial(_arithmetic, "round")

READERS["sym_size.int"] = lambda x, axis: x.shape[axis]
READERS["sym_numel"] = lambda x: index.product(x.shape)
READERS["sym_stride.int"] = READERS["sym_storage_offset"] = lambda *_, node: node.size(
    node.fx.meta["val"]
)


@reads("_local_scalar_dense")
def item(x: Tensor) -> Number:
    value = lib.scalars_of(x.reshape([]))[0]
    if x.element.kind == "float":
        return value.cast(F64)
    return value if x.element is I1 else lib.size_of(value.cast(I64))


def _condition(x: Tensor | Number, node: Node) -> Term:
    return term(node.b, x.reshape([]).at() if isinstance(x, Tensor) else x, I1)


@reads("_assert_scalar", "_assert_async")
def check(holds: Tensor | Number, message: str = "an assertion failed", *, node: Node) -> None:
    node.b.add(Assert(message), [_condition(holds, node).value])


@reads("sym_constrain_range", "sym_constrain_range_for_size")
def check_range(size: Size, *, min: int | None, max: int | None, node: Node) -> None:
    if min is not None:
        build.check(node.b, Requirement.at_most(min, size, "a size is too small"))
    if max is not None:
        build.check(node.b, Requirement.at_most(size, max, "a size is too large"))


# Tracing has checked the types, and the strides do not matter.
READERS["_assert_tensor_metadata"] = lambda *_: None


@reads("higher_order.cond")
def branch(
    test: Tensor | Number, yes: Subgraph, no: Subgraph, operands: Sequence[Any], *, node: Node
) -> list[Tensor]:
    return dynamic_control.either(
        _condition(test, node), partial(yes, *operands), partial(no, *operands)
    )


@reads("higher_order.while_loop")
def while_loop(
    test: Subgraph, body: Subgraph, first: Sequence[Any], others: Sequence[Any], *, node: Node
) -> list[Any]:
    def carried(values: Sequence[Any]) -> list[Tensor | Term]:
        return [x if isinstance(x, Tensor) else term(node.b, x, I64) for x in values]

    def given(values: Sequence[Tensor | Term]) -> list[Tensor | Size]:
        return [x if isinstance(x, Tensor) else lib.size_of(x) for x in values]

    return given(
        lib.repeat_while(
            lambda *x: _condition(test(*given(x), *others)[0], node),
            carried(first),
            lambda *x: carried(body(*given(x), *others)),
        )
    )


@reads("higher_order.scan")
def scan(
    body: Subgraph, first: Sequence[Tensor], stacks: Sequence[Tensor], others: Sequence[Any], *,
    node: Node,
) -> list[Tensor]:  # fmt: skip
    always = term(node.b, True, I1)

    def step(i: Term, *carried: Tensor) -> tuple[Term, list[Tensor]]:
        items = (x.slice(0, i.value.size, 1).reshape(x.shape[1:]) for x in stacks)
        return always, body(*carried, *items, *others)

    return dynamic_control.stacking_loop(stacks[0].shape[0], always, first, step)


READERS["higher_order.map_impl"] = lambda body, stacks, others, *, node: scan(
    body, [], stacks, others, node=node
)
