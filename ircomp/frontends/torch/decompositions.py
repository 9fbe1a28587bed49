"""Having PyTorch rewrite every op that has no reader in terms of others."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram, exported_program

from ircomp.errors import Unsupported
from ircomp.frontends.torch.files import reason_of
from ircomp.frontends.torch.readers import reader_of
from ircomp.frontends.torch.rewrites import REWRITES


def _table() -> dict[Any, Callable[..., Any]]:
    """Those to core ATen, and for the ops that these leave, any other that PyTorch has."""
    others = {
        op: rule
        for op, rule in decomposition_table.items()
        if op.namespace == "aten" and not op._schema.is_mutable
    }
    table = others | torch.export.default_decompositions().materialize() | REWRITES
    table.pop(torch.ops.aten.lift_fresh.default, None)  # The tracer makes constants of these.
    return {op: rule for op, rule in table.items() if not reader_of(op)}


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
        node.target, node.args, node.meta["val"] = op, tuple(args), None


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """It has no in-place ops either: what it writes to is among its outputs."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    ranges = mode.shape_env.var_to_range if mode and mode.shape_env else {}
    for size in [size for size in ranges if not size.is_Symbol]:
        del ranges[size]  # Loading a dim such as 2 * n leaves this, on which tracing then fails.
    try:
        with warnings.catch_warnings(action="ignore"):
            return program.run_decompositions(_table())
    except Exception as error:  # PyTorch has many kinds.
        raise Unsupported(f"PyTorch cannot decompose it: {reason_of(error)}") from error


@contextmanager
def decomposing() -> Iterator[dict[Any, Callable[..., Any]]]:
    """The table for a tracer, which would otherwise take composite ops such as linear apart."""
    composite, table = exported_program._split_decomp_table_to_cia_and_python_decomp(_table())
    kept = {op: rule for op, rule in composite.items() if reader_of(op)}
    with exported_program._override_composite_implicit_decomp(kept):
        yield table
