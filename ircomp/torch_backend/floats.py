"""Python's floats that change between calls. PyTorch moves the arithmetic on them into tensors,
but only after it has decomposed the graph."""

from __future__ import annotations

from contextlib import AbstractContextManager
from unittest import mock

import torch
from torch import fx
from torch.utils._sympy.reference import TensorReferenceAnalysis

aten = torch.ops.aten


def core_ops_for_floats() -> AbstractContextManager[object]:
    """For ``/`` it would take an op that has no reader, and for ``%`` it has none."""
    return mock.patch.multiple(
        TensorReferenceAnalysis,
        create=True,
        truediv=aten.div.Tensor,
        python_mod=aten.remainder.Tensor,
        square=lambda x: aten.mul.Tensor(x, x),
    )


def replace_reshapes(graph: fx.Graph) -> None:
    """It also reshapes the operand of ``item()``."""
    for node in graph.find_nodes(op="call_function", target=aten.reshape.default):
        node.target = aten.view.default
