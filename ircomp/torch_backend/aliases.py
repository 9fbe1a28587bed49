"""Inputs whose place in memory a graph depends on. Dynamo guards only their sizes and strides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.guards import install_guard
from torch._dynamo.source import ShapeEnvSource
from torch._guards import TracingContext


def _overlapping(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """Groups of positions."""
    by_storage = defaultdict(list)
    for n, x in enumerate(tensors):
        by_storage[x.untyped_storage()._cdata].append(n)
    return [
        [group[n] for n in sorted(found)]
        for group in by_storage.values()
        if len(group) > 1
        and (found := compute_overlapping_tensors([tensors[n] for n in group], symbolic=False))
    ]


def _overlaps(*tensors: torch.Tensor) -> list[Any]:
    """What PyTorch assumes when it rebuilds overlapping inputs as views of one tensor."""

    def place(x: torch.Tensor) -> tuple[Any, ...]:
        base = None if x._base is None else (x._base.shape, x._base.stride())
        return x.storage_offset(), x.untyped_storage().nbytes(), base

    return [{n: place(tensors[n]) for n in group} for group in _overlapping(tensors)]


def _offsets(*tensors: torch.Tensor) -> list[int]:
    return [x.storage_offset() for x in tensors]


def _may_name_an_offset(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    position = 4 if name.startswith("as_strided_scatter") else 3
    is_given = len(node.args) > position or "storage_offset" in node.kwargs
    return name.startswith("as_strided") and is_given


class Aliases:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self._names_offsets = any(map(_may_name_an_offset, module.graph.nodes))
        inputs = [
            (node._dynamo_source, x)
            for node, x in zip(module.graph.find_nodes(op="placeholder"), examples)
            if isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter)
            if x.layout == torch.strided and not node._dynamo_source.is_ephemeral()
        ]
        self._sources = [source for source, _ in inputs]
        self._tensors = [x for _, x in inputs]

    def with_whole_storages(self, examples: Sequence[Any]) -> list[Any]:
        """Overlapping views from inference mode have no base, so PyTorch passes their whole storage
        instead. It would trace one that ends with the last view."""
        context = TracingContext.get()
        replaced = {}
        for group in _overlapping(self._tensors):
            views = [self._tensors[n] for n in group]
            if any(x._base is not None or x.dtype != views[0].dtype for x in views):
                continue
            with context.fake_mode, torch.inference_mode(False), torch.no_grad():
                count = views[0].untyped_storage().nbytes() // views[0].itemsize
                whole = torch.empty(count, dtype=views[0].dtype, device=views[0].device)
                for x in views:
                    sizes = context.tensor_to_context[x]
                    own = context.fake_mode.from_tensor(
                        x, symbolic_context=sizes, source=sizes.tensor_source, trace=False
                    )
                    place = own.shape, own.stride(), own.storage_offset()
                    replaced[id(x)] = whole.as_strided(*place)
        return [replaced.get(id(x), x) for x in examples]

    def guard(self, writes_inputs: bool) -> None:
        """Have Dynamo trace again when they lie otherwise."""
        if writes_inputs and len(self._tensors) > 1:
            self._keep(_overlaps)
        if self._names_offsets:
            self._keep(_offsets)

    def _keep(self, fact: Callable[..., object]) -> None:
        code = [f"fact({', '.join(source.name for source in self._sources)}) == traced"]
        names = {"fact": fact, "traced": fact(*self._tensors)}

        def same_places(builder: Any, _guard: Any) -> None:
            known = torch._dynamo.guards._get_closure_vars()
            builder.add_python_lambda_leaf_guard_to_root(code, code, {**known, **names})

        install_guard(ShapeEnvSource().make_guard(same_places))
