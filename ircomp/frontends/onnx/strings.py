"""Strings in a graph. Compiled code sees each as its number, which ``runtime/edge.py`` gives it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ircomp.errors import Unsupported
from ircomp.ir import I64
from ircomp.lib.tensor import Tensor, constant
from ircomp.ops.builder import Builder, require
from ircomp.records import record

#: Ops whose results hold elements of their inputs of strings.
_MOVING = {
    "Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
    "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where",
    "ai.onnx.ml.ArrayFeatureExtractor",
}  # fmt: skip
#: The other ops that give the same for the numbers as for the strings, or that know of them.
_TAKING = {
    "Cast", "Equal", "Shape", "Size", "TfIdfVectorizer",
    "ai.onnx.ml.CategoryMapper", "ai.onnx.ml.LabelEncoder", "ai.onnx.ml.OneHotEncoder",
}  # fmt: skip


class Strings(Tensor):
    """A tensor of the numbers of strings."""

    __slots__ = ()

    @staticmethod
    def of(numbers: Tensor) -> Strings:
        return Strings(numbers.b, numbers.value)


@record(eq=False)
class Maps(Tensor):
    """A matrix that the caller gets as a map for each row, with a key for each column."""

    keys: Sequence[int | str] = ()


class Vocabulary:
    """The strings that a model names, numbered as they are met."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def constant(
        self, b: Builder, texts: Iterable[str], shape: Sequence[int] | None = None
    ) -> Strings:
        numbers = [self.numbers.setdefault(text, len(self.numbers)) for text in texts]
        shape = [len(numbers)] if shape is None else shape
        is_whole = min(shape, default=0) >= 0 and math.prod(shape) == len(numbers)
        require(is_whole, "a tensor of strings is damaged")
        return Strings.of(constant(b, np.array(numbers, np.int64).reshape(shape), I64))


def check_takes(op: str, inputs: Sequence[Any]) -> None:
    kinds = set(map(type, inputs))
    if Strings in kinds and op not in _MOVING | _TAKING:
        raise Unsupported(f"{op} is not supported on strings")
    if Maps in kinds and op != "Identity":
        raise Unsupported(f"{op} is not supported on maps")


def with_strings(op: str, inputs: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
    """The results of an op that a reader has built, marked if they are strings."""
    are_strings = op in _MOVING and Strings in map(type, inputs)
    return list(map(Strings.of, results)) if are_strings else results
