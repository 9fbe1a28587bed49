"""The table of ops, and what their readers share.

A reader is a function whose signature says what it supports. It takes a node's inputs in order,
with None for those left out, and its attributes by name, with the schema's defaults. A parameter
that old opsets have as an attribute and new ones as an input gets either. The parameter ``node``
gets the ``Node``. A reader may return ``NotImplemented`` to have the op's function body read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard, TypeVar

from ircomp.ir import Size
from ircomp.lib import scalars_of, size_of
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import Builder, require

#: A tensor, a sequence of a known length, or an optional that is empty.
Item: TypeAlias = Tensor | list[Tensor] | None
#: Integers from an attribute or from an input.
Integers: TypeAlias = Tensor | Sequence[Size]
Reader: TypeAlias = Callable[..., Any]
_Reader = TypeVar("_Reader", bound=Reader)
_Choice = TypeVar("_Choice")

#: By name, which outside the default domain starts with the domain and a dot.
READERS: dict[str, Reader] = {}


@dataclass(frozen=True, slots=True)
class Node:
    b: Builder
    opset: int
    #: For each output, whether the graph names it.
    outputs: Sequence[bool]

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])


@dataclass(frozen=True, slots=True)
class Subgraph:
    """An attribute that is a graph. ``read(*inputs)`` adds its ops and gives its outputs."""

    read: Callable[..., list[Any]]


def reads(*names: str) -> Callable[[_Reader], _Reader]:
    def register(reader: _Reader) -> _Reader:
        READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


def microsoft(name: str) -> str:
    """The full name of one of ONNX Runtime's ops."""
    return f"com.microsoft.{name}"


def scalar(x: Tensor) -> Term:
    """The one element."""
    return scalars_of(x.reshape([]))[0]


def sizes(given: Integers) -> list[Size]:
    return list(map(size_of, scalars_of(given)) if isinstance(given, Tensor) else given)


def size(given: Tensor | int) -> Size:
    return size_of(scalar(given)) if isinstance(given, Tensor) else given


def known(given: Integers, what: str = "axes") -> list[int]:
    found = sizes(given)
    fixed = [n for n in found if isinstance(n, int)]
    require(len(fixed) == len(found), f"the {what} must be known when compiling")
    return fixed


def is_given(x: Tensor | None) -> TypeGuard[Tensor]:
    """Exporters often pass an empty tensor for an input that they leave out."""
    return x is not None and 0 not in x.shape


def choice(options: Mapping[str, _Choice], name: str) -> _Choice:
    require(name in options, f"expected one of {', '.join(options)}, found {name!r}")
    return options[name]
