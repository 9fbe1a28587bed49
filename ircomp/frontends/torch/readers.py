"""The table of ops, and what their readers share.

A reader takes an op's positional arguments in the order of its schema, with the defaults filled in,
and those keyword-only ones that it names. The parameter ``node`` gets the ``Node``. It may leave
out an op's last results, and need not convert a result to its type.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from ircomp import lib
from ircomp.frontends.torch.numbers import Number, term
from ircomp.frontends.torch.sizes import Symbols, expression
from ircomp.frontends.torch.tensors import element_type
from ircomp.ir import ScalarType, Size
from ircomp.lib import Tensor
from ircomp.ops import build
from ircomp.ops.builder import Builder, require

Reader: TypeAlias = Callable[..., Any]
_Reader = TypeVar("_Reader", bound=Reader)

#: By ``op.overload``, or by ``op`` for all its other overloads. ATen's ops have no namespace.
READERS: dict[str, Reader] = {}


def reads(*names: str) -> Callable[[_Reader], _Reader]:
    def register(reader: _Reader) -> _Reader:
        READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


def name_of(op: Any) -> str:
    if isinstance(op, torch._ops.HigherOrderOperator):
        return f"higher_order.{op.name()}"
    return str(op) if isinstance(op, torch._ops.OpOverload) else f"{op.__module__}.{op.__name__}"


def reader_of(op: Any) -> Reader | None:
    name = name_of(op).removeprefix("aten.")
    if not isinstance(op, torch._ops.OpOverload):
        return READERS.get(name)
    if op._schema.is_mutable:
        return None
    return READERS.get(name) or READERS.get(name.rpartition(".")[0])


@dataclass(frozen=True, slots=True)
class Node:
    b: Builder
    symbols: Symbols
    fx: torch.fx.Node

    def traced(self, position: int) -> Any:
        """What PyTorch knows of an argument: for a tensor, its type, sizes and strides."""
        argument = self.fx.args[position]
        return argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument

    @property
    def type(self) -> tuple[ScalarType, bool]:
        """Of the first result."""
        result = self.fx.meta["val"]
        return element_type((result if isinstance(result, torch.Tensor) else result[0]).dtype)

    @property
    def operand_type(self) -> tuple[ScalarType, bool]:
        """What PyTorch promotes the first two arguments to."""
        stand_ins = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        given = [stand_ins.get(type(x), x) for x in map(self.traced, range(len(self.fx.args)))]
        return element_type(torch.result_type(given[0], given[:2][-1]))

    def size(self, traced: Any) -> Size:
        size = self.symbols.size(expression(traced))
        require(size is not None, f"the size {traced} is not known here")
        return size or 0

    def full(self, shape: Sequence[Size], value: Number) -> Tensor:
        """In the result's type."""
        b, (element, unsigned) = self.b, self.type
        out = build.empty(b, [lib.as_extent(b, n) for n in shape], element)
        return Tensor(b, build.fill(b, term(b, value, element, unsigned).value, out), unsigned)


def with_axis(x: Tensor) -> Tensor:
    """PyTorch lets a tensor of rank 0 have an axis 0."""
    return x if x.rank else x.reshape([1])


def for_each_axis(given: Sequence[Any], count: int) -> list[Any]:
    """One number may stand for all the spatial axes."""
    return list(given) * count if len(given) == 1 else list(given)
