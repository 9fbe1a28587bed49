"""Taking the nodes that look into strings and maps out of a model, for its caller to run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ircomp.errors import Error, Unsupported
from ircomp.frontends.onnx.files import as_text
from ircomp.frontends.onnx.graph import real_inputs
from ircomp.frontends.onnx.survey import describe, full_name, in_order, used_names
from ircomp.ops.builder import require
from ircomp.runtime.edge import MAP, STRINGS, Edge, Step
from ircomp.runtime.text_steps import LOOKING, STEPS


def holds_strings(value: ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == TensorProto.STRING)


def _kind(value: ValueInfoProto) -> str:
    if holds_strings(value):
        return STRINGS
    return MAP if value.type.HasField("map_type") else ""


def _shape(value: ValueInfoProto) -> list[int | None]:
    dims = value.type.tensor_type.shape.dim
    return [x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else None for x in dims]


def _plain(value: Any) -> Any:
    """An attribute or a constant, as JSON holds it."""
    if isinstance(value, TensorProto):
        if value.data_type == TensorProto.STRING:
            return np.reshape(
                np.array(_plain(list(value.string_data)), object), value.dims
            ).tolist()
        require(not value.external_data, "a constant for strings must be in the model's own file")
        return numpy_helper.to_array(value).tolist()
    if isinstance(value, list):
        return list(map(_plain, value))
    return as_text(value) if isinstance(value, bytes) else value


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {x.name: _plain(helper.get_attribute_value(x)) for x in node.attribute}


def _leading_to_text(nodes: Sequence[NodeProto]) -> Iterator[int]:
    """The places of the nodes that look into text, and of those that they need."""
    needed: set[str] = set()
    for place, node in reversed(list(enumerate(nodes))):
        if full_name(node) in LOOKING or not needed.isdisjoint(node.output):
            if full_name(node) not in (*STEPS, "Constant"):
                raise Unsupported(f"ops on text cannot take the result of {describe(node)}")
            needed.update(filter(None, node.input))
            yield place


def _sample(value: ValueInfoProto) -> Any:
    if _kind(value) == MAP:
        return {}
    return np.full([1 if n is None else n for n in _shape(value)], "a", object)


def _argument(name: str, sample: Any, maker: Step, inputs: Sequence[ValueInfoProto]) -> Any:
    """What a step gives has the rank and the type of its result for any one input."""
    if maker.op == "ai.onnx.ml.DictVectorizer":
        maps = [x.type.map_type for x in inputs if x.name == maker.inputs[0]]
        require(maps, f"the map of {name!r} must be an input of the model")
        code = maps[0].value_type.tensor_type.elem_type
        return helper.make_tensor_value_info(name, code, sample.shape)
    require(isinstance(sample, np.ndarray), f"{name!r} must be a tensor")
    code = helper.np_dtype_to_tensor_dtype(sample.dtype)
    return helper.make_tensor_value_info(name, code, [None] * sample.ndim)


def split_edge(model: ModelProto) -> tuple[ModelProto, Edge]:
    """The model without those nodes, whose results are inputs of it instead."""
    inputs = real_inputs(model.graph)
    edge = Edge(
        {as_text(x.name): _kind(x) for x in inputs},
        {as_text(x.name): _shape(x) for x in inputs if holds_strings(x)},
    )
    if not any(full_name(node) in LOOKING for node in model.graph.node):
        return model, edge
    nodes, rest = in_order(model.graph.node), ModelProto()
    moved = set(_leading_to_text(nodes))
    for place in sorted(moved):
        if full_name(node := nodes[place]) == "Constant":
            moved.remove(place)  # Compiled code may need it too.
            edge.constants |= zip(node.output, _attributes(node).values())
        else:
            edge.steps.append(
                Step(full_name(node), [*node.input], [*node.output], _attributes(node))
            )
    read = {name for step in edge.steps for name in step.inputs}
    edge.constants |= {x.name: _plain(x) for x in model.graph.initializer if x.name in read}
    if numeric := [name for name, kind in edge.inputs.items() if name in read and not kind]:
        raise Error(f"ops on text cannot depend on {numeric[0]!r}, which holds numbers")
    samples = edge.values({x.name: _sample(x) for x in inputs if _kind(x)})

    rest.CopyFrom(model)
    del rest.graph.node[:], rest.graph.input[:]
    rest.graph.node.extend(node for place, node in enumerate(nodes) if place not in moved)
    used = {name for node in rest.graph.node for name in used_names(node)}
    used.update(x.name for x in model.graph.output)
    rest.graph.input.extend(x for x in inputs if x.name in used or not _kind(x))
    for step in edge.steps:
        results = (name for name in step.outputs if name and name in used)
        rest.graph.input.extend(_argument(name, samples[name], step, inputs) for name in results)
    return rest, edge
