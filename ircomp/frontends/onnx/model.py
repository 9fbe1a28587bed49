"""A model as a module: its inputs and outputs, their names, and their dims."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from onnx import ModelProto, TensorProto, TensorShapeProto, ValueInfoProto

from ircomp.errors import Error, Location, Unsupported
from ircomp.frontends.models import fix_dims, module_of
from ircomp.frontends.onnx.edges import holds_strings, split_edge
from ircomp.frontends.onnx.files import ModelFiles, as_text, element_type
from ircomp.frontends.onnx.graph import GraphReader, Scope, real_inputs
from ircomp.frontends.onnx.strings import Maps, Strings
from ircomp.frontends.onnx.survey import opsets_of, survey
from ircomp.ir import DYNAMIC, Block, Function, Label, Module, TensorType, Value
from ircomp.ir.core import labelled_arguments
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import check_limits, require
from ircomp.ops.control import Assert
from ircomp.ops.rewrite import without_dead_ops
from ircomp.ops.scalar import constant_of
from ircomp.runtime.edge import Edge

#: What exporters write for a dim that has no name.
_NAMELESS = ("", "?", "None", "-1")


def _dims(value: ValueInfoProto) -> list[int | str]:
    """A dynamic dim without a name is called after its input and axis, as in ``x:0``."""
    name, type = as_text(value.name), value.type.tensor_type
    if not type.HasField("shape"):
        raise Unsupported(f"input {name!r} must be a tensor, and state its rank")

    def extent(axis: int, dim: TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return f"{name}:{axis}" if dim.dim_param in _NAMELESS else as_text(dim.dim_param)

    return [extent(axis, dim) for axis, dim in enumerate(type.shape.dim)]


def _arguments(
    inputs: Sequence[ValueInfoProto], fixed: Mapping[str, int]
) -> tuple[list[Value], list[Label]]:
    shapes = fix_dims(list(map(_dims, inputs)), fixed)
    types = []
    labels = []
    for value, shape in zip(inputs, shapes):
        code = TensorProto.INT64 if holds_strings(value) else value.type.tensor_type.elem_type
        element, unsigned = element_type(code)
        types.append(
            TensorType(tuple(n if isinstance(n, int) else DYNAMIC for n in shape), element)
        )
        names = tuple("" if isinstance(n, int) else n for n in shape)
        labels.append(Label(as_text(value.name), unsigned, names if any(names) else ()))
        check_limits(types[-1])
    require(len({label.name for label in labels}) == len(labels), "two inputs have the same name")
    return labelled_arguments(types, labels), labels


def _refuse_certain_failure(block: Block) -> None:
    """Inside a branch or a loop, such a check may never be reached."""
    for op in block.ops:
        if isinstance(op.kind, Assert) and constant_of(op.operands[0]) == 0:
            raise Error(op.kind.message, op.location)


def _main(model: ModelProto, edge: Edge, reader: GraphReader, dims: Mapping[str, int]) -> Function:
    graph, b = model.graph, reader.b
    args, labels = _arguments(real_inputs(graph), dims)
    result_labels = []
    edge.string_arguments = [as_text(x.name) for x in real_inputs(graph) if holds_strings(x)]

    def body(*args: Value) -> Iterator[Value]:
        inputs = [
            (Strings if label.name in edge.string_arguments else Tensor)(b, arg, label.unsigned)
            for arg, label in zip(args, labels)
        ]
        for output, x in zip(graph.output, reader.graph(graph, Scope(opsets_of(model)), *inputs)):
            name = as_text(output.name)
            if not isinstance(x, Tensor):
                raise Unsupported(f"output {name!r} must be a tensor")
            edge.string_results += [name] if isinstance(x, Strings) else []
            edge.map_results |= {name: list(x.keys)} if isinstance(x, Maps) else {}
            result_labels.append(Label(name, x.unsigned))
            yield x.value

    block = without_dead_ops(b.block_of(args, lambda *args: list(body(*args))))
    _refuse_certain_failure(block)
    edge.strings = list(reader.vocabulary.numbers)
    labelled = tuple(labels), tuple(result_labels)
    return Function("main", block, True, b.location, False, *labelled, edge.to_json())


def metadata_of(model: ModelProto) -> dict[str, str]:
    return {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props}


def read_model(
    model: ModelProto, file: str, files: ModelFiles | None, dims: Mapping[str, int]
) -> Module:
    """``file`` stands for the model in messages, and its external data is in ``files``."""
    reader = GraphReader(model, file, files)
    reader.b.location = Location(file, 0, 0)
    try:
        is_whole = model.graph.output and model.opset_import
        require(is_whole, "it has no outputs or no opset: it is truncated, or not an ONNX model")
        model, edge = split_edge(model)
        survey(model)
        return replace(module_of(_main(model, edge, reader, dims)), metadata=metadata_of(model))
    except Error as error:
        raise error.at(Location(file, 0, 0)) from error.__cause__
