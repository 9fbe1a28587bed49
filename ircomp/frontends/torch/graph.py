"""Reading a graph of functional ATen ops, node by node."""

from __future__ import annotations

import inspect
import itertools
import operator
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from ircomp.errors import Error, Location, Unsupported
from ircomp.frontends.torch import tensors
from ircomp.frontends.torch.readers import Node, Reader, name_of, reader_of
from ircomp.frontends.torch.sizes import Symbols
from ircomp.ir.core import printable_name
from ircomp.lib import Tensor
from ircomp.lib.folding import FoldingBuilder
from ircomp.ops.builder import require

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
#: Keyword arguments that say how a result is stored, or what the node's type says anyway.
_IMMATERIAL = (
    "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit",
    "sparse_grad", "stable", "out_int32",
)  # fmt: skip


def source_line(meta: Mapping[str, Any]) -> str:
    """The innermost place outside PyTorch that a node comes from, if there is one."""
    frames = _FRAME.findall(meta.get("stack_trace") or "")
    own = [
        x for x in frames if not x[0].startswith(_TORCH_FOLDER) and "-packages/torch/" not in x[0]
    ]
    return ":".join((own or frames)[-1]) if frames else ""


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            yield from (node for node in inner.graph.nodes if node.op == "call_function")


def draws_random_numbers(module: fx.GraphModule) -> bool:
    return any(name_of(node.target).startswith("aten.rand") for node in _nodes(module))


def refuse(uses: Sequence[tuple[str, str]]) -> None:
    """Each use is an op's name and a place."""
    counts = Counter(name for name, _ in uses)
    first = dict(reversed(uses))
    lines = [
        f"\n  {name}: {counts[name]} of them, first at {first[name]}" for name in sorted(counts)
    ]
    if uses:
        raise Unsupported(f"these ops are not supported:{''.join(lines)}")


def survey(module: fx.GraphModule) -> None:
    """Refuse a model with all its unsupported ops."""
    uses = [
        (
            name_of(node.meta.get("original_aten") or node.target),
            source_line(node.meta) or node.name,
        )
        for node in _nodes(module)
        if node.target is not operator.getitem and not reader_of(node.target)
    ]
    refuse(uses)


@cache
def _parameters(reader: Reader) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(reader).parameters


def _arguments(
    op: Any, reader: Reader, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    if not isinstance(op, torch._ops.OpOverload):
        return list(args), dict(kwargs)
    positional, named = list(args), {}
    for declared in op._schema.arguments[len(args) :]:
        name = declared.name
        value = kwargs.get(declared.name, declared.default_value)
        if not declared.kwarg_only:
            positional.append(value)
        elif name in _parameters(reader):
            named[name] = value
        elif name not in _IMMATERIAL:
            require(value == declared.default_value, f"its argument {name} is not supported")
    return positional, named


class GraphReader:
    def __init__(self, file: str) -> None:
        self.b = FoldingBuilder()
        self.file = file
        self.symbols = Symbols()
        self.numbers = itertools.count(1)

    def graph(self, module: fx.GraphModule, *inputs: Any) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node, given in values.items():
            if isinstance(given, Tensor) and given.data is not None and not given.value.name:
                given.value.name = printable_name(node.name)
        outer = self.b.location, self.symbols
        self.symbols = Symbols(self.symbols.known)  # Those that a branch finds end with it.
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(held, torch.Tensor)
                values[node] = (
                    tensors.constant(self.b, held) if is_tensor else partial(self.graph, held)
                )
            elif node.op == "call_function":
                values[node] = self._located(node, values)
        self.b.location, self.symbols = outer
        outputs = fx.map_arg(module.graph.output_node().args[0], values.__getitem__)
        return list(outputs) if isinstance(outputs, Sequence) else [outputs]

    def _located(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        if node.target is not operator.getitem:
            op = name_of(node.target).removesuffix(".default")
            place = source_line(node.meta) or self.file
            self.b.location = Location(place, next(self.numbers), 0, node=f"{op} {node.name!r}")
        try:
            result = self._node(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
        except Error as error:
            raise Unsupported(error.message, error.location or self.b.location) from None
        except Exception as error:
            error.add_note(f"This is a fault of ircomp, which was reading {self.b.location}")
            raise
        if isinstance(result, Tensor) and not result.value.name:
            result.value.name = printable_name(node.name)
        return result

    def _node(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if node.target is operator.getitem:
            results, number = args
            result = results[number] if number < len(results) else None
            require(result is not None or not node.users, f"result {number} is not supported")
            return result
        reader = reader_of(node.target)
        assert reader
        positional, named = _arguments(node.target, reader, args, kwargs)
        if "node" in _parameters(reader):
            named["node"] = Node(self.b, self.symbols, node)
        return self._as_traced(reader(*positional, **named), node.meta.get("val"))

    def _as_traced(self, result: Any, traced: Any) -> Any:
        """With the type and the extents that PyTorch gives it."""
        if isinstance(traced, list | tuple):
            results = [result] if isinstance(result, Tensor) else result
            return list(map(self._as_traced, results, traced))
        if result is None or not isinstance(traced, torch.Tensor):
            return result
        result = tensors.converted(result, *tensors.element_type(traced.dtype))
        if not traced.dim():
            return result.reshape([])
        return self.symbols.pinned(result, traced.shape, "a size is not as it was traced")
