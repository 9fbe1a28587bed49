"""Elementwise ops. Operands take the result's type, and narrow floats are then computed as f32.

So a number beside an f16 tensor is rounded to f16, except where PyTorch's kernel takes it as a
parameter: a factor, a divisor, or the slope of an activation.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from ircomp import lib
from ircomp.analysis.bodies import accumulator_type
from ircomp.frontends.torch.numbers import Number, floor_divide, term
from ircomp.frontends.torch.readers import READERS, Node, Reader, reads
from ircomp.ir import F64, I1, ScalarType
from ircomp.lib import Tensor, Term, activations
from ircomp.lib.tensor import Formula

Operand: TypeAlias = Tensor | Number
#: An element type, and whether it is unsigned.
Type: TypeAlias = tuple[ScalarType, bool]


def on_elements(
    node: Node, type: Type, formula: Formula, *operands: Operand | None, parameters: int = 0
) -> Tensor:
    """``formula`` of tensors and numbers, as terms of one type. The last ``parameters`` of them are
    not rounded to a narrow float."""
    wide = accumulator_type(type[0])
    unsigned = type[1] or type[0] is I1
    types = [type[0]] * (len(operands) - parameters) + [wide] * parameters

    def converted(x: Number | None, own: ScalarType) -> Term | None:
        return None if x is None else term(node.b, x, own, unsigned).cast(wide, unsigned)

    def body(*elements: Term) -> Term:
        rest = iter(elements)
        given = (next(rest) if isinstance(x, Tensor) else x for x in operands)
        return formula(*map(converted, given, types)).cast(*node.type)

    tensors = [x for x in operands if isinstance(x, Tensor)]
    return lib.apply(body, *tensors) if tensors else lib.generate(node.b, [], body)


def _reader(formula: Formula, type_of: Callable[[Node], Type], parameters: int = 0) -> Reader:
    def read(*operands: Any, node: Node, **named: Any) -> Tensor:
        return on_elements(
            node, type_of(node), partial(formula, **named), *operands, parameters=parameters
        )

    declared = inspect.signature(formula).parameters.values()
    own = inspect.Parameter("node", inspect.Parameter.KEYWORD_ONLY)
    read.__signature__ = inspect.Signature([*declared, own])  # type: ignore[attr-defined]
    return read


def _math(name: str) -> Formula:
    """Integers are rounded already."""
    return lambda x: x.math(name) if x.type.kind != "int" else x


def scaled(x: Term, factor: Number) -> Term:
    return x if factor == 1 else x * term(x.b, factor, x.type)


def _is_infinite(x: Term) -> Term:
    if x.type.kind == "complex":
        real, imaginary = map(_is_infinite, x.parts)
        return real | imaginary
    return abs(x).equals(math.inf) if x.type.kind == "float" else term(x.b, False, I1)


def _clamp(x: Term, low: Term | None, high: Term | None) -> Term:
    x = x if low is None else x.max(low)
    return x if high is None else x.min(high)


def _shift(leftwards: bool) -> Formula:
    return lambda x, by: activations.shifted(x, by, leftwards)


def _exp(x: Term) -> Term:
    if x.type.kind != "complex":
        return x.math("exp")
    return _polar(x.parts[0].math("exp"), x.parts[1])


def _polar(size: Term, angle: Term) -> Term:
    return (size * angle.math("cos")).plus_i(size * angle.math("sin"))


def _hypot(x: Term, y: Term) -> Term:
    """Scaling keeps the squares from overflowing."""
    large = abs(x).op("arith.maxnumf", abs(y))
    small = abs(x).min(abs(y))
    length = large * (1 + (small / large) * (small / large)).math("sqrt")
    return (large.equals(math.inf) | small.equals(0)).select(large, length)


_GELUS = {"none": activations.gelu, "tanh": activations.gelu_by_tanh}
_MATH = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp2 expm1 floor log log10 log1p log2 "
    "rsqrt sin sinh sqrt tan tanh trunc"
)
_IN_RESULT_TYPE: dict[str, Formula] = {
    **{name: _math(name) for name in _MATH.split()},
    "round.default": _math("roundeven"), "exp": _exp,
    "sign": lambda x: activations.sign(x, keeps_nan=False),
    "reciprocal": lambda x: 1 / x,
    "neg": lambda x: x * -1 if x.type.kind == "complex" else -x, "hypot": _hypot,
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
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _shift(leftwards=True)),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift(leftwards=False)),
    "relu": activations.relu, "silu": activations.silu,
    "sigmoid": activations.sigmoid, "gelu": lambda x, *, approximate: _GELUS[approximate](x),
    "_conj": lambda x: x.parts[0].plus_i(-x.parts[1]),
}  # fmt: skip
_IN_OPERAND_TYPE: dict[str, Formula] = {
    "eq": Term.equals, "ne": lambda x, y: ~x.equals(y),
    **{name: getattr(Term, f"__{name}__") for name in ("lt", "le", "gt", "ge")},
    "isnan": Term.is_nan, "isinf": _is_infinite,
    "signbit": lambda x: (x.like(1).math("copysign", x) if x.type.kind == "float" else x) < 0,
    "abs": lambda x: _hypot(*x.parts) if x.type.kind == "complex" else abs(x),
    "polar": _polar, "complex": Term.plus_i,
}  # fmt: skip
READERS.update({name: _reader(f, lambda node: node.type) for name, f in _IN_RESULT_TYPE.items()})
READERS.update(
    {name: _reader(f, lambda node: node.operand_type) for name, f in _IN_OPERAND_TYPE.items()}
)


def _elu(x: Term, alpha: Term, scale: Term, inner: Term) -> Term:
    return (x > 0).select(x, (x * inner).math("expm1") * alpha) * scale


READERS["elu"] = _reader(_elu, lambda node: node.type, parameters=3)
READERS["leaky_relu"] = _reader(activations.leaky_relu, lambda node: node.type, parameters=1)


def _sum(
    combine: Formula, x: Operand, y: Operand, *rest: Number, alpha: Number = 1, node: Node
) -> Tensor:
    """In the overloads for a number, ``alpha`` comes by position."""
    (alpha,) = rest or [alpha]
    if alpha == 1:
        return on_elements(node, node.type, combine, x, y)
    return on_elements(node, node.type, lambda x, y, alpha: combine(x, y * alpha), x, y, alpha)


READERS["add"], READERS["sub"] = partial(_sum, Term.__add__), partial(_sum, Term.__sub__)


def _is_one_number(x: Operand) -> bool:
    return not isinstance(x, Tensor) or set(x.shape) <= {1}


@reads("mul")
def multiply(x: Operand, y: Operand, *, node: Node) -> Tensor:
    x, y = (x, y) if isinstance(x, Tensor) else (y, x)
    return on_elements(node, node.type, Term.__mul__, x, y, parameters=_is_one_number(y))


def _checking_divisor(formula: Formula, divisor: Operand) -> Formula:
    """An integer must not be zero, if anything is divided by it."""
    if isinstance(divisor, Tensor) and divisor.data is not None and divisor.data.all():
        return formula

    def checked(x: Term, y: Term) -> Term:
        if y.type.kind == "int":
            lib.check_that(~y.equals(0), "an integer is divided by zero")
        return formula(x, y)

    return checked


@reads("div")
def divide(x: Operand, y: Operand, *, rounding_mode: str | None = None, node: Node) -> Tensor:
    def truncated(x: Term, y: Term) -> Term:
        """The quotient of two tensors is rounded to their type first."""
        return _math("trunc")(x / y if is_parameter else (x / y).cast(*node.type).cast(x.type))

    is_parameter = _is_one_number(y)
    formula = {None: Term.__truediv__, "floor": floor_divide, "trunc": truncated}[rounding_mode]
    return on_elements(
        node, node.type, _checking_divisor(formula, y), x, y, parameters=is_parameter
    )


def _remainder(like_divisor: bool, x: Operand, y: Operand, *, node: Node) -> Tensor:
    formula = partial(activations.remainder, like_divisor=like_divisor)
    return on_elements(node, node.type, _checking_divisor(formula, y), x, y)


READERS["floor_divide"] = lambda x, y, *, node: divide(x, y, rounding_mode="floor", node=node)
READERS["remainder"], READERS["fmod"] = partial(_remainder, True), partial(_remainder, False)

#: PyTorch computes these powers in these ways too.
_POWERS: dict[float, Formula] = {
    2: lambda x: x * x, 3: lambda x: x * x * x, -1: lambda x: 1 / x, -2: lambda x: 1 / (x * x),
    0.5: _math("sqrt"), -0.5: _math("rsqrt"),
}  # fmt: skip


@reads("pow")
def power(x: Operand, y: Operand, *, node: Node) -> Tensor:
    if isinstance(y, int | float) and y in _POWERS:
        return on_elements(node, node.type, _POWERS[y], x)
    return on_elements(node, node.type, activations.power, x, y)


@reads("ldexp")
def times_power_of_two(x: Tensor, y: Tensor, *, node: Node) -> Tensor:
    """The power alone may be too large for the result's type."""
    return on_elements(node, (F64, False), lambda x, y: x * y.math("exp2"), x, y)


@reads("where.self")
def where(condition: Tensor, x: Tensor, y: Tensor, *, node: Node) -> Tensor:
    return lib.apply(Term.select, condition.to(I1), x.to(*node.type), y.to(*node.type))
