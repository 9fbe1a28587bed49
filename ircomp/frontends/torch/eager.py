"""An exported program as PyTorch runs it, op by op, on the arguments that ircomp's function has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from ircomp.frontends.torch.exports import Export
from ircomp.frontends.torch.program import decomposed_for_reading
from ircomp.frontends.torch.tensors import array_of, tensor_of
from ircomp.ir import Array


def _array(x: object) -> Array:
    return array_of(x) if isinstance(x, torch.Tensor) else np.asarray(x)


def example_inputs(export: Export) -> dict[str, Array]:
    """Those that it was exported with, if they were kept."""
    leaves = pytree.tree_leaves(export.examples() or ())
    return {name: _array(x) for name, x in zip(export.inputs, leaves)}


def _inputs(program: ExportedProgram, arguments: Iterable[Array | None]) -> list[object]:
    held = program.state_dict | program.constants
    rest = iter(arguments)
    inputs = []
    for spec in program.graph_signature.input_specs:
        if spec.kind != InputKind.USER_INPUT:
            inputs.append(held.get(spec.target))
            continue
        given = next(rest)
        if given is None or isinstance(spec.arg, ConstantArgument):
            inputs.append(spec.arg.value)
        else:
            is_tensor = isinstance(spec.arg, TensorArgument)
            inputs.append(tensor_of(given.copy()) if is_tensor else given.item())
    return inputs


def run(export: Export, feeds: Mapping[str, Array]) -> list[Array]:
    """It may write to the program's buffers."""
    program = export.program
    inputs = _inputs(program, map(feeds.get, export.inputs))
    with torch.no_grad():
        outputs = zip(program.graph_signature.output_specs, program.graph_module(*inputs))
    return [
        _array(x) for spec, x in outputs if spec.kind == OutputKind.USER_OUTPUT and x is not None
    ]


def tensors_by_node(export: Export, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """For the graph that ircomp reads, which is the decomposed one."""
    program = decomposed_for_reading(export.program)
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*_inputs(program, map(feeds.get, export.inputs)))
    values = interpreter.env.items()
    return {node.name: array_of(x) for node, x in values if isinstance(x, torch.Tensor)}
