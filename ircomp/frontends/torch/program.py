"""An exported program as a module: the names of its inputs, outputs and dims, and its state."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from ircomp.errors import Error, Location, Unsupported
from ircomp.frontends.torch.composites import opening_composites
from ircomp.frontends.torch.decompositions import decomposed, unwrap_effects
from ircomp.frontends.torch.function import Interface, read_graph, traced_inputs
from ircomp.frontends.torch.sizes import expression
from ircomp.ir import Module

_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def _keys(tree: Any) -> list[str]:
    """The names of a container's parts: a mapping's keys, a record's fields, or else numbers."""
    context = getattr(tree.context, "_fields", tree.context)
    if isinstance(context, list | tuple):
        for keys in (context, *context[:1]):
            is_list = isinstance(keys, list | tuple) and len(keys) == tree.num_children
            if is_list and all(isinstance(key, str | int) for key in keys):
                return list(map(str, keys))
    return list(map(str, range(tree.num_children)))


def _leaf_names(tree: Any, name: str) -> Iterator[str]:
    if tree.is_leaf():
        yield name or "output"
    for key, child in zip(_keys(tree), tree.children()):
        prefix = name or ("output" if key.isdecimal() else "")
        yield from _leaf_names(child, f"{prefix}_{key}" if prefix else key)


def input_names(program: ExportedProgram) -> list[str]:
    """For each input that ``forward`` was given. Those inside a list or a dict are ``name_key``."""
    signature = program.module_call_graph[0].signature
    positional, named = signature.in_spec.children()
    count = positional.num_children
    names = (signature.forward_arg_names or [f"input_{n}" for n in range(count)])[:count]
    trees = zip([*positional.children(), *named.children()], [*names, *_keys(named)])
    return [name for tree in trees for name in _leaf_names(*tree)]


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


def _interface(original: ExportedProgram, program: ExportedProgram) -> Interface:
    inputs, outputs = program.graph_signature.input_specs, program.graph_signature.output_specs
    held = program.state_dict | program.constants
    given = [n for n, spec in enumerate(inputs) if spec.kind == InputKind.USER_INPUT]
    returned = [n for n, spec in enumerate(outputs) if spec.kind == OutputKind.USER_OUTPUT]
    names = dict(zip(given, input_names(original), strict=True))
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
        return f"L[{names[given[int(match[1])]]!r}]"

    return Interface(
        arguments={
            n: x for n, x in names.items() if not isinstance(inputs[n].arg, ConstantArgument)
        },
        weights={n: weight for n, weight in weights.items() if weight is not None},
        results={
            n: name
            for n, name in zip(returned, _leaf_names(original.call_spec.out_spec, ""), strict=True)
            if getattr(outputs[n].arg, "value", 0) is not None
        },
        state={
            spec.target: (positions[spec.target], n)
            for n, spec in enumerate(outputs)
            if spec.kind in _WRITES
        },
        dim_names=_dim_names(original),
        bounds=program.range_constraints,
        guards=[re.sub(r"L\['flat_args'\]\[(\d+)\]", flat_name, x) for x in original._guards_code],
    )


def read_program(original: ExportedProgram, file: str, dims: Mapping[str, int]) -> Module:
    try:
        with torch.autocast("cpu", enabled=False), opening_composites(original.graph_module):
            program = decomposed(original)
        unwrap_effects(program.graph_module)
        return read_graph(program.graph_module, _interface(original, program), file, dims)
    except Error as error:
        raise error.at(Location(file, 0, 0)) from None
