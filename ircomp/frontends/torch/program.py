"""An exported program as a module: its arguments, weights, dims and state."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from ircomp.errors import Error, Location, Unsupported
from ircomp.frontends.torch.composites import opening_composites
from ircomp.frontends.torch.decompositions import decomposed, unwrap_effects
from ircomp.frontends.torch.exports import Export
from ircomp.frontends.torch.function import Interface, read_graph, traced_inputs
from ircomp.frontends.torch.sizes import expression
from ircomp.ir import Module
from ircomp.ops.builder import require

_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def _dim_names(program: ExportedProgram) -> dict[Any, str]:
    """The names of ``torch.export.Dim``, which PyTorch does not save to a file."""
    tensors = (x for x in traced_inputs(program.graph_module) if isinstance(x, torch.Tensor))
    names = {}
    for size in (n for x in tensors for n in x.shape if isinstance(n, torch.SymInt)):
        known = size.node.shape_env
        for source in known.var_to_sources.get(size.node._expr, ()):
            if name := known.source_name_to_debug_name.get(source.name):
                names[expression(size)] = name
    return names


def _interface(original: Export, program: ExportedProgram) -> Interface:
    inputs, outputs = program.graph_signature.input_specs, program.graph_signature.output_specs
    held = program.state_dict | program.constants
    given = [n for n, spec in enumerate(inputs) if spec.kind == InputKind.USER_INPUT]
    returned = [n for n, spec in enumerate(outputs) if spec.kind == OutputKind.USER_OUTPUT]
    is_whole = (len(given), len(returned)) == (len(original.inputs), len(original.outputs))
    require(is_whole, "its graph has other inputs or outputs than its signature")
    names = dict(zip(given, original.inputs, strict=True))
    weights = {n: held.get(spec.target) for n, spec in enumerate(inputs) if n not in names}
    for n, weight in weights.items():
        if not isinstance(weight, torch.Tensor) and inputs[n].kind != InputKind.TOKEN:
            raise Unsupported(f"{inputs[n].target} must be a tensor")
    positions = {spec.target or spec.arg.name: n for n, spec in enumerate(inputs)}
    written = [spec.target for spec in outputs if spec.kind == OutputKind.USER_INPUT_MUTATION]
    if written:
        listed = ", ".join(repr(names.get(positions[name], name)) for name in written)
        raise Unsupported(
            f"the model writes to its argument {listed}: clone it, or make it a buffer"
        )

    def flat_name(match: re.Match[str]) -> str:
        require(int(match[1]) < len(given), f"a condition is about the unknown input {match[0]}")
        return f"L[{names[given[int(match[1])]]!r}]"

    return Interface(
        arguments={
            n: x for n, x in names.items() if not isinstance(inputs[n].arg, ConstantArgument)
        },
        weights={n: weight for n, weight in weights.items() if weight is not None},
        results={
            n: name
            for n, name in zip(returned, original.outputs, strict=True)
            if getattr(outputs[n].arg, "value", 0) is not None
        },
        state={
            spec.target: (positions[spec.target], n)
            for n, spec in enumerate(outputs)
            if spec.kind in _WRITES
        },
        dim_names=_dim_names(original.program),
        bounds=program.range_constraints,
        guards=[re.sub(r"L\['flat_args'\]\[(\d+)\]", flat_name, x) for x in original.guards],
    )


def decomposed_for_reading(original: ExportedProgram) -> ExportedProgram:
    with torch.autocast("cpu", enabled=False), opening_composites(original.graph_module):
        program = decomposed(original)
    unwrap_effects(program.graph_module)
    return program


def read_program(original: Export, file: str, dims: Mapping[str, int]) -> Module:
    try:
        program = decomposed_for_reading(original.program)
        return read_graph(program.graph_module, _interface(original, program), file, dims)
    except Error as error:
        raise error.at(Location(file, 0, 0)) from None
