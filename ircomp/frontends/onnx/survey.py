"""A look at a whole model before any of it is read: what defines each op, and what is refused."""

from __future__ import annotations

import graphlib
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from ircomp.errors import Error, Unsupported
from ircomp.frontends.onnx.files import as_text
from ircomp.frontends.onnx.readers import ONLY_DEFAULTS, READERS, Reader
from ircomp.ops.builder import require

OLDEST_OPSET = 7
#: How deep subgraphs and functions may nest, and how many nodes there may be with calls expanded.
MAX_GRAPH_NESTING = 16
MAX_NODES = 200_000
#: A node is near the end of its graph if no more than this many depend on it.
_FEW_NODES = 16
#: The file does not say how large its blocks of channels are, so its weights have no one meaning.
_FOR_ONE_CPU = (
    "com.microsoft.nchwc, which ONNX Runtime writes for one CPU alone "
    "(use the original model, or save it at ORT_ENABLE_EXTENDED)"
)

Opsets: TypeAlias = Mapping[str, int]


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else as_text(name)


def full_name(node: NodeProto) -> str:
    return f"{_domain(node.domain)}.{as_text(node.op_type)}".removeprefix(".")


def describe(node: NodeProto) -> str:
    """A node without a name goes by its first output."""
    name = as_text(node.name or next(iter(node.output), ""))
    return f"{repr(as_text(node.op_type))[1:-1]} {name!r}"


def local_functions(model: ModelProto) -> dict[tuple[str, str, str], FunctionProto]:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


@cache
def schema_of(name: str, opset: int) -> Any:
    """None outside the standard's domains. ``opset`` is the version of the op's own domain."""
    domain, _, op = name.rpartition(".")
    is_standard = domain in ("", "ai.onnx.ml") and onnx.defs.has(op, opset, domain)
    return onnx.defs.get_schema(op, opset, domain) if is_standard else None


def opset_for(node: NodeProto, opsets: Opsets) -> int:
    return opsets.get(_domain(node.domain), 0)


@cache
def parameters_of(reader: Reader) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(reader).parameters


def has_body(schema: Any) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def used_names(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        local = {*(value.name for value in (*graph.input, *graph.initializer))}
        local.update(name for inner in graph.node for name in inner.output)
        used = (name for inner in graph.node for name in used_names(inner))
        yield from {*used, *(value.name for value in graph.output)} - local


def in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """Each node after those that it needs. Some tools save them in another order."""
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            require(makers.setdefault(name, number) == number, f"two nodes give {as_text(name)!r}")
    needs = [{makers[name] for name in used_names(node) if name in makers} for node in nodes]
    if all(max(needed, default=-1) < number for number, needed in enumerate(needs)):
        return nodes
    try:
        return [nodes[n] for n in graphlib.TopologicalSorter(dict(enumerate(needs))).static_order()]
    except graphlib.CycleError as cycle:
        raise Error(f"the graph has a cycle through {describe(nodes[cycle.args[1][0]])}") from None


def last_nodes(nodes: Sequence[NodeProto]) -> set[int]:
    """The places of the nodes on which only a few others depend. The nodes are in order."""
    users: dict[str, set[int]] = {}
    found = set()
    for place in reversed(range(len(nodes))):
        later = set[int]().union(*(users.get(name, ()) for name in nodes[place].output if name))
        if len(later) <= _FEW_NODES:
            found.add(place)
        shown = {place, *itertools.islice(later, _FEW_NODES)}  # Enough to tell that there are many.
        for name in used_names(nodes[place]):
            users.setdefault(name, set()).update(shown)
    return found


def unread_part(node: NodeProto, reader: Reader, schema: Any) -> str:
    """An attribute or an input that ``reader`` has no parameter for, if there is one."""
    parameters = parameters_of(reader)
    for attribute in node.attribute:
        if attribute.name in parameters or as_text(attribute.name).startswith("_"):
            continue
        if not _is_default(attribute, full_name(node), schema):
            return f"its attribute {as_text(attribute.name)!r}"
    extra = range(_most_inputs(reader), len(node.input))
    return next((f"its input {n}" for n in extra if node.input[n]), "")


@cache
def _most_inputs(reader: Reader) -> int:
    kinds = [parameter.kind for parameter in parameters_of(reader).values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return sys.maxsize
    return len(kinds) - kinds.count(inspect.Parameter.KEYWORD_ONLY)


def _is_default(attribute: AttributeProto, op: str, schema: Any) -> bool:
    """An attribute of a function's caller is looked at once it is known."""
    if declared := schema and schema.attributes.get(attribute.name):
        default = helper.get_attribute_value(declared.default_value)
    else:
        default = ONLY_DEFAULTS.get(op, {}).get(attribute.name)
    if default is None:
        return False
    return bool(attribute.ref_attr_name or helper.get_attribute_value(attribute) == default)


def _refusal(node: NodeProto, opsets: Opsets) -> str:
    name, opset = full_name(node), opset_for(node, opsets)
    schema = schema_of(name, opset)
    reader = READERS.get(name)
    oldest = None if _domain(node.domain) else schema_of(name, OLDEST_OPSET)
    if oldest and oldest.since_version > opset:
        return f"{name} of opset {opset} (the oldest that is supported is {OLDEST_OPSET})"
    if has_body(schema):
        return ""
    if node.domain == "com.microsoft.nchwc":
        return _FOR_ONE_CPU
    if node.domain == "ai.onnx.ml" and not schema:
        return f"{name} of opset {opset}"
    if not reader:
        return name
    unread = unread_part(node, reader, schema)
    return f"{name} with {unread}" if unread else ""


def survey(model: ModelProto) -> None:
    """Refuse a model that is too large or nests too deeply, or with all its unsupported ops."""
    functions = local_functions(model)
    refused = dict[str, list[NodeProto]]()
    too_deep = f"subgraphs and functions may nest at most {MAX_GRAPH_NESTING} deep"

    @cache
    def called(key: tuple[str, str, str], depth: int) -> int:
        function = functions[key]
        return count(function.node, opsets_of(model) | opsets_of(function), depth)

    def count(nodes: Sequence[NodeProto], opsets: Opsets, depth: int) -> int:
        require(depth <= MAX_GRAPH_NESTING, too_deep)
        total = len(nodes)
        for node in nodes:
            total += sum(count(graph.node, opsets, depth + 1) for graph in subgraphs(node))
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                total += called(key, depth + 1)
            elif reason := _refusal(node, opsets):
                refused.setdefault(reason, []).append(node)
        return total

    total = count(model.graph.node, opsets_of(model), 0)
    require(total <= MAX_NODES, f"a model may have at most {MAX_NODES} nodes, with calls expanded")
    lines = [
        f"\n  {repr(reason)[1:-1]}: {len(nodes)} of them, first {describe(nodes[0])}"
        for reason, nodes in sorted(refused.items())
    ]
    if refused:
        raise Unsupported(f"these ops are not supported:{''.join(lines)}")
    newest = onnx.defs.onnx_opset_version()
    require(
        opsets_of(model).get("", 0) <= newest,
        f"the onnx package knows opsets up to {newest} only: pip install --upgrade onnx",
    )
