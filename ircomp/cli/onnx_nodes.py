"""The first node of an ONNX model that is read as something other than its runtime computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx
from onnx import helper, numpy_helper

from ircomp.cli import references
from ircomp.errors import Location
from ircomp.frontends.onnx.survey import describe, used_names
from ircomp.ir import Array
from ircomp.ir.core import printable_name
from ircomp.report.blame import Differs, Example


class Misread(NamedTuple):
    location: Location
    #: The node alone, with what it was given as constants.
    model: bytes


def _alone(model: onnx.ModelProto, node: onnx.NodeProto, arrays: Mapping[str, Array]) -> bytes:
    names = set(used_names(node))
    weights = [x for x in model.graph.initializer if x.name in names]
    weights += [numpy_helper.from_array(x, name) for name, x in arrays.items() if name in names]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "failure", [], outputs, weights)
    small = helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions)
    small.ir_version = max(model.ir_version, 4)
    return bytes(small.SerializeToString())


def first_misread(
    path: str, feeds: references.Feeds, example: Example, differs: Differs
) -> Misread | None:
    model = onnx.load(path)
    makers = {name: node for node in model.graph.node for name in node.output if name}
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in makers)
    theirs = dict(zip(makers, references.onnx_results(model.SerializeToString(), feeds)[1]))
    names = {(describe(node), printable_name(name)): name for name, node in makers.items()}
    for value, ours in example.values().items():
        location = value.owner.location if value.owner else None
        if location and (name := names.get((location.node, value.name))):
            expected = theirs[name]
            is_unsigned = expected.dtype.kind == "u" and ours.itemsize == expected.itemsize
            is_comparable = is_unsigned or ours.dtype == expected.dtype
            if is_comparable and differs(ours.view(expected.dtype), expected):
                return Misread(location, _alone(model, makers[name], {**feeds, **theirs}))
    return None
