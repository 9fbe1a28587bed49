"""All that needs the ``onnx`` package, and so runs only if the cache lacks the answer."""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, TensorShapeProto, TypeProto, ValueInfoProto

from ircomp.errors import Error, Location, Unsupported
from ircomp.frontends.onnx.edges import split_edge
from ircomp.frontends.onnx.files import ModelFiles, as_text, external_locations, parsed
from ircomp.frontends.onnx.model import metadata_of, read_model
from ircomp.frontends.onnx.survey import survey
from ircomp.ir import Module
from ircomp.onnxruntime import status
from ircomp.onnxruntime.edits import Edits
from ircomp.onnxruntime.elements import name_of

_NAMELESS = "<model>"
#: Before this version of ONNX's IR, every initializer had to be listed as an input.
_FIRST_WITH_OVERRIDES = 4
_NO_MODEL_VERSION = 2**63 - 1


def _keep_only(entries: Any, is_kept: Any) -> None:
    for number in reversed(range(len(entries))):
        if not is_kept(entries[number]):
            del entries[number]


def _edit(graph: GraphProto, edits: Edits) -> None:
    for value in graph.input:
        if value.name in edits.shapes:
            shape = onnx.helper.make_tensor_type_proto(0, edits.shapes[value.name])
            value.type.tensor_type.shape.CopyFrom(shape.tensor_type.shape)
        for dim in value.type.tensor_type.shape.dim:
            size = edits.dims.get(dim.dim_param, edits.denoted_dims.get(dim.denotation.lower()))
            if size is not None and not dim.HasField("dim_value"):
                dim.dim_value = size
    known = {entry.name for entry in (*graph.input, *graph.initializer)}
    replaced = {*edits.constants, *edits.overridden}
    _keep_only(graph.initializer, lambda tensor: tensor.name not in replaced)
    for name, array in edits.constants.items():
        if name in known:  # Options may be shared by sessions of different models.
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))


def _opened(source: str | bytes, edits: Edits) -> tuple[ModelProto, ModelFiles | None]:
    try:
        if isinstance(source, bytes):
            model = parsed(source, _NAMELESS)
            files = None
        else:
            files = ModelFiles(source)
            model = files.model()
    except Error as error:
        raise status.InvalidProtobuf(str(error)) from None
    _edit(model.graph, edits)
    return model, files


def _name(source: str | bytes) -> str:
    return _NAMELESS if isinstance(source, bytes) else source


def module_of(source: str | bytes, edits: Edits) -> Module:
    model, files = _opened(source, edits)
    return read_model(model, _name(source), files, {})


def _type_text(type: TypeProto) -> str:
    match type.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({name_of(type.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({name_of(type.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type_text(type.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(type.optional_type.elem_type)})"
        case "map_type":
            return f"map({name_of(type.map_type.key_type)},{_type_text(type.map_type.value_type)})"
    return "undefined"


def _extent(dim: TensorShapeProto.Dimension, names: Container[str]) -> int | str | None:
    if dim.HasField("dim_value"):
        return int(dim.dim_value) if dim.dim_value >= 0 else None
    return as_text(dim.dim_param) if dim.dim_param and dim.dim_param in names else None


def _port(value: ValueInfoProto, names: Container[str]) -> list[Any]:
    """Its name, its type, and its shape, which is None if even the rank is unknown."""
    tensor = value.type.tensor_type
    shape = [_extent(dim, names) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
    return [as_text(value.name), _type_text(value.type), shape]


def _inferred_outputs(model: ModelProto) -> Any:
    """ONNX Runtime reports what ONNX's inference adds to the types that the model states."""
    for dim in (dim for x in model.graph.input for dim in x.type.tensor_type.shape.dim):
        if dim.dim_value < 0:
            dim.ClearField("dim_value")
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return onnx.shape_inference.infer_shapes(model).graph.output
    return model.graph.output


def interface_of(source: str | bytes, edits: Edits) -> dict[str, Any]:
    """What a session tells of its model, and the files of its external data."""
    model, files = _opened(source, edits)
    graph = model.graph
    try:
        if not (graph.output and model.opset_import):
            raise status.InvalidProtobuf(f"{_name(source)} is truncated, or not an ONNX model")
        survey(split_edge(model)[0])
        external = []
        if files:
            external = external_locations(model)
            for location in external:
                files.external(location)  # It refuses a file that is missing.
    except Error as error:
        kind = status.NotImplemented if isinstance(error, Unsupported) else status.InvalidGraph
        raise kind(str(error.at(Location(_name(source), 0, 0)))) from None
    values = (*graph.input, *graph.output, *graph.value_info)
    # Inference makes up further names, which ONNX Runtime does not show.
    names = {dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim}
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {sparse.values.name for sparse in graph.sparse_initializer}
    overridable = constants if model.ir_version >= _FIRST_WITH_OVERRIDES else set()
    version = model.model_version if model.HasField("model_version") else _NO_MODEL_VERSION
    return {
        "inputs": [_port(x, names) for x in graph.input if x.name not in constants],
        "overridable": [_port(x, names) for x in graph.input if x.name in overridable],
        "outputs": [_port(x, names) for x in _inferred_outputs(model)],
        "external": list(map(str, external)),
        "metadata": {
            "producer_name": as_text(model.producer_name),
            "graph_name": as_text(graph.name),
            "domain": as_text(model.domain),
            "description": as_text(model.doc_string),
            "graph_description": as_text(graph.doc_string),
            "version": version,
            "custom_metadata_map": metadata_of(model),
        },
    }
