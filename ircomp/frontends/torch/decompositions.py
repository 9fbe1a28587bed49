"""Having PyTorch rewrite every op that has no reader in terms of others."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram, exported_program
from torch.utils._pytree import tree_map_only

from ircomp.errors import Unsupported
from ircomp.frontends.torch.composites import traced_as
from ircomp.frontends.torch.files import reason_of
from ircomp.frontends.torch.readers import reader_of
from ircomp.frontends.torch.rewrites import REWRITES

aten = torch.ops.aten

#: PyTorch's kernels for these compute in f32, while their rules would round after each step.
_ROUNDED_ONCE = {
    aten._softmax_backward_data,
    aten.binary_cross_entropy_with_logits,
    aten.fake_quantize_per_channel_affine,
    aten.fake_quantize_per_channel_affine_cachemask,
    aten.fake_quantize_per_tensor_affine,
    aten.fake_quantize_per_tensor_affine_cachemask,
    aten.nll_loss_forward,
    aten.nll_loss2d_forward,
    aten.round,
    aten.softshrink,
}


def _in_f32(rule: Callable[..., Any]) -> Callable[..., Any]:
    """The results get the type of the first operand, if that is a narrow float."""
    narrow = (torch.float16, torch.bfloat16)

    def widened(x: torch.Tensor) -> torch.Tensor:
        return x.float() if x.dtype in narrow else x

    def rounded_once(first: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(first, "dtype", None) not in narrow:
            return rule(first, *args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, widened, ((first, *args), kwargs))
        return tree_map_only(
            torch.Tensor,
            lambda x: x.to(first.dtype) if x.dtype == torch.float32 else x,
            rule(*args, **kwargs),
        )

    return rounded_once


@contextmanager
def _early_rules(table: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """PyTorch takes some ops apart by its own rule, before it looks at any table."""
    with ExitStack() as stack:
        for op, rule in table.items():
            is_ours = op in REWRITES or op.overloadpacket in _ROUNDED_ONCE
            if is_ours and DispatchKey.Autograd in op.py_kernels:
                stack.enter_context(traced_as(op, DispatchKey.Autograd, rule))
        yield


def _is_raised_here(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("ircomp.")


def _table() -> dict[Any, Callable[..., Any]]:
    """Those to core ATen, and for the ops that these leave, any other that PyTorch has."""
    others = {
        op: rule
        for op, rule in decomposition_table.items()
        if op.namespace == "aten" and not op._schema.is_mutable
    }
    table = others | torch.export.default_decompositions().materialize() | REWRITES
    table.pop(aten.lift_fresh.default, None)  # The tracer makes constants of these.
    return {
        op: _in_f32(rule) if op.overloadpacket in _ROUNDED_ONCE else rule
        for op, rule in table.items()
        if not reader_of(op)
    }


def unwrap_effects(module: fx.GraphModule) -> None:
    """PyTorch orders ops that have effects by passing a token. Here their own order is enough."""
    wrapper = torch.ops.higher_order.with_effects
    for node in module.graph.find_nodes(op="call_function", target=wrapper):
        token, op, *args = node.args
        if not reader_of(op):
            continue
        for part in list(node.users):
            part.replace_all_uses_with(token)
            module.graph.erase_node(part)
        node.target = op
        node.args = tuple(args)
        node.meta["val"] = None


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """It has no in-place ops either: what it writes to is among its outputs."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    ranges = mode.shape_env.var_to_range if mode and mode.shape_env else {}
    for size in [size for size in ranges if not size.is_Symbol]:
        del ranges[size]  # Loading a dim such as 2 * n leaves this, on which tracing then fails.
    table = _table()
    try:
        with warnings.catch_warnings(action="ignore"), _early_rules(table):
            return program.run_decompositions(table)
    except Exception as error:  # PyTorch has many kinds.
        if _is_raised_here(error):  # A fault of a rule is ircomp's own.
            raise
        raise Unsupported(f"PyTorch cannot decompose it: {reason_of(error)}") from error


@contextmanager
def decomposing() -> Iterator[dict[Any, Callable[..., Any]]]:
    """The table for a tracer, which would otherwise take composite ops such as linear apart."""
    composite, table = exported_program._split_decomp_table_to_cia_and_python_decomp(_table())
    kept = {op: rule for op, rule in composite.items() if reader_of(op)}
    with exported_program._override_composite_implicit_decomp(kept), _early_rules(table):
        yield table
