"""Where the composite ops that have readers, such as linear and einsum, may not stay whole.

Autocast and differentiation act on the ops inside them, and a tracer that keeps them whole hides
those. Einsum would then stay in f32, and a derivative through it would be zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey
from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia
from torch.nn.attention import SDPBackend, sdpa_kernel

from ircomp.frontends.torch import foreach
from ircomp.frontends.torch.readers import reader_of
from ircomp.frontends.torch.rewrites import REWRITES

aten = torch.ops.aten

#: These have products inside, and no autocast rule of their own.
_CAST_INSIDE = aten.einsum.default, aten.gru.input, aten.rnn_relu.input, aten.rnn_tanh.input
_ENCODER_LAYER = aten._transformer_encoder_layer_fwd.default
_STARTS_OF_DERIVATIVES = ("_grad_increment_nesting", "_enter_dual_level", "enter_dual_level")


def _differentiates(module: fx.GraphModule) -> bool:
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule))
    names = (getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes)
    return any(name in _STARTS_OF_DERIVATIVES for name in names)


def _cast_lstm(
    parts: Callable[..., Any], x: torch.Tensor, state: Any, weights: Any, *rest: Any
) -> Any:
    """Without projections, PyTorch runs a fused kernel, all of whose operands are cast."""
    if state[0].shape[-1] != state[1].shape[-1] or x.dtype == torch.float64:
        return parts(x, state, weights, *rest)
    dtype = torch.get_autocast_dtype("cpu")
    state, weights = ([y.to(dtype) for y in listed] for listed in (state, weights))
    with torch.autocast("cpu", enabled=False):
        return aten.lstm.input(x.to(dtype), state, weights, *rest)


def _fill_diagonal(x: torch.Tensor, value: Any, wrap: bool = False) -> torch.Tensor:
    """PyTorch's own writes through as_strided, which it cannot trace on a view."""
    wraps = wrap and x.dim() == 2
    for start in range(0, x.shape[0], x.shape[1] + 1) if wraps else [0]:
        part = x[start:]
        while part.dim() > 1:
            part = part.diagonal()
        part.fill_(value)
    return x


@contextmanager
def traced_as(op: Any, key: DispatchKey, kernel: Callable[..., Any]) -> Iterator[None]:
    before = dict(op.py_kernels)
    op.py_kernels[key] = kernel
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(before)
        op._dispatch_cache.clear()


@contextmanager
def opening_composites(module: fx.GraphModule) -> Iterator[None]:
    """For the time in which ``module`` is decomposed."""
    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for op in _CAST_INSIDE:
            library.impl(op, _get_decomp_for_cia(op), "AutocastCPU")
        lstm = aten.lstm.input
        library.impl(lstm, partial(_cast_lstm, _get_decomp_for_cia(lstm)), "AutocastCPU")
        library.impl(_ENCODER_LAYER, REWRITES[_ENCODER_LAYER], "AutocastCPU")
        if _differentiates(module):
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # Its derivative is ordinary ops.
            for op in filter(reader_of, _collect_all_valid_cia_ops()):
                stack.enter_context(traced_as(op, DispatchKey.AutogradCPU, _get_decomp_for_cia(op)))
        for op, rule in {aten.fill_diagonal_.default: _fill_diagonal, **foreach.IN_PLACE}.items():
            stack.enter_context(traced_as(op, DispatchKey.CompositeImplicitAutograd, rule))
        yield
