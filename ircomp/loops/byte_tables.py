"""A costly function from one byte to another, as a table of its 256 values.

In a quantized network each activation is one: dequantize, a few float ops, and quantize again.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ircomp.analysis.bodies import scalar_cost
from ircomp.interp.scalars import evaluate
from ircomp.ir import I8, Array
from ircomp.loops.nodes import Apply, Const, Node, Store, children_first
from ircomp.loops.work import Body
from ircomp.ops.scalar import Lookup
from ircomp.targets import Target

_BYTES = np.arange(256).astype(np.int8)


class _Tabulator:
    def __init__(self, target: Target) -> None:
        self.price = target.costs.scalars.byte_table
        #: For a node that depends on one byte alone: that byte, or None if it is a constant.
        self.source: dict[Node, Node | None] = {}
        self.values: dict[Node, Array] = {}
        #: The ops between each such node and its byte.
        self.ops: dict[Node, frozenset[Apply]] = {}
        self.new: dict[Node, Node] = {}

    def _follow(self, node: Node) -> None:
        operands = node.operands if isinstance(node, Apply) else ()
        sources = {self.source.get(operand, node) for operand in operands} - {None}
        if isinstance(node, Const):
            self.source[node], self.values[node], self.ops[node] = None, node.data, frozenset()
        elif isinstance(node, Apply) and len(sources) <= 1 and node not in sources:
            given = [self.values[operand] for operand in operands]
            self.source[node] = next(iter(sources), None)
            self.values[node] = evaluate(node.kind, [x.type for x in operands], given)
            own = frozenset([node] if sources else [])
            self.ops[node] = own.union(*(self.ops[operand] for operand in operands))
        elif node.type is I8:
            self.source[node] = node
            self.values[node] = _BYTES
            self.ops[node] = frozenset()

    def add(self, node: Node) -> None:
        self._follow(node)
        source, cost = self.source.get(node), 0
        if source and node.type is I8:
            cost = sum(scalar_cost(op.kind.op) for op in self.ops[node])
        if source and cost > self.price:
            table = Lookup(table=tuple(self.values[node].tolist()))
            self.new[node] = Apply(I8, table, (self.new.get(source, source),))
        elif isinstance(node, Apply) and not self.new.keys().isdisjoint(node.operands):
            self.new[node] = replace(
                node, operands=tuple(self.new.get(x, x) for x in node.operands)
            )


def with_tables(body: Body, target: Target) -> Body:
    """The same stores, with tables where the target has a shuffle to look them up with."""
    nodes = children_first(*(x.value for x in body if isinstance(x, Store)))
    if target.features.isdisjoint(("ssse3", "neon")) or sum(x.type is I8 for x in nodes) < 2:
        return body
    tabulator = _Tabulator(target)
    for node in nodes:
        tabulator.add(node)
    new = tabulator.new
    return [
        replace(x, value=new.get(x.value, x.value)) if isinstance(x, Store) else x for x in body
    ]
