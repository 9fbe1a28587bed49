"""An exported program with the names of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram
from torch.utils._pytree import TreeSpec


@dataclass(frozen=True, slots=True)
class Export:
    program: ExportedProgram
    #: For each input that ``forward`` was given, and each result. Those inside a list or a dict are
    #: ``name_key``.
    inputs: Sequence[str]
    outputs: Sequence[str]
    #: Conditions on the inputs' sizes, as Python's text.
    guards: Sequence[str]
    #: The inputs that it was exported with, in their containers, or None.
    examples: Callable[[], Any]


def _keys(tree: TreeSpec) -> list[str]:
    """The names of a container's parts: a mapping's keys, a record's fields, or else numbers."""
    context = getattr(tree.context, "_fields", tree.context)
    if isinstance(context, list | tuple):
        for keys in (context, *context[:1]):
            is_list = isinstance(keys, list | tuple) and len(keys) == tree.num_children
            if is_list and all(isinstance(key, str | int) for key in keys):
                return list(map(str, keys))
    return list(map(str, range(tree.num_children)))


def leaf_names(tree: TreeSpec, name: str = "") -> Iterator[str]:
    if tree.is_leaf():
        yield name or "output"
    for key, child in zip(_keys(tree), tree.children()):
        prefix = name or ("output" if key.isdecimal() else "")
        yield from leaf_names(child, f"{prefix}_{key}" if prefix else key)


def input_names(tree: TreeSpec, parameters: Sequence[str] | None) -> list[str]:
    positional, named = tree.children()
    count = positional.num_children
    names = (parameters or [f"input_{n}" for n in range(count)])[:count]
    trees = zip([*positional.children(), *named.children()], [*names, *_keys(named)])
    return [name for tree in trees for name in leaf_names(*tree)]


def export_of(program: ExportedProgram) -> Export:
    signature = program.module_call_graph[0].signature
    inputs = input_names(signature.in_spec, signature.forward_arg_names)
    outputs = list(leaf_names(signature.out_spec))
    return Export(program, inputs, outputs, program._guards_code, lambda: program.example_inputs)
