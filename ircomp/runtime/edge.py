"""Strings and maps, which compiled code lacks. A function's *edge* says how its caller turns
them into tensors of numbers, and back. It is JSON in the function's signature.

A string becomes its place in the edge's list of all strings that the model names. Others get the
numbers after those, for one call, so equal strings are always equal numbers.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ircomp.errors import Error
from ircomp.runtime.text_steps import STEPS, Array

#: The kinds of input besides tensors of numbers.
STRINGS, MAP = "strings", "map"
_ONLY_TEXT = frozenset([str])


class Step(NamedTuple):
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]


@dataclass
class Edge:
    #: What the caller gives, in order: the kind of each, or the empty string for numbers.
    inputs: dict[str, str] = field(default_factory=dict)
    #: Of those that are strings; None is any extent.
    shapes: dict[str, list[int | None]] = field(default_factory=dict)
    #: From inputs and ``constants`` to those of the function's arguments that are not inputs.
    steps: list[Step] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    strings: list[str] = field(default_factory=list)
    string_arguments: list[str] = field(default_factory=list)
    string_results: list[str] = field(default_factory=list)
    #: The results whose rows become maps, with the key of each column.
    map_results: dict[str, list[Any]] = field(default_factory=dict)

    def to_json(self) -> str:
        """Empty if there is nothing to do."""
        is_needed = any(self.inputs.values()) or self.string_results or self.map_results
        return json.dumps(asdict(self)) if is_needed or self.steps else ""

    @staticmethod
    def from_json(text: str) -> Edge:
        try:
            edge = Edge(**json.loads(text))
            edge.steps = [Step(*step) for step in edge.steps]
            parts = zip(vars(edge).values(), vars(Edge()).values())
            if all(type(given) is type(empty) for given, empty in parts):
                return edge
        except (ValueError, TypeError):
            pass
        raise Error("the description of a function's strings and maps is damaged")

    @cached_property
    def _constant_arrays(self) -> dict[str, Any]:
        return {name: _as_array(constant) for name, constant in self.constants.items()}

    def values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs, and what the steps make of them."""
        values = {**self._constant_arrays, **given}
        for name, kind in self.inputs.items():
            if kind:
                x = given[name]
                values[name] = (
                    _map(name, x) if kind == MAP else _strings(name, x, self.shapes[name])
                )
        for op, inputs, outputs, attributes in self.steps:
            try:
                found = STEPS[op](*map(values.get, inputs), **attributes)
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise Error(f"{op} {outputs[0]!r} fails: {error}") from None
            values.update(zip(outputs, found if isinstance(found, tuple) else [found]))
        return values


def _as_array(constant: Any) -> Array:
    array = np.array(constant)
    return array.astype(object) if array.dtype.kind == "U" else array


def _map(name: str, given: Any) -> Mapping[Any, Any]:
    """ONNX Runtime also takes a list of one."""
    found = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
    if not isinstance(found, Mapping):
        raise Error(f"{name!r} must be a dict, not {type(given).__name__}")
    return found


def _strings(name: str, given: Any, shape: Sequence[int | None]) -> Array:
    array = np.asarray(given, object)
    if not _ONLY_TEXT.issuperset(map(type, array.ravel().tolist())):
        if isinstance(given, np.ndarray) and given.dtype.kind not in "OS":
            raise Error(f"{name!r} must hold strings, not {given.dtype}")
        # As in ONNX Runtime, other objects count as their text, such as the NaN of a missing cell.
        texts = (x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.flat)
        array = np.array(list(map(str, texts)), object).reshape(array.shape)
    if array.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, array.shape)):
        wanted = ", ".join("?" if n is None else str(n) for n in shape)
        raise Error(f"{name!r} must be strings of shape ({wanted}), not of shape {array.shape}")
    return array


class Numbering(dict[str, int]):
    """The numbers of strings in one call."""

    def __init__(self, known: Mapping[str, int]) -> None:
        self.known = known
        self.others = list[str]()

    def __missing__(self, text: str) -> int:
        if (number := self.known.get(text)) is None:
            number = len(self.known) + len(self.others)
            self.others.append(text)
        self[text] = number
        return number

    def encoded(self, strings: Array) -> Array:
        numbers = list(map(self.__getitem__, strings.ravel().tolist()))
        return np.array(numbers, np.int64).reshape(strings.shape)


class Translator:
    """Between what a caller has and the arguments and results of the function, by their names."""

    def __init__(self, edge: Edge, arguments: Mapping[str, str], results: Sequence[str]) -> None:
        """``arguments`` has the NumPy type of each."""
        self.edge, self._arguments = edge, arguments
        self._numbers = {text: number for number, text in enumerate(edge.strings)}
        self._strings = np.array(edge.strings, object)
        self._stepped = {name for step in edge.steps for name in step.outputs}
        #: An input that became state is given no longer.
        self.inputs = [name for name, kind in edge.inputs.items() if kind or name in arguments]
        self.changes_inputs = self.inputs != list(arguments) or any(edge.inputs.values())
        self._string_results = [n for n, x in enumerate(results) if x in edge.string_results]
        maps = edge.map_results
        self._map_results = [(n, maps[x]) for n, x in enumerate(results) if x in maps]

    def arguments(self, given: Sequence[Any]) -> tuple[list[Any], Sequence[str]]:
        """Also the strings that only this call has."""
        values = self.edge.values(dict(zip(self.inputs, given)))
        numbering = Numbering(self._numbers)
        arguments = []
        for name, dtype in self._arguments.items():
            try:
                x = values[name]
                if name in self.edge.string_arguments:
                    x = numbering.encoded(x)
                elif name in self._stepped:
                    x = x.astype(dtype)
            except (ValueError, TypeError, LookupError, OverflowError) as error:
                raise Error(f"the inputs give no {name!r} of {dtype}: {error}") from None
            arguments.append(x)
        return arguments, numbering.others

    def results(self, arrays: Sequence[Array], others: Sequence[str] = ()) -> list[Any]:
        results: list[Any] = list(arrays)
        for n in self._string_results:
            strings = np.array([*self._strings, *others], object) if others else self._strings
            results[n] = np.asarray(strings[results[n]], object)
        for n, keys in self._map_results:
            results[n] = [dict(zip(keys, row)) for row in results[n].tolist()]
        return results
