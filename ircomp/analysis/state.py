"""Which values have to do with the state that a function carries from call to call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ircomp.analysis.bodies import is_matrix_product
from ircomp.analysis.uses import outside_bodies
from ircomp.ir import Block, Module, Op, Value
from ircomp.ops.control import GlobalLoad, GlobalStore
from ircomp.ops.structured import Generic


def _sources(ops: Iterable[Op]) -> dict[Value, Sequence[Value]]:
    """What each value is directly computed from."""
    sources: dict[Value, Sequence[Value]] = {}
    for op in ops:
        if op.regions and not isinstance(op.kind, Generic):
            yielded = [value for block in op.regions for value in block.results]
            carried = [arg for block in op.regions for arg in block.args]
            sources |= dict.fromkeys([*op.results, *carried], (*op.operands, *yielded))
        else:
            sources |= dict.fromkeys(op.results, op.inputs)
    return sources


def _reachable(start: Iterable[Value], edges: Mapping[Value, Sequence[Value]]) -> set[Value]:
    found = set(start)
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def values_that_meet_state(body: Block) -> set[Value]:
    """What follows from state or from a product that goes into it, and all that is needed for that.

    State is a tensor in a global that ``body`` stores. In a decoder, the keys go into the cache,
    the logits follow from it, and the queries are needed for the logits.
    """
    ops = outside_bodies(body)
    stores = [op for op in ops if isinstance(op.kind, GlobalStore) and op.operands[0].is_tensor]
    if not stores:
        return set()
    sources = _sources(ops)
    users: dict[Value, list[Value]] = defaultdict(list)
    for value, operands in sources.items():
        for operand in operands:
            users[operand].append(value)
    names = {op.kind.symbol for op in stores if isinstance(op.kind, GlobalStore)}
    loaded = [
        op.result for op in ops if isinstance(op.kind, GlobalLoad) and op.kind.symbol in names
    ]
    stored = _reachable((op.operands[0] for op in stores), sources)
    products = [op.result for op in ops if is_matrix_product(op) and op.result in stored]
    return _reachable(_reachable([*loaded, *products], users), sources)


def handed_over(module: Module) -> set[str]:
    """The globals that one function stores and others only read, as with an encoder's keys."""
    updated = set[str]()
    for function in module.functions:
        ops = function.body.ops if module.globals else ()
        read = (value.kind for op in ops for value in op.inputs)
        loaded = {kind.symbol for kind in read if isinstance(kind, GlobalLoad)}
        updated |= loaded & {op.kind.symbol for op in ops if isinstance(op.kind, GlobalStore)}
    return set(module.globals) - updated
