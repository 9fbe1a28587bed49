"""A graph runs without autograd. Its results can be used, but not differentiated."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ircomp.errors import Error
from ircomp.ops.builder import require

_MESSAGE = (
    "ircomp is for inference, and computes no gradient: use torch.no_grad(), "
    "or train the model that torch.compile was given"
)


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, result: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        """The result comes in a list, so that autograd lets later code write to it."""
        return result[0].detach()

    @staticmethod
    def backward(context: Any, *_: Any) -> None:
        raise Error(_MESSAGE)


def _needs_gradient(node: Any) -> bool:
    traced = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return isinstance(traced, torch.Tensor) and traced.requires_grad


def _take_mode_switches(module: fx.GraphModule) -> list[bool]:
    """Remove what turns autograd on and off, and return the settings in order."""
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    settings = [node.args[0] for node in switches]
    for node in switches:
        module.graph.erase_node(node)
    module.recompile()
    return settings


def without_gradients(
    module: fx.GraphModule, compile: Callable[[], Callable[..., Sequence[Any]]]
) -> Callable[..., Any]:
    tracked = list(map(_needs_gradient, module.graph.find_nodes(op="placeholder")))
    needs = list(map(_needs_gradient, module.graph.output_node().args[0]))
    settings = _take_mode_switches(module)
    with torch.no_grad():
        compiled = compile()

    def run(*inputs: Any) -> Sequence[Any]:
        is_enabled = torch.is_grad_enabled()
        sources = list(itertools.compress(inputs, tracked)) if is_enabled or any(needs) else []
        versions = [x._version for x in sources]
        with torch.no_grad():
            results = compiled(*inputs)
        for x, version in zip(sources, versions):  # The write would be missing from its history.
            require(x._version == version or (x.requires_grad and x.is_leaf), _MESSAGE)
        if any(needs):
            sources = sources or [torch.empty(0, requires_grad=True)]
            with torch.enable_grad():
                results = [
                    _NoGradient.apply([x], *sources) if is_needed else x
                    for x, is_needed in zip(results, needs)
                ]
        if settings:
            torch.set_grad_enabled(settings[-1])
        return results

    return run
