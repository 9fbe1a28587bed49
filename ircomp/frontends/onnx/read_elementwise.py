"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from ircomp import lib
from ircomp.analysis.bodies import accumulator_type
from ircomp.dtypes import float_info, named_dtype, rounded
from ircomp.frontends.onnx.files import element_type
from ircomp.frontends.onnx.readers import READERS, Reader, choice, microsoft, reads, scalar
from ircomp.frontends.onnx.strings import Strings
from ircomp.ir import F32, I1, I8, I32, SCALAR_TYPES, ScalarType
from ircomp.lib import activations
from ircomp.lib.formula import Term
from ircomp.lib.tensor import Formula, Tensor
from ircomp.ops.builder import require

_MATH = {
    name: name.lower()
    for name in "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Sin "
    "Sinh Sqrt Tan Tanh".split()
} | {"Round": "roundeven"}

_GELUS = {"none": activations.gelu, "tanh": activations.gelu_by_tanh}

#: Formulas of an element of each input, and of the attributes. Narrow floats are rounded once.
ACTIVATIONS: dict[str, Formula] = {
    "Relu": activations.relu,
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "LeakyRelu": lambda x, *, alpha=0.01: activations.leaky_relu(x, alpha),
    "PRelu": activations.leaky_relu,
    "ThresholdedRelu": lambda x, *, alpha=1.0: (x > alpha).select(x, 0),
    "Elu": lambda x, *, alpha=1.0: activations.elu(x, alpha),
    "Celu": lambda x, *, alpha: x.max(0) + ((x / alpha).math("expm1") * alpha).min(0),
    "Selu": lambda x, *, alpha, gamma: activations.elu(x, alpha) * gamma,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": lambda x: x * (x * (1 / 6) + 0.5).clamp(0, 1),
    "Mish": lambda x: x * activations.softplus(x).math("tanh"),
    "Gelu": lambda x, *, approximate: choice(_GELUS, approximate)(x),
    microsoft("Gelu"): activations.gelu,
    microsoft("BiasGelu"): lambda x, bias: activations.gelu(x + bias),
    microsoft("FastGelu"): lambda x, bias=None: activations.gelu_by_tanh(x + bias if bias else x),
    microsoft("QuickGelu"): lambda x, *, alpha=1.702: x * activations.sigmoid(x * alpha),
}


def _math(name: str) -> Formula:
    return lambda x: x.math(name)


def _shifted(x: Term, by: Term, *, direction: str) -> Term:
    return activations.shifted(x, by, choice({"LEFT": True, "RIGHT": False}, direction))


def _is_infinite(x: Term, *, detect_negative: int, detect_positive: int) -> Term:
    wide = x.cast(accumulator_type(x.type))
    wanted = [
        wide.equals(s * math.inf) for s, on in ((-1, detect_negative), (1, detect_positive)) if on
    ]
    return reduce(operator.or_, wanted, wide < wide)


def _bit_cast(x: Term, *, to: int) -> Term:
    element, unsigned = element_type(to)
    bits = x.cast(element) if I1 in (x.type, element) else x.bitcast(element)
    return Term(x.b, bits.value, unsigned)


_FORMULAS: dict[str, Formula] = {
    **{op: _math(name) for op, name in _MATH.items()},
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul,
    "Neg": operator.neg, "Abs": operator.abs, "Reciprocal": lambda x: 1 / x,
    "Sign": activations.sign, "Pow": activations.power,
    "And": operator.and_, "Or": operator.or_, "Xor": operator.xor, "Not": operator.invert,
    "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor,
    "BitwiseNot": operator.invert, "BitShift": _shifted, "BitCast": _bit_cast,
    "Equal": Term.equals, "Less": operator.lt, "LessOrEqual": operator.le,
    "Greater": operator.gt, "GreaterOrEqual": operator.ge,
    "IsNaN": Term.is_nan, "IsInf": _is_infinite, "Where": Term.select,
}  # fmt: skip


def _reader(formula: Formula, widens: bool) -> Reader:
    @functools.wraps(formula)  # Its signature says what the reader supports.
    def read(*inputs: Tensor, **attributes: Any) -> Tensor:
        bound = partial(formula, **attributes)
        return lib.apply(activations.in_wide_type(bound) if widens else bound, *inputs)

    return read


READERS.update({name: _reader(formula, False) for name, formula in _FORMULAS.items()})
READERS.update({name: _reader(formula, True) for name, formula in ACTIVATIONS.items()})
READERS["Max"] = lambda *inputs: reduce(partial(lib.apply, Term.max), inputs)
READERS["Min"] = lambda *inputs: reduce(partial(lib.apply, Term.min), inputs)
READERS["Sum"] = lambda *inputs: _total(inputs).to(inputs[0].element, inputs[0].unsigned)
READERS["Mean"] = lambda *inputs: (_total(inputs) / len(inputs)).to(inputs[0].element)
READERS["Div"] = lambda x, y: x / lib.checked_divisor(y)


def _total(terms: Sequence[Tensor]) -> Tensor:
    return reduce(operator.add, map(lib.widened, terms))


@reads("Mod")
def modulo(x: Tensor, y: Tensor, *, fmod: int) -> Tensor:
    formula = partial(activations.remainder, like_divisor=not fmod)
    return lib.apply(formula, x, lib.checked_divisor(y))


@reads("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """A bound that is left out is the farthest finite number."""
    low, high = (scalar(bound) if isinstance(bound, Tensor) else bound for bound in (min, max))
    if x.element.kind == "float":
        largest = float(float_info(x.element.dtype).max)
        low, high = -largest if low is None else low, largest if high is None else high

    def formula(element: Term) -> Term:
        element = element if low is None else element.max(low)
        return element if high is None else element.min(high)

    return lib.apply(formula, x)


def _power_of_two(x: Term, saturate: int, round_mode: str) -> Term:
    """As an f8E8M0FNU, which holds an exponent alone."""
    bits = abs(x.cast(F32)).bitcast(I32)
    carry = choice({"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}, round_mode)
    exponent = (bits + carry).op("arith.shrui", 23)
    exponent = (
        exponent.min(254) if saturate else bits.equals(0).select(bits.like(255), exponent.min(255))
    )
    return x.is_nan().select(bits.like(255), exponent).cast(I8).bitcast(SCALAR_TYPES["f8E8M0FNU"])


def _converted(
    x: Tensor, element: ScalarType, unsigned: bool, saturate: int, round_mode: str
) -> Tensor:
    if element is not x.element and element.name == "f8E8M0FNU":
        return lib.apply(lambda v: _power_of_two(v, saturate, round_mode), x)
    if element is not x.element and element.kind == "float" and element.bits <= 8 and saturate:
        wide = x if x.element.kind == "float" else x.to(F32)
        return lib.apply(lambda v: lib.saturated(v, element), wide)
    is_narrowed = x.element.kind == "float" and element.kind == "int" and 1 < element.bits < 8
    # ONNX leaves open what does not fit. Its reference does what ml_dtypes does, which is to wrap
    # around before version 0.7 and to give zero since.
    if is_narrowed and rounded(np.array([9.0], np.float32), named_dtype("int4")) == 0:
        low, high = lib.limits(element, unsigned)
        x = lib.apply(lambda v: ((v >= low) & (v <= high)).select(v, 0), lib.widened(x))
    return x.to(element, unsigned)


@reads("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if isinstance(x, Strings):
        require(to == TensorProto.STRING, "strings cannot be cast to numbers")
        return x
    return _converted(x, *element_type(to), saturate, round_mode)


@reads("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _converted(x, like.element, like.unsigned, saturate, round_mode)
