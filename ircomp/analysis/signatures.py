"""How a function looks to its callers."""

from __future__ import annotations

from ircomp.ir import Function, Op, Size, Symbol, Value, index
from ircomp.ops.scalar import AffineApply, Constant, Scalar
from ircomp.ops.tensor import Dim
from ircomp.runtime.signature import Port, Signature


def signature_of(function: Function) -> Signature:
    names: dict[Size, str] = {}
    for arg in function.body.args:
        for extent in arg.shape:
            if not isinstance(extent, int):
                names.setdefault(extent, f"s{len(names)}")

    def port(value: Value, name: str) -> Port:
        shape = tuple(n if isinstance(n, int) else names.get(n) for n in value.shape)
        return Port(name, value.element.name, value.element.dtype.name, shape, value.is_tensor)

    return Signature(
        function.name,
        tuple(port(arg, arg.name) for arg in function.body.args),
        tuple(port(value, f"result{n}") for n, value in enumerate(function.body.results)),
    )


def shape_ops(function: Function) -> tuple[list[Op], list[bool]]:
    """The ops that compute from the arguments' extents alone, and for each result whether its
    shape is beyond them, so that it depends on data."""
    known: set[Value] = set()
    ops = []

    def is_known(*sizes: Size) -> bool:
        return all(
            isinstance(leaf, Symbol)
            and (leaf.source in known if leaf.axis is None else leaf.source in function.body.args)
            for leaf in index.leaves(*sizes)
        )

    for op in function.body.ops:
        scalar = isinstance(op.kind, Scalar | AffineApply | Constant) and not op.result.is_tensor
        if (
            is_known(op.result.size)
            if isinstance(op.kind, Dim)
            else scalar and known.issuperset(op.operands)
        ):
            known.add(op.result)
            ops.append(op)
    return ops, [not is_known(*value.shape) for value in function.body.results]
