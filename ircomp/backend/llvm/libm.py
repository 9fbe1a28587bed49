"""C's mathematical functions, for a system that has none. They compute in f64, to within a few
units in the last place, so their f32 forms are nearly always correctly rounded."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from inspect import signature

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ircomp.backend.llvm.code import Code, Operand, i64
from ircomp.backend.llvm.lanes import Lanes
from ircomp.backend.llvm.mathlib import extreme
from ircomp.targets import Target

#: A number as the sum of a float and a far smaller one.
Pair = tuple[Lanes, Lanes]

#: The high part has 32 bits, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
#: 1/π is kept in pieces of so many bits. So many of them matter for any one angle.
_PIECE_BITS, _PIECES_USED, _PIECES = 24, 9, 50
#: Beyond this, erfc is zero.
_ERFC_END = 27.5


def _series(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _below(x: Lanes, limit: Lanes | float) -> Lanes:
    return x.op("fcmp olt", limit)


def _equal(x: Lanes, other: Lanes | float) -> Lanes:
    return x.op("fcmp oeq", other)


def _is_special(x: Lanes) -> Lanes:
    return abs(x).op("fcmp ueq", math.inf)


def _signed(size: Lanes, like: Lanes) -> Lanes:
    return size.intrinsic("copysign", like)


def _sqrt(x: Lanes) -> Lanes:
    return x.intrinsic("sqrt")


def _nearest(x: Lanes) -> Lanes:
    return x.intrinsic("roundeven")


# Exact arithmetic


def _sum(a: Lanes, b: Lanes) -> Pair:
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _halves(x: Lanes) -> Pair:
    high = (x.bits() & -(1 << 27)).from_bits()
    return high, x - high


def _product(a: Lanes, b: Lanes) -> Pair:
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _power_of_two(n: Lanes) -> Lanes:
    return (n + 1023 << 52).from_bits()


def _scaled(x: Lanes, n: Lanes) -> Lanes:
    """``x * 2**n``, in two steps that reach denormals and infinity."""
    half = n.op("ashr", 1)
    return x * _power_of_two(half) * _power_of_two(n - half)


def _split(x: Lanes, least: float = 1) -> Pair:
    """A positive ``x`` as ``m * 2**n``, with ``m`` from ``least`` to twice that."""
    is_tiny = _below(x, 2.0**-1000)
    bits = x.where(is_tiny, x * 2.0**100).bits()
    n = (bits - x.like(least).bits()).op("ashr", 52)
    return (bits - (n << 52)).from_bits(), n.where(is_tiny, n - 100)


# Powers and logarithms


def _exp_parts(x: Lanes, low: Lanes | float = 0) -> Pair:
    """``exp(x + low)`` as ``(1 + y) * 2**n``."""
    inside = extreme("min", extreme("max", x, -760), 760)
    n = _nearest(inside * (1 / math.log(2)))
    r = inside - n * _LN2_HIGH - (n * _LN2_LOW - x.like(0).where(_equal(inside, x), x.like(low)))
    y = r + r * r * _series(r, [1 / math.factorial(k) for k in range(2, 14)])
    return y, n.converted("fptosi.sat", "i64")


def _exp_of_sum(x: Lanes, low: Lanes | float) -> Lanes:
    y, n = _exp_parts(x, low)
    return _scaled(y + 1, n)


def exp(x: Lanes) -> Lanes:
    return _exp_of_sum(x, 0)


def expm1(x: Lanes) -> Lanes:
    y, n = _exp_parts(x)
    one = x.like(1)
    result = _scaled(y + (one - _scaled(one, n.like(0) - n)), n)
    return result.where(_below(x, -40), -1).where(_equal(x, 0), x)


def _log_pair(x: Lanes) -> Pair:
    """For a positive number: ``log m = 2 atanh(s)``, where ``s = (m - 1) / (m + 1)``."""
    m, exponent = _split(x, math.sqrt(0.5))
    n = exponent.cast("sitofp", "double")
    above, above_low = _sum(m, x.like(1))
    s = (m - 1) / above
    back, back_low = _product(s, above)
    s_low = (m - 1 - back - back_low - s * above_low) / above
    square = s * s
    tail = s * square * _series(square, [2 / (2 * k + 3) for k in range(12)])
    high, low = _sum(n * _LN2_HIGH, s * 2)
    return _sum(high, low + n * _LN2_LOW + s_low * (square + 1) * 2 + tail)


def _at_the_ends(logarithm: Lanes, x: Lanes) -> Lanes:
    logarithm = logarithm.where(_is_special(x), x).where(_equal(x, 0), -math.inf)
    return logarithm.where(_below(x, 0), math.nan)


def log(x: Lanes) -> Lanes:
    return _at_the_ends(_log_pair(x)[0], x)


def _log_to_base(x: Lanes, base: float) -> Lanes:
    """The quotient is corrected by its remainder, which makes it exact for the base's powers."""
    (high, low), (unit, unit_low) = _log_pair(x), _log_pair(x.like(base))
    quotient = high / unit
    back, back_low = _product(quotient, unit)
    return _at_the_ends(quotient + (high - back - back_low + low - quotient * unit_low) / unit, x)


def log1p(x: Lanes) -> Lanes:
    total, lost = _sum(x.like(1), x)
    return _at_the_ends(_log_pair(total)[0] + lost / total, total).where(_equal(x, 0), x)


def power(x: Lanes, y: Lanes) -> Lanes:
    size = abs(x)
    high, low = _log_pair(size)
    product, rest = _product(_at_the_ends(high, size), y)
    result = _exp_of_sum(product, rest + low * y)
    is_whole = _equal(_nearest(y), y)
    is_odd = is_whole & _nearest(y * 0.5).op("fcmp one", y * 0.5)
    result = result.where(_equal(size, 1) & is_whole, 1)
    result = result.where(is_odd, _signed(result, x))
    result = result.where(_below(x, 0) & _below(size, math.inf) & (is_whole ^ 1), math.nan)
    return result.where(_equal(x, 1) | _equal(y, 0), 1)


def cbrt(x: Lanes) -> Lanes:
    root = exp(log(abs(x)) / 3)
    root -= (root - abs(x) / (root * root)) / 3
    return _signed(root, x).where(_is_special(x) | _equal(x, 0), x)


# Hyperbolic functions


def _half_exp(x: Lanes) -> Lanes:
    y, n = _exp_parts(x)
    return _scaled(y + 1, n - 1)


def sinh(x: Lanes) -> Lanes:
    t = expm1(abs(x))
    return _signed(_half_exp(abs(x)).where(_below(t, 2.0**60), (t + t / (t + 1)) * 0.5), x)


def cosh(x: Lanes) -> Lanes:
    half = _half_exp(abs(x))
    return half + x.like(0.25) / half


def tanh(x: Lanes) -> Lanes:
    t = expm1(abs(x) * -2)
    return _signed(t / (t + 2), x)


def _or_log_of_twice(result: Lanes, x: Lanes) -> Lanes:
    """Where the square of ``x`` could overflow."""
    return result.where(x.op("fcmp ogt", 2.0**30), log(x) + math.log(2))


def asinh(x: Lanes) -> Lanes:
    return _signed(_or_log_of_twice(log1p(abs(x) + x * x / (_sqrt(x * x + 1) + 1)), abs(x)), x)


def acosh(x: Lanes) -> Lanes:
    t = (x - 1).where(_below(x, 1), math.nan)
    return _or_log_of_twice(log1p(t + _sqrt(t * (t + 2))), x)


def atanh(x: Lanes) -> Lanes:
    return _signed(log1p(abs(x) * 2 / (x.like(1) - abs(x))) * 0.5, x)


# Angles


@cache
def _inverse_of_pi() -> list[int]:
    """Its pieces, from Machin's formula."""
    one = 1 << _PIECE_BITS * (_PIECES + 2)

    def arccotangent(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(300))

    inverse = one * one // (16 * arccotangent(5) - 4 * arccotangent(239))
    return [(inverse << _PIECE_BITS * n) // one % (1 << _PIECE_BITS) for n in range(1, _PIECES + 1)]


def _quarter_turns(x: Lanes) -> Pair:
    """``x = n π/2 + r``, however large it is. The first pieces of 1/π would only add whole turns,
    and the products with the others are exact."""
    code = x.code
    listed = ", ".join(f"i32 {piece}" for piece in _inverse_of_pi())
    code.declarations["pieces"] = f"@pieces = private constant [{_PIECES} x i32] [{listed}]"
    first = ((abs(x).bits() >> 52) - 1076).intrinsic("smax", 0) / _PIECE_BITS
    pieces = code.offset(Operand("ptr", "@pieces"), "i32", first.operand)
    halves = _halves(x * _power_of_two(first * -_PIECE_BITS))
    total = lost = x.like(0)
    for number in range(_PIECES_USED):
        piece = Lanes(code, code.load("i32", 1, code.offset(pieces, "i32", number)))
        for half in halves:
            turns = half * (piece.cast("sitofp", "double") * 2.0 ** (-_PIECE_BITS * (number + 1)))
            total, error = _sum(total, turns - _nearest(turns * 0.5) * 2)
            lost += error
    n = _nearest(total * 2)
    rest = (total - n * 0.5 + lost) * math.pi
    return n.converted("fptosi.sat", "i64"), rest.where(_below(abs(x), math.pi / 4), x)


def _sine(n: Lanes, r: Lanes) -> Lanes:
    """Of ``n π/2 + r``."""
    terms = [(-1) ** (k // 2) / math.factorial(k) for k in range(18)]
    sine = r * _series(r * r, terms[1::2])
    cosine = _series(r * r, terms[::2])
    result = sine.where((n & 1).op("icmp ne", 0), cosine)
    return result.where((n & 2).op("icmp ne", 0), -result)


def sin(x: Lanes) -> Lanes:
    return _sine(*_quarter_turns(x))


def cos(x: Lanes) -> Lanes:
    n, r = _quarter_turns(x)
    return _sine(n + 1, r)


def tan(x: Lanes) -> Lanes:
    n, r = _quarter_turns(x)
    return _sine(n, r) / _sine(n + 1, r)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    """Within an eighth of a turn, and there from the nearer end."""
    is_steep = _below(abs(x), abs(y))
    slope = (abs(y) / abs(x)).where(is_steep, abs(x) / abs(y))
    slope = slope.where(_equal(abs(x), abs(y)), x.like(1).where(_equal(x, 0), 0))
    is_low = _below(slope, math.sqrt(2) - 1)
    r = ((slope - 1) / (slope + 1)).where(is_low, slope)
    angle = r * _series(r * r, [(-1) ** k / (2 * k + 1) for k in range(21)])
    angle = (angle + math.pi / 4).where(is_low, angle)
    angle = angle.where(is_steep, x.like(math.pi / 2) - angle)
    return _signed(angle.where(x.bits().op("icmp slt", 0), x.like(math.pi) - angle), y)


def _other_leg(x: Lanes) -> Lanes:
    return _sqrt((x.like(1) - x) * (x + 1))


# The error function


@cache
def _erfc_polynomial() -> list[float]:
    """``erfc(x) exp(x²) (1 + 2x)`` is nearly flat in ``t = (x - 4) / (x + 4)``."""

    def flat(t: float) -> float:
        x = 4 * (1 + t) / (1 - t)
        if x < 2:
            return math.erfc(x) * math.exp(x * x) * (1 + 2 * x)
        fraction = x
        for k in range(200, 0, -1):
            fraction = x + k / 2 / fraction
        return (1 + 2 * x) / fraction / math.sqrt(math.pi)

    fitted = Chebyshev.interpolate(lambda points: np.array([flat(t) for t in points]), 23)
    return [float(coefficient) for coefficient in fitted.convert(kind=Polynomial).coef]


def erfc(x: Lanes) -> Lanes:
    size = extreme("min", abs(x), _ERFC_END)
    flat = _series((size - 4) / (size + 4), _erfc_polynomial())
    tail = flat / (size * 2 + 1) * _exp_of_sum(*_product(-size, size))
    return tail.where(_below(x, 0), x.like(2) - tail)


def erf(x: Lanes) -> Lanes:
    terms = [Fraction((-1) ** k, math.factorial(k) * (2 * k + 1)) for k in range(19)]
    small = x * _series(x * x, [term * 2 / math.sqrt(math.pi) for term in terms])
    return _signed(x.like(1) - erfc(abs(x)), x).where(_below(abs(x), 1), small)


# Rounding


def fmod(x: Lanes, y: Lanes) -> Lanes:
    """Long division, in which each subtraction is exact."""
    code = x.code
    _, top = _split(abs(x))
    digits, bottom = _split(abs(y))
    rest, step = code.local("double"), code.local("double")
    code.store(abs(x).operand, rest)
    code.store(_scaled(digits, top).operand, step)
    with code.loop(i64(0), (top - bottom + 1).operand):
        left, taken = (Lanes(code, code.load("double", 1, place)) for place in (rest, step))
        code.store((left - taken).where(_below(left, taken), left).operand, rest)
        code.store((taken * 0.5).operand, step)
    result = _signed(Lanes(code, code.load("double", 1, rest)), x)
    return result.where(_is_special(x) | y.op("fcmp ueq", 0), math.nan)


def round_away(x: Lanes) -> Lanes:
    whole = x.intrinsic("trunc")
    return whole.where(abs(x - whole).op("fcmp oge", 0.5), whole + _signed(x.like(1), x))


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    product, low = _product(a, b)
    total, lost = _sum(product, c)
    rest = lost + low
    return (total + rest).where(_is_special(rest) | _equal(rest, 0), total)


def ldexp(x: Lanes, n: Lanes) -> Lanes:
    n = n.cast("fptosi", "i64").intrinsic("smin", 4000).intrinsic("smax", -4000)
    return _scaled(_scaled(x, n / 2), n - n / 2)


_ON_DOUBLES: dict[str, Callable[..., Lanes]] = {
    **{f.__name__: f for f in (exp, expm1, log, log1p, cbrt, sin, cos, tan, atan2, erf, erfc)},
    **{f.__name__: f for f in (sinh, cosh, tanh, asinh, acosh, atanh, fmod, fma, ldexp)},
    "pow": power,
    "round": round_away,
    "exp2": lambda x: power(x.like(2), x),
    "exp10": lambda x: power(x.like(10), x),
    "log2": lambda x: _log_to_base(x, 2),
    "log10": lambda x: _log_to_base(x, 10),
    "atan": lambda x: atan2(x, x.like(1)),
    "asin": lambda x: atan2(x, _other_leg(x)),
    "acos": lambda x: atan2(_other_leg(x), x),
}
#: By C's name: the formula, and the type of its operands.
FUNCTIONS = {
    name + suffix: (formula, scalar)
    for name, formula in _ON_DOUBLES.items()
    for suffix, scalar in (("", "double"), ("f", "float"))
}


def module_of(names: Sequence[str], target: Target) -> str:
    """LLVM IR that defines these ``FUNCTIONS``. A parameter named ``n`` is C's ``int``."""
    declarations: dict[str, str] = {}
    definitions = []
    for name in names:
        formula, scalar = FUNCTIONS[name]
        code = Code(target, declarations)
        given = [
            Operand("i32" if x == "n" else scalar, f"%{x}") for x in signature(formula).parameters
        ]
        wide = (code.cast("sitofp" if x.scalar == "i32" else "fpext", x, "double") for x in given)
        result = formula(*(Lanes(code, x) for x in wide)).cast("fptrunc", scalar)
        code.line(f"ret {result.operand}")
        head = f"define hidden {scalar} @{name}({', '.join(map(str, given))}) nounwind"
        definitions.append(f"{head} {{\n{code.text()}\n}}")
    return "\n".join([*definitions, *declarations.values()])
