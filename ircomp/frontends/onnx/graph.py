"""Reading graphs node by node: by a node's reader, or else by its function body."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import field, replace
from functools import cache, partial
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    helper,
)
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from ircomp.errors import Error, Location, Unsupported
from ircomp.frontends.onnx.files import ModelFiles, as_text, read_tensor, type_code
from ircomp.frontends.onnx.readers import READERS, Item, Node, Reader, Subgraph
from ircomp.frontends.onnx.strings import Vocabulary, check_takes, with_strings
from ircomp.frontends.onnx.survey import (
    MAX_NODES,
    Opsets,
    describe,
    full_name,
    has_body,
    in_order,
    last_nodes,
    local_functions,
    opset_for,
    opsets_of,
    parameters_of,
    schema_of,
    subgraphs,
    unread_part,
)
from ircomp.frontends.onnx.validity import check_against_schema, check_call, check_without_schema
from ircomp.ir import BF16, F16, F32
from ircomp.ir.core import printable_name
from ircomp.lib.folding import FoldingBuilder
from ircomp.lib.sequences import Pile
from ircomp.lib.tensor import Tensor, is_listed, listed
from ircomp.ops.builder import require
from ircomp.records import record

#: Larger nodes hold weights or subgraphs, and are not worth comparing.
_SMALL_NODE_BYTES = 1024


@record()
class Scope:
    opsets: Opsets
    values: ChainMap[str, Item] = field(default_factory=ChainMap)
    #: Within a function: the attributes of its caller.
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    #: Within the body of a standard op, whose nodes the user has never seen.
    is_hidden: bool = False
    #: Whether only a few nodes depend on what is being read.
    is_near_end: bool = True

    def __getitem__(self, name: str) -> Item:
        try:
            return self.values[name] if name else None
        except KeyError:
            raise Error(f"nothing defines {as_text(name)!r}") from None

    def define(self, name: str, item: Item) -> None:
        self.values[name] = item
        if isinstance(item, Tensor) and not (self.is_hidden or item.value.name):
            item.value.name = printable_name(as_text(name))


class GraphReader:
    def __init__(self, model: ModelProto, file: str, files: ModelFiles | None) -> None:
        self.b = FoldingBuilder()
        self.file = file
        self.files = files
        self.functions = local_functions(model)
        self.numbers = itertools.count(1)
        self.vocabulary = Vocabulary()

    def graph(self, graph: GraphProto, outer: Scope, *inputs: Item) -> list[Item]:
        scope = replace(outer, values=outer.values.new_child())
        declared = real_inputs(graph)
        require(len(inputs) == len(declared), f"expected a graph with {len(inputs)} inputs")
        scope.values.update(zip((value.name for value in declared), inputs))
        for tensor in graph.initializer:
            scope.define(tensor.name, self._tensor(tensor))
        for sparse in graph.sparse_initializer:
            scope.define(sparse.values.name, read_tensor(self.b, sparse, self.files))
        self._nodes(graph.node, scope)
        return [scope[value.name] for value in graph.output]

    def _tensor(self, tensor: Any) -> Tensor:
        if isinstance(tensor, TensorProto) and tensor.data_type == TensorProto.STRING:
            return self.vocabulary.constant(self.b, map(as_text, tensor.string_data), tensor.dims)
        return read_tensor(self.b, tensor, self.files)

    def _nodes(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        outer, nodes = self.b.location, in_order(nodes)
        last = last_nodes(nodes)
        inner = replace(scope, is_near_end=False)
        # Exporters write the same constants and the same arithmetic on sizes again and again.
        lists: dict[Hashable, Sequence[Item]] = {}
        for place, node in enumerate(nodes):
            number = next(self.numbers)
            if not scope.is_hidden:
                self.b.location = Location(self.file, number, 0, node=describe(node))
            try:
                if number > MAX_NODES:
                    raise Error(f"a model may expand to at most {MAX_NODES} nodes")
                inputs = [scope[name] for name in node.input]
                key = _list_key(node, inputs)
                if (results := lists.get(key)) is None:
                    bound = _with_attributes(node, scope.attributes)
                    start = len(self.b.ops)
                    results = self._node(bound, inputs, scope if place in last else inner)
                    is_pure = not any(op.has_effect for op in self.b.ops[start:])
                    if key and is_pure and _are_listed(results):
                        lists[key] = results
                if any(node.output[len(results) :]):
                    raise Unsupported(f"output {len(results)} is not supported")
            except Error as error:
                raise error.at(self.b.location) from error.__cause__
            except MemoryError:
                raise
            except Exception as error:
                message = f"a fault of ircomp, please report it: its reader raised {error!r}"
                raise Error(message, self.b.location) from error
            for name, result in zip(node.output, results):
                scope.define(name, result)
        self.b.location = outer

    def _node(self, node: NodeProto, inputs: Sequence[Item], scope: Scope) -> Sequence[Item]:
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, function.attribute_proto, node, inputs, scope)
        name = full_name(node)
        opset = opset_for(node, scope.opsets)
        reader = READERS.get(name)
        schema = schema_of(name, opset)
        check_takes(name, inputs)
        if schema:
            check_against_schema(node, inputs, schema)
        elif reader:
            check_without_schema(node, inputs, reader)
        defaults = _default_attributes(schema) if schema else []
        unread = unread_part(node, reader, schema) if reader else "it"
        if reader and not unread:
            found = self._by_reader(reader, defaults, node, inputs, scope)
            if found is not NotImplemented:
                results = self._worked_out(found if isinstance(found, tuple) else (found,), inputs)
                return with_strings(name, inputs, results)
        if not has_body(schema):
            raise Unsupported(f"{name} is not supported: there is no reader for {unread}")
        for attribute in node.attribute:
            given = as_text(attribute.name)
            require(
                given in schema.attributes or given.startswith("_"),
                f"it has no attribute {given!r}",
            )
        # The body is one op, so it rounds once. A subgraph, though, expects the types as given.
        wide = inputs if any(subgraphs(node)) else [_widened(x) for x in inputs]
        body = _function_body(schema, opset, node, wide)
        results = self._call(body, defaults, node, wide, replace(scope, is_hidden=True))
        return results if wide == inputs else _narrowed(results, inputs, schema)

    def _call(
        self,
        function: FunctionProto,
        defaults: Sequence[AttributeProto],
        node: NodeProto,
        inputs: Sequence[Item],
        outer: Scope,
    ) -> list[Item]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        attributes = {attribute.name: attribute for attribute in (*defaults, *node.attribute)}
        opsets = {**outer.opsets, **opsets_of(function)}
        scope = Scope(opsets, ChainMap(values), attributes, outer.is_hidden, outer.is_near_end)
        self._nodes(function.node, scope)
        return [scope.values.get(name) for name in function.output]

    def _by_reader(
        self,
        reader: Reader,
        defaults: Sequence[AttributeProto],
        node: NodeProto,
        inputs: Sequence[Item],
        scope: Scope,
    ) -> Any:
        parameters, given = parameters_of(reader), list(inputs)
        named = {
            attribute.name: self._attribute(attribute, scope)
            for attribute in (*defaults, *node.attribute)
            if attribute.name in parameters
        }
        if "node" in parameters:
            outputs = [bool(name) for name in node.output]
            opset = scope.opsets.get("", 0)
            named["node"] = Node(self.b, opset, outputs, scope.is_near_end, self.vocabulary)
        while given and given[-1] is None:
            given.pop()
        check_call(reader, given, named)
        return reader(*given, **named)

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return as_text(value)
            case AttributeProto.STRINGS:
                return list(map(as_text, value))
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._tensor(value)
            case AttributeProto.GRAPH:
                return Subgraph(partial(self.graph, value, scope), _input_ranks(value))
        return value

    def _worked_out(self, results: Sequence[Item], inputs: Sequence[Item]) -> Sequence[Item]:
        """Arithmetic on short lists of constants and sizes is done now, element by element."""
        if not inputs or not _are_listed(inputs):
            return results
        return [listed(x) if type(x) is Tensor else x for x in results]


def real_inputs(graph: GraphProto) -> list[Any]:
    """Old files list their weights as inputs too."""
    constants = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in constants]


def _with_attributes(node: NodeProto, given: Mapping[str, AttributeProto]) -> NodeProto:
    """``node`` with the attributes of its function's caller that it refers to."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        if value := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            bound.attribute.append(value)
            bound.attribute[-1].name = attribute.name
    return bound


def _are_listed(items: Sequence[Item]) -> bool:
    return all(x is None or (isinstance(x, Tensor) and is_listed(x)) for x in items)


def _list_key(node: NodeProto, inputs: Sequence[Item]) -> Hashable:
    """Equal for small nodes that do the same to the same lists, and None for all others."""
    if not _are_listed(inputs) or node.ByteSize() > _SMALL_NODE_BYTES:
        return None
    attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
    outputs = tuple(map(bool, node.output))
    lists = tuple(
        (type(x).__name__, x.value, x.unsigned) if isinstance(x, Tensor) else None for x in inputs
    )
    return node.domain, node.op_type, node.overload, attributes, outputs, lists


def _input_ranks(graph: GraphProto) -> list[int]:
    return [len(value.type.tensor_type.shape.dim) for value in real_inputs(graph)]


@cache
def _default_attributes(schema: Any) -> list[AttributeProto]:
    return [entry.default_value for entry in schema.attributes.values() if entry.default_value.type]


def _widened(item: Item) -> Item:
    return item.to(F32) if isinstance(item, Tensor) and item.element in (F16, BF16) else item


def _narrowed(results: Sequence[Item], inputs: Sequence[Item], schema: Any) -> list[Item]:
    """Each result of f32 gets the type of the input that its schema ties it to, or of the first."""
    types = {
        formal.type_str: x.element
        for formal, x in zip(schema.inputs, inputs)
        if isinstance(x, Tensor)
    }
    first = next(iter(types.values()))
    return [
        y.to(types.get(formal.type_str, first)) if isinstance(y, Tensor) and y.element is F32 else y
        for formal, y in zip(schema.outputs, results)
    ]


def _type_of(item: Item) -> TypeProto:
    item = [item.example()] if isinstance(item, Pile) else item
    if isinstance(item, list):
        return helper.make_sequence_type_proto(_type_of(item[0] if item else None))
    if item is None:
        return TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in item.shape]
    return helper.make_tensor_type_proto(type_code(item.element, item.unsigned), shape)


def _function_body(
    schema: Any, opset: int, node: NodeProto, inputs: Sequence[Item]
) -> FunctionProto:
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((n for n in versions if n <= opset), default=min(versions))
    if schema.function_opset_versions:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [_type_of(item).SerializeToString() for item in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (InferenceError, ValidationError) as error:
            raise Error(f"ONNX rejects it: {error}") from None
    require(body, "ONNX does not define it for these inputs and attributes")
    function: FunctionProto = FunctionProto.FromString(body)
    return function
