"""Elementwise ops. Operands take the result's type, and narrow floats are computed as f32."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

from ircomp import lib
from ircomp.analysis.bodies import accumulator_type
from ircomp.frontends.torch.numbers import Number, floor_divide, term
from ircomp.frontends.torch.readers import READERS, Node, Reader, reads
from ircomp.ir import I1, ScalarType
from ircomp.lib import Tensor, Term, activations
from ircomp.lib.tensor import Formula


def on_elements(
    node: Node, type: tuple[ScalarType, bool], formula: Formula, *operands: Tensor | Number | None
) -> Tensor:
    """``formula`` of tensors and numbers, as terms of one type."""
    wide, unsigned = accumulator_type(type[0]), type[1] or type[0] is I1

    def body(*elements: Term) -> Term:
        rest = iter(elements)
        given = (next(rest) if isinstance(x, Tensor) else x for x in operands)
        terms = (None if x is None else term(node.b, x, wide, unsigned) for x in given)
        return formula(*terms).cast(*node.type)

    tensors = [x for x in operands if isinstance(x, Tensor)]
    return lib.apply(body, *tensors) if tensors else lib.generate(node.b, [], body)


def _reader(formula: Formula, type_of: Callable[[Node], tuple[ScalarType, bool]]) -> Reader:
    def read(*operands: Any, node: Node, **named: Any) -> Tensor:
        return on_elements(node, type_of(node), lambda *x: formula(*x, **named), *operands)

    parameters = inspect.signature(formula).parameters.values()
    own = inspect.Parameter("node", inspect.Parameter.KEYWORD_ONLY)
    read.__signature__ = inspect.Signature([*parameters, own])  # type: ignore[attr-defined]
    return read


def _math(name: str) -> Formula:
    """Integers are rounded already."""
    return lambda x: x.math(name) if x.type.kind != "int" else x


def scaled(x: Term, factor: Number) -> Term:
    return x if factor == 1 else x * term(x.b, factor, x.type)


def _divide(x: Term, y: Term, *, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    return _math("trunc")(x / y) if rounding_mode else x / y


def _clamp(x: Term, low: Term | None, high: Term | None) -> Term:
    x = x if low is None else x.max(low)
    return x if high is None else x.min(high)


def _shift(name: str) -> Formula:
    """A shift by all the bits or more leaves only copies of the sign."""

    def formula(x: Term, by: Term) -> Term:
        own = "shrui" if name == "shrsi" and x.unsigned else name
        beyond = x.op("arith.shrsi", x.type.bits - 1) if own == "shrsi" else 0
        return by.compare("ult", x.type.bits).select(x.op(f"arith.{own}", by), beyond)

    return formula


def _exp(x: Term) -> Term:
    if x.type.kind != "complex":
        return x.math("exp")
    return _polar(x.parts[0].math("exp"), x.parts[1])


def _polar(size: Term, angle: Term) -> Term:
    return (size * angle.math("cos")).plus_i(size * angle.math("sin"))


def _hypot(x: Term, y: Term) -> Term:
    """Scaling keeps the squares from overflowing."""
    large, small = abs(x).op("arith.maxnumf", abs(y)), abs(x).min(abs(y))
    length = large * (1 + (small / large) * (small / large)).math("sqrt")
    return (large.equals(math.inf) | small.equals(0)).select(large, length)


_GELUS = {"none": activations.gelu, "tanh": activations.gelu_by_tanh}
_MATH = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp2 expm1 floor log log10 log1p log2 "
    "rsqrt sin sinh sqrt tan tanh trunc"
)
_IN_RESULT_TYPE: dict[str, Formula] = {
    **{name: _math(name) for name in _MATH.split()},
    "round.default": _math("roundeven"), "exp": _exp, "sign": activations.sign,
    "add": lambda x, y, alpha=1: x + scaled(y, alpha), "mul": lambda x, y: x * y,
    "add.Tensor": lambda x, y, *, alpha: x + scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - scaled(y, alpha),
    "sub.Tensor": lambda x, y, *, alpha: x - scaled(y, alpha),
    "div": _divide, "floor_divide": floor_divide, "reciprocal": lambda x: 1 / x,
    "neg": lambda x: x * -1 if x.type.kind == "complex" else -x, "hypot": _hypot,
    "fmod": lambda x, y: activations.remainder(x, y, like_divisor=False),
    "remainder": lambda x, y: activations.remainder(x, y, like_divisor=True),
    "atan2": lambda x, y: x.math("atan2", y), "copysign": lambda x, y: x.math("copysign", y),
    "maximum": Term.max, "minimum": Term.min, "clamp": _clamp, "hardtanh": _clamp,
    "fmax": lambda x, y: x.by_kind("maxnumf", "maxsi", y),
    "fmin": lambda x, y: x.by_kind("minnumf", "minsi", y),
    "bitwise_not": Term.__invert__, "logical_not": Term.__invert__,
    **{
        f"{kind}_{name}": getattr(Term, f"__{name}__")
        for kind in ("bitwise", "logical")
        for name in ("and", "or", "xor")
    },
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _shift("shli")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift("shrsi")),
    "relu": activations.relu, "leaky_relu": activations.leaky_relu, "silu": activations.silu,
    "sigmoid": activations.sigmoid, "gelu": lambda x, *, approximate: _GELUS[approximate](x),
    "elu": lambda x, alpha, scale, inner: (
        (x > 0).select(x, (x * inner).math("expm1") * alpha) * scale
    ),
    "_conj": lambda x: x.parts[0].plus_i(-x.parts[1]),
}  # fmt: skip
_IN_OPERAND_TYPE: dict[str, Formula] = {
    "eq": Term.equals, "ne": lambda x, y: ~x.equals(y),
    **{name: getattr(Term, f"__{name}__") for name in ("lt", "le", "gt", "ge")},
    "isnan": Term.is_nan,
    "isinf": lambda x: abs(x).equals(math.inf) if x.type.kind == "float" else x.is_nan(),
    "signbit": lambda x: (x.like(1).math("copysign", x) if x.type.kind == "float" else x) < 0,
    "abs": lambda x: _hypot(*x.parts) if x.type.kind == "complex" else abs(x),
    "polar": _polar, "complex": Term.plus_i,
}  # fmt: skip
READERS.update({name: _reader(f, lambda node: node.type) for name, f in _IN_RESULT_TYPE.items()})
READERS.update(
    {name: _reader(f, lambda node: node.operand_type) for name, f in _IN_OPERAND_TYPE.items()}
)

#: PyTorch computes these powers in these ways too.
_POWERS: dict[float, Formula] = {
    2: lambda x: x * x, 3: lambda x: x * x * x, -1: lambda x: 1 / x, -2: lambda x: 1 / (x * x),
    0.5: _math("sqrt"), -0.5: _math("rsqrt"),
}  # fmt: skip


@reads("pow")
def power(x: Tensor | Number, y: Tensor | Number, *, node: Node) -> Tensor:
    if isinstance(y, int | float) and y in _POWERS:
        return on_elements(node, node.type, _POWERS[y], x)
    return on_elements(node, node.type, activations.power, x, y)


@reads("where.self")
def where(condition: Tensor, x: Tensor, y: Tensor, *, node: Node) -> Tensor:
    return lib.apply(Term.select, condition.to(I1), x.to(*node.type), y.to(*node.type))


@reads("view.dtype")
def reinterpret(x: Tensor, dtype: Any, *, node: Node) -> Tensor:
    element = node.type[0]
    if I1 in (x.element, element) and x.element.bytes == element.bytes:
        return x
    return lib.apply(lambda v: v.bitcast(element), x)
