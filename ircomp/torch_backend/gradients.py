"""A graph runs without autograd. Its results can be used, but not differentiated.

The transforms of ``torch.func`` inside it do differentiate: they are traced to ordinary ops.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._C import _functorch, _set_grad_enabled
from torch.autograd import forward_ad, grad_mode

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


class _Written(_NoGradient):
    """Stands for the graph's write in the history of an input."""

    @staticmethod
    def forward(context: Any, x: Any, *sources: torch.Tensor) -> Any:
        context.mark_dirty(x)
        return x


def _needs_gradient(node: Any) -> bool:
    traced = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return isinstance(traced, torch.Tensor) and traced.requires_grad


def _confine_autograd(module: fx.GraphModule) -> bool | None:
    """Leave autograd off, except inside a transform such as ``torch.func.grad``.

    Returns the mode that the graph used to end in, if it set any.
    """
    graph = module.graph
    last = None
    depth = 0
    for node in list(graph.nodes):
        if node.target is _set_grad_enabled:
            last = node.args[0]
            if not depth:
                graph.erase_node(node)
        elif node.target is _functorch._grad_increment_nesting:
            depth += 1
            with graph.inserting_after(node):  # Dynamo records only changes of the mode.
                is_enabled = torch.is_grad_enabled() if last is None else last
                graph.call_function(_set_grad_enabled, (is_enabled,))
        elif node.target is _functorch._grad_decrement_nesting:
            depth -= 1
            if not depth:
                with graph.inserting_after(node):
                    graph.call_function(_set_grad_enabled, (False,))
    module.recompile()
    return last


def writing_in_inference_mode(
    module: fx.GraphModule, compiled: Callable[..., Sequence[Any]]
) -> Callable[..., Sequence[Any]]:
    """A graph's writes to its inputs are made after it, when its own inference mode has ended. But
    a tensor from that mode can be written only in it."""
    if not module.graph.find_nodes(op="call_function", target=grad_mode._enter_inference_mode):
        return compiled

    def run(*inputs: Any) -> Sequence[Any]:
        if not any(isinstance(x, torch.Tensor) and x.is_inference() for x in inputs):
            return compiled(*inputs)
        with torch.inference_mode():
            return compiled(*inputs)

    return run


def _has_tangent(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None


def without_gradients(
    module: fx.GraphModule, compile: Callable[[], Callable[..., Sequence[Any]]]
) -> Callable[..., Any]:
    tracked = list(map(_needs_gradient, module.graph.find_nodes(op="placeholder")))
    needs = list(map(_needs_gradient, module.graph.output_node().args[0]))
    last_mode = _confine_autograd(module)
    with torch.no_grad():
        compiled = compile()

    def run(*inputs: Any) -> Sequence[Any]:
        if forward_ad._current_level >= 0:
            require(not any(map(_has_tangent, inputs)), _MESSAGE)
        if torch.is_grad_enabled() or any(needs):
            results = _recorded(compiled, inputs, tracked, needs)
        else:
            results = compiled(*inputs)
        if last_mode is not None:
            torch.set_grad_enabled(last_mode)
        return results

    return run


def _recorded(
    compiled: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    tracked: Sequence[bool],
    needs: Sequence[bool],
) -> Sequence[Any]:
    """Call it, and give all that would have had a history one that refuses ``backward()``."""
    sources = list(itertools.compress(inputs, tracked))
    # A leaf that requires a gradient can have been written only without autograd.
    watched = [(x, x._version) for x in sources if not (x.requires_grad and x.is_leaf)]
    with torch.no_grad():
        results = compiled(*inputs)
    written = [x for x, version in watched if x._version != version]
    if not any(x.requires_grad for x in sources):
        sources.append(torch.empty(0, requires_grad=True))
    with torch.enable_grad():
        for x in written:
            _Written.apply(x, *(source for source in sources if source is not x))
        return [
            _NoGradient.apply([x], *sources) if is_needed else x
            for x, is_needed in zip(results, needs)
        ]
