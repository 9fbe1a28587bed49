"""Results that share memory with an input or with each other, and the layouts of tensors.

Compiled code returns new tensors. PyTorch takes such views after it has run, which moves no data.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from ircomp.frontends.torch.read_strided import viewed


def memory_order(traced: Any) -> list[int] | None:
    """The axes from the widest stride to the narrowest, unless that is their own order."""
    if not isinstance(traced, torch.Tensor):
        return None
    sizes, strides = ([*map(optimization_hint, x)] for x in (traced.shape, traced.stride()))
    movable = [axis for axis, n in enumerate(sizes) if n != 1 and strides[axis]]
    moved = dict(zip(movable, sorted(movable, key=lambda axis: -strides[axis])))
    order = [moved.get(axis, axis) for axis in range(len(sizes))]
    return None if order == sorted(order) else order


class Views:
    def __init__(self, graph: fx.Graph) -> None:
        """Afterwards, the graph returns only what has to be computed."""
        self._inputs = graph.find_nodes(op="placeholder")
        self._outputs = list(graph.output_node().args[0])
        returned = [x for x in self._outputs if isinstance(x, fx.Node)]
        chains = list(map(viewed, returned))
        counts = Counter(chain[-1] for chain in chains)
        shared = (c for c in chains if c[-1].op == "placeholder" or counts[c[-1]] > 1)
        views = {node for chain in shared for node in chain[:-1]}
        self._views = [node for node in graph.nodes if node in views]
        needed = [*returned, *(x for node in self._views for x in node.all_input_nodes)]
        self.computed = [
            x for x in dict.fromkeys(needed) if x not in views and x.op != "placeholder"
        ]
        graph.output_node().args = (tuple(self.computed),)

    def outputs(self, inputs: Sequence[Any], computed: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._inputs, inputs)) | dict(zip(self.computed, computed))
        for node in self._views:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return [values[x] if isinstance(x, fx.Node) else x for x in self._outputs]
