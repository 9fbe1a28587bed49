"""How a function looks to its callers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from ircomp.dtypes import DTYPES
from ircomp.errors import Error
from ircomp.ir import Function, Label, Op, Size, Symbol, Value, index
from ircomp.ops.scalar import AffineApply, Constant, Scalar
from ircomp.ops.tensor import Dim
from ircomp.runtime.signature import Port, Signature


def signature_of(function: Function) -> Signature:
    body = function.body
    names = dict[Size, str]()
    for arg, label in zip(body.args, function.argument_labels):
        for extent, name in zip(arg.shape, label.dims):
            names |= {extent: name} if name and extent not in names else {}
    spare = (name for n in itertools.count() if (name := f"s{n}") not in names.values())
    for extent in (extent for arg in body.args for extent in arg.shape):
        if not isinstance(extent, int) and extent not in names:
            names[extent] = next(spare)

    def port(value: Value, label: Label, has_sign: bool) -> Port:
        shape = tuple(n if isinstance(n, int) else names.get(n) for n in value.shape)
        element = f"u{value.element}" if label.unsigned else value.element.name
        if element not in DTYPES:
            raise Error(
                f"{label.name} is {value.type}, which cannot be unsigned", function.location
            )
        return Port(label.name, element, DTYPES[element], shape, value.is_tensor, has_sign)

    def ports(
        values: Sequence[Value], labels: Sequence[Label], names: Iterable[str]
    ) -> tuple[Port, ...]:
        return tuple(port(*pair, bool(labels)) for pair in zip(values, labels or map(Label, names)))

    return Signature(
        function.name,
        ports(body.args, function.argument_labels, (arg.name for arg in body.args)),
        ports(body.results, function.result_labels, (f"result{n}" for n in itertools.count())),
        function.edge,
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
