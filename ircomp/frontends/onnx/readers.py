"""The table of ops, and what their readers share.

A reader is a function whose signature says what it supports. It takes a node's inputs in order,
with None for those left out, and its attributes by name, with the schema's defaults. A parameter
that old opsets have as an attribute and new ones as an input gets either. The parameter ``node``
gets the ``Node``. A reader may return ``NotImplemented`` to have the op's function body read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar

from ircomp.frontends.onnx.strings import Vocabulary
from ircomp.ir import I64, Size
from ircomp.lib import apply, scalars_of, size_of, size_term, take
from ircomp.lib.formula import Term
from ircomp.lib.sequences import Pile
from ircomp.lib.tensor import Tensor
from ircomp.ops.builder import Builder, require
from ircomp.records import record

#: A tensor, a sequence of a known length or of any, or an optional that is empty.
Item: TypeAlias = Tensor | list[Tensor] | Pile | None
#: Integers from an attribute or from an input.
Integers: TypeAlias = Tensor | Sequence[Size]
Reader: TypeAlias = Callable[..., Any]
_Reader = TypeVar("_Reader", bound=Reader)
_Choice = TypeVar("_Choice")

#: By name, which outside the default domain starts with the domain and a dot.
READERS: dict[str, Reader] = {}
#: Of ops without a schema: the attributes that are supported only with their default value.
ONLY_DEFAULTS: dict[str, Mapping[str, int | bytes]] = {}


@record()
class Node:
    b: Builder
    opset: int
    #: For each output, whether the graph names it.
    outputs: Sequence[bool]
    #: Whether only a few nodes depend on this one.
    is_near_end: bool
    vocabulary: Vocabulary

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])


@record()
class Subgraph:
    """An attribute that is a graph. ``read(*inputs)`` adds its ops and gives its outputs."""

    read: Callable[..., list[Any]]
    #: As its inputs declare them, or else 0.
    ranks: Sequence[int]


def reads(*names: str, **only_defaults: int | bytes) -> Callable[[_Reader], _Reader]:
    def register(reader: _Reader) -> _Reader:
        READERS.update(dict.fromkeys(names, reader))
        ONLY_DEFAULTS.update(dict.fromkeys(names, only_defaults))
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


def require_rank(x: Tensor, name: str, *ranks: int) -> None:
    wanted = " or ".join(map(str, ranks))
    require(x.rank in ranks, f"its input '{name}' must have rank {wanted}, not {x.rank}")


def is_given(x: Tensor | None) -> TypeGuard[Tensor]:
    """Exporters often pass an empty tensor for an input that they leave out."""
    return x is not None and 0 not in x.shape


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """Unlike Gather's, these indices do not count from the end."""
    require(table.rank == 2, f"expected a table of rank 2, found {table.value.type}")
    if ids.data is None or (ids.data < 0).any():  # Sent beyond the end, they fail the usual check.
        beyond = size_term(ids.b, table.shape[0])
        ids = apply(lambda i: (i < 0).select(beyond.cast(I64), i.cast(I64)), ids)
    return take(table, ids, 0)


def choice(options: Mapping[str, _Choice], name: str) -> _Choice:
    require(name in options, f"expected one of {', '.join(options)}, found {name!r}")
    return options[name]
