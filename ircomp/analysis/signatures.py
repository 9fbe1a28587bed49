"""How a function looks to its callers."""

from __future__ import annotations

from ircomp.ir import Function, Size, Value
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
