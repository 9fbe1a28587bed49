"""From what a user gives, such as a path or a model, to the module that is compiled or run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ircomp import frontends
from ircomp.ir import Module
from ircomp.ir.data import Data, load
from ircomp.ops.scalar import Constant
from ircomp.passes.seed import with_seed
from ircomp.passes.state_pairs import with_state


def _constants(module: Module) -> Iterator[Data]:
    ops = (op for function in module.functions for op in function.body.walk())
    return (op.kind.source for op in ops if isinstance(op.kind, Constant))


def without_files(module: Module) -> Module:
    """``module`` with its weights in memory, for one that may outlive its files."""
    load(_constants(module))
    return module


def prepare(
    source: object, parameters: Any, state: Mapping[str, str] | None, seed: int | None
) -> Module:
    if isinstance(source, Module):
        # It may share memory with PyTorch's tensors, which may have changed since it was last used.
        for data in _constants(source):
            data.facts.clear()
    module = frontends.with_parameters(frontends.read(source), parameters)
    return with_seed(with_state(module, state), seed)
