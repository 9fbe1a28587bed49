"""Checking a node against its schema and its reader's signature, before the reader sees it."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import cache
from inspect import Parameter
from typing import Any, NamedTuple

from onnx import AttributeProto, NodeProto
from onnx.defs import OpSchema

from ircomp.errors import Error
from ircomp.frontends.onnx.readers import Item, Reader
from ircomp.frontends.onnx.survey import parameters_of
from ircomp.ir.limits import MAX_RANK
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import require

#: For ops without a schema: the attributes that a parameter of a reader takes, by its annotation.
_ATTRIBUTE_TYPES = {
    "int": [AttributeProto.INT],
    "float": [AttributeProto.FLOAT, AttributeProto.INT],
    "str": [AttributeProto.STRING],
    "Ints": [AttributeProto.INTS],
    "Sequence[int]": [AttributeProto.INTS],
    "Sequence[float]": [AttributeProto.FLOATS],
    "Sequence[str]": [AttributeProto.STRINGS],
}

_ANY = range(MAX_RANK + 1)
#: The ranks that the first inputs of some ops may have, which schemas give only in words.
_RANKS: dict[str, Sequence[Container[int]]] = {
    "Col2Im": [[3]],
    "DepthToSpace": [[4]],
    "Det": [_ANY[2:]],
    "EyeLike": [[2]],
    "GridSample": [_ANY[3:], _ANY[3:]],
    "GroupNormalization": [_ANY[2:]],
    "LRN": [_ANY[2:]],
    "Multinomial": [[2]],
    "NonMaxSuppression": [[3], [3]],
    "RoiAlign": [[4], [2], [1]],
    "SpaceToDepth": [[4]],
    "STFT": [[2, 3], [0, 1], [1]],
    "TensorScatter": [_ANY[2:], _ANY[2:]],
}
#: Attributes that are positive in every standard op that has them.
_POSITIVE = ("blocksize", "group", "num_groups", "num_scan_inputs", "offset_group", "p", "size")


class _Formal(NamedTuple):
    """An input of a schema. Its kinds are ``tensor``, ``seq`` and ``optional``."""

    name: str
    kinds: set[str]
    is_optional: bool


@cache
def _formals(schema: Any) -> list[_Formal]:
    optional = OpSchema.FormalParameterOption.Optional
    return [
        _Formal(x.name, {type.partition("(")[0] for type in x.types}, x.option == optional)
        for x in schema.inputs
    ]


def _fits(item: Item, formal: _Formal) -> bool:
    if item is None:
        return formal.is_optional or "optional" in formal.kinds
    return not formal.kinds.isdisjoint(
        ("tensor" if isinstance(item, Tensor) else "seq", "optional")
    )


@cache
def _attribute_types(schema: Any) -> dict[str, int]:
    return {name: attribute.type.value for name, attribute in schema.attributes.items()}


@cache
def _required_attributes(schema: Any) -> list[str]:
    return [name for name, attribute in schema.attributes.items() if attribute.required]


def _type_error(name: str, wanted: int) -> Error:
    type = next(key for key, code in AttributeProto.AttributeType.items() if code == wanted)
    return Error(f"its attribute '{name}' must be of type {type.lower()}")


def check_against_schema(node: NodeProto, inputs: Sequence[Item], schema: Any) -> None:
    formals = _formals(schema)
    types = _attribute_types(schema)
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Error(f"it cannot take {len(inputs)} inputs")
    require(node.output, "it has no outputs")
    for number, item in enumerate(inputs):
        formal = formals[min(number, len(formals) - 1)]
        if not _fits(item, formal):
            raise Error(f"its input '{formal.name}' is missing or of the wrong kind")
    for item, formal, ranks in zip(inputs, formals, _RANKS.get(schema.name, ())):
        if isinstance(item, Tensor) and item.rank not in ranks:
            raise Error(f"its input '{formal.name}' cannot have rank {item.rank}")
    given = {attribute.name: attribute for attribute in node.attribute}
    for name in _required_attributes(schema):
        require(name in given, f"its attribute '{name}' is missing")
    for name, attribute in given.items():
        if name in types and attribute.type != types[name]:
            raise _type_error(name, types[name])
        if name in _POSITIVE and attribute.type == AttributeProto.INT:
            require(attribute.i > 0, f"its attribute '{name}' must be positive")


def check_without_schema(node: NodeProto, inputs: Sequence[Item], reader: Reader) -> None:
    require(all(isinstance(item, Tensor | None) for item in inputs), "it takes no sequences")
    for attribute in node.attribute:
        if parameter := parameters_of(reader).get(attribute.name):
            types = _ATTRIBUTE_TYPES.get(parameter.annotation, _ATTRIBUTE_TYPES["float"])
            if attribute.type not in types:
                raise _type_error(attribute.name, types[0])


def check_call(reader: Reader, inputs: Sequence[Item], attributes: Mapping[str, Any]) -> None:
    """The reader gets all that it has no default for."""
    for number, (name, parameter) in enumerate(parameters_of(reader).items()):
        is_needed = parameter.default is Parameter.empty
        if parameter.kind is Parameter.KEYWORD_ONLY:
            require(name in attributes or not is_needed, f"its attribute '{name}' is missing")
        elif name in attributes:
            require(number >= len(inputs), f"'{name}' is both an input and an attribute")
        elif is_needed and parameter.kind is not Parameter.VAR_POSITIONAL:
            may_be_empty = "None" in str(parameter.annotation) or parameter.annotation == "Maybe"
            is_given = number < len(inputs) and (inputs[number] is not None or may_be_empty)
            require(is_given, f"its input '{name}' is missing")
