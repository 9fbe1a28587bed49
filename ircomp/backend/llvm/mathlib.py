"""Transcendental functions: the common f32 ones as vector code within 4 ULP, the rest from libm.

Polynomials list their coefficients from the constant term up. They are minimax fits, rounded to
f32 one coefficient at a time with the rest fitted again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ircomp.backend.llvm.code import Code, Operand, bits_of, i64, literal
from ircomp.backend.llvm.lanes import Lanes
from ircomp.loops.exponential import EXP_COEFFICIENTS

#: Adding this to a small f32 rounds it to an integer, which the low bits of the sum then hold.
_ROUNDER = 1.5 * 2**23
_SIGN = 1 << 31
#: The high part is short, so that its product with an exponent is exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = math.log(2) - _LN2_HIGH
#: 1/π. The high part has 29 bits, so that its product with an f32 is exact in f64.
_TURN_HIGH, _TURN_LOW = 0.3183098854497075, 7.340831634506093e-10


def extreme(name: str, a: Lanes, b: Lanes | float) -> Lanes:
    """The ``max`` or ``min`` that keeps NaN, and in which -0.0 is below 0.0."""
    b = a.like(b)
    if a.code.target.arch == "aarch64":
        return a.intrinsic(f"{name}imum", b)
    # Each choice here is one instruction, which picks ``a`` if they are equal or unordered.
    beyond = "fcmp ogt" if name == "max" else "fcmp olt"
    a, b = (b, a) if a.known is not None else (a, b)
    if b.known is not None and not math.isnan(b.known):
        wins_ties = b.known == 0 and (math.copysign(1, b.known) > 0) == (name == "max")
        return a.where(b.op(beyond[:-1] + "e" if wins_ties else beyond, a), b)
    # The two orders differ only for NaN, which survives an or, and for zeros of both signs.
    one = a.where(b.op(beyond, a), b).bits()
    other = b.where(a.op(beyond, b), a).bits()
    either = one | other
    if name == "max":
        either ^= (one ^ other) & 1 << bits_of(one.scalar) - 1
    return either.from_bits()


def round_to_even(x: Lanes) -> Lanes:
    """Without an instruction LLVM would call ``roundeven``, which musl and older glibc lack."""
    if x.code.target.features & {"sse4.1", "neon", "simd128"}:
        return x.intrinsic("roundeven")
    # From this on, every float is whole, so adding it does the rounding.
    whole = 2.0**23 if x.scalar == "float" else 2.0**52
    size = abs(x)
    rounded = ((size + whole) - whole).intrinsic("copysign", x)
    return x.where(size.op("fcmp olt", whole), rounded)


def _clamped(x: Lanes, low: float, high: float) -> Lanes:
    return extreme("min", extreme("max", x, low), high)


def _polynomial(x: Lanes, *coefficients: float) -> Lanes:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def _reduced(x: Lanes, bias: int) -> tuple[Lanes, Lanes]:
    """``x = n ln 2 + r``: a float whose low bits are ``n + bias``, and ``r``."""
    biased = x.fma(math.log2(math.e), _ROUNDER + bias)
    n = biased - (_ROUNDER + bias)
    return biased, n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))


def _power(biased: Lanes, r: Lanes, *coefficients: float) -> Lanes:
    """A polynomial in ``r`` times ``2**n``, given ``n + 152``. At the lowest ``n``, -151, this
    gives zero without an underflow, which would take the CPU's slow path."""
    code = r.code
    if "avx512f" in code.target.features and r.operand.lanes >= 16:
        n = biased - (_ROUNDER + 152)
        scaled = _scalef(code, _polynomial(r, *coefficients).operand, n.operand)
        return Lanes(code, scaled).where(n.op("fcmp olt", -150), 0)
    # Two factors reach denormals and infinity. Their exponent fields lack 2 * 127 - 152 in all.
    half = (biased.bits() << 22) & 0x7F800000
    rest = (biased.bits() << 23) - half
    raised = _polynomial(r, *(math.ldexp(coefficient, 102) for coefficient in coefficients))
    return raised * rest.from_bits() * half.from_bits()


def _scalef(code: Code, x: Operand, n: Operand) -> Operand:
    """AVX-512's ``x * 2**n``, whose intrinsic LLVM does not split."""
    if x.lanes == 16:
        every_lane, current_rounding = literal("i16", -1), literal("i32", 4)
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return code.call("float", 16, name, x, n, x, every_lane, current_rounding)
    low, high = (
        _scalef(code, code.shuffle(x, None, half), code.shuffle(n, None, half))
        for half in (range(x.lanes // 2), range(x.lanes // 2, x.lanes))
    )
    return code.shuffle(low, high, range(x.lanes))


def _exp(x: Lanes) -> Lanes:
    biased, r = _reduced(_clamped(x, -104.7, 89), 152)
    return _power(biased, r, *EXP_COEFFICIENTS)


def _exp2(x: Lanes) -> Lanes:
    x = _clamped(x, -151, 128)
    biased = x + (_ROUNDER + 152)
    r = x - (biased - (_ROUNDER + 152))
    return _power(biased, r, 1, 0.6931468, 0.24022238, 0.05550896, 0.009671722, 0.0013224565)


def _expm1(x: Lanes) -> Lanes:
    biased, r = _reduced(_clamped(x, -20, 89), 126)
    tail = _polynomial(r, 0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
    half = (biased.bits() << 23).from_bits()  # Half of 2**n, which may itself overflow.
    result = half.fma(tail.fma(r * r, r), half - 0.5) * 2
    return result.where(abs(x).op("fcmp olt", 2**-25), x)


def _tanh(x: Lanes) -> Lanes:
    """The addition formula on ``|x| = n ln 2 / 2 + r``, whose first part has the tanh
    ``(2**n - 1) / (2**n + 1)``. It flattens quickly enough to need no low part of ln 2."""
    size = extreme("min", abs(x), 10)
    biased = size.fma(2 * math.log2(math.e), _ROUNDER + 127)
    r = (biased - (_ROUNDER + 127)).fma(-math.log(2) / 2, size)
    tanh = r * _polynomial(r * r, 1, -0.3333127, 0.1311044)
    power = (biased.bits() << 23).from_bits()
    below, above = power - 1, power + 1
    result = above.fma(tanh, below) / below.fma(tanh, above)
    return (result.bits() | x.bits() & _SIGN).from_bits()


def _erf(x: Lanes) -> Lanes:
    """``2t / (1 + t**2)`` for a rational ``t = p / q``. That is flat at ±1, so it damps the
    rounding errors which put a plain rational function 6 ULP out, and ends at exactly ±1."""
    x = _clamped(x, -4.2, 4.2)
    square = x * x
    p = x * _polynomial(square, 0.49392235, 0.13016778, 0.01412955, 0.0011120483)
    q = _polynomial(square, 0.87545455, 0.24386977, 0.042418465, 0.0052949204, 8.659355e-05)
    return (p + p) / p.fma(p / q, q)


def _log(x: Lanes) -> Lanes:
    """``x = 2**n m`` with ``m`` within √2 of 1, and ``log m = 2 atanh((m - 1) / (m + 1))``."""
    denormal = x.op("fcmp olt", 2**-126)
    bits = (x * x.like(1).where(denormal, 2**23)).bits()
    exponent = (bits - 0x3F3504F3) & 0xFF800000
    m = (bits - exponent).from_bits()
    n = exponent.op("ashr", 23).cast("sitofp", "float") - x.like(0).where(denormal, 23)
    s = (m - 1) / m.fma(0.5, 0.5)
    square = s * s
    tail = _polynomial(square, 0.08333347, 0.012492995, 0.0023336585)
    result = n.fma(math.log(2), tail.fma(s * square, s))
    result = result.where(x.op("fcmp oeq", 0), -math.inf).where(x.op("fcmp oeq", math.inf), x)
    return (result.bits() | x.op("fcmp ult", 0).cast("sext", "i32")).from_bits()


def _log1p(x: Lanes) -> Lanes:
    total = x + 1
    lost = (x - (total - 1)) / total
    result = _log(total) + lost.where(lost.is_nan(), 0)
    return result.where(x.op("fcmp oeq", 0), x)


def _sine(x: Lanes, name: str) -> Lanes:
    """In f64 and in half turns, where the reduction is exact up to 2**22."""
    wide = x.cast("fpext", "double")
    rounder = 1.5 * 2**52
    turns = wide * _TURN_HIGH
    biased = (turns + 0.5 if name == "cos" else turns) + rounder
    n = biased - rounder
    r = wide.fma(_TURN_LOW, turns - (n - 0.5 if name == "cos" else n))
    sine = r * _polynomial(
        r * r, 3.141592636202414, -5.167709582273074, 2.550067407243434,
        -0.5982255621668702, 0.07752381677759025,
    )  # fmt: skip
    result = (sine.bits() ^ biased.bits() << 63).from_bits().cast("fptrunc", "float")
    return _patched(result, abs(x).op("fcmp ogt", 2**22), f"{name}f", x)


def _arctangent(x: Lanes) -> Lanes:
    """``atan x = π/2 - atan(1/x)``, so the polynomial needs only to reach 1."""
    size = abs(x)
    is_large = size.op("fcmp ogt", 1)
    r = size.where(is_large, x.like(1) / size)
    square = r * r
    angle = (r * square).fma(
        _polynomial(
            square,
            -0.33333153,
            0.19993769,
            -0.14211024,
            0.10665893,
            -0.075519934,
            0.043209426,
            -0.01636652,
            0.0029203598,
        ),
        r,
    )
    return angle.where(is_large, x.like(math.pi / 2) - angle).intrinsic("copysign", x)


def _small_arcsine(x: Lanes) -> tuple[Lanes, Lanes]:
    """Whether ``|x|`` is above a half, and its arcsine, or then that of ``sqrt((1 - |x|) / 2)``,
    which is half of its arccosine."""
    size = abs(x)
    is_large = size.op("fcmp ogt", 0.5)
    gap = size.fma(-0.5, 0.5)
    r = size.where(is_large, gap.intrinsic("sqrt"))
    square = (x * x).where(is_large, gap)
    return is_large, (r * square).fma(
        _polynomial(square, 0.16666752, 0.074953094, 0.045469154, 0.024184743, 0.042158388), r
    )


def _arcsine(x: Lanes) -> Lanes:
    is_large, angle = _small_arcsine(x)
    return angle.where(is_large, angle.fma(-2, math.pi / 2)).intrinsic("copysign", x)


def _arccosine(x: Lanes) -> Lanes:
    is_large, angle = _small_arcsine(x)
    near_an_end = (angle + angle).where(x.op("fcmp olt", 0), angle.fma(-2, math.pi))
    return (x.like(math.pi / 2) - angle.intrinsic("copysign", x)).where(is_large, near_an_end)


def _patched(result: Lanes, wrong: Lanes, name: str, x: Lanes) -> Lanes:
    """Recompute the wrong lanes with libm. The loop over them is a function of its own, which
    takes its vector in memory so that every target can call it."""
    code, lanes = x.code, x.operand.lanes
    function = f"math.each.{name}"
    if function not in code.declarations:
        body = Code(code.target, code.declarations)
        with body.loop(i64(0), Operand("i64", "%count")) as lane:
            place = body.offset(Operand("ptr", "%data"), "float", lane)
            body.store(_libm(name, [Lanes(body, body.load("float", 1, place))]).operand, place)
        code.declarations[function] = (
            f"define internal void @{function}(ptr %data, i64 %count) nounwind {{\n"
            f"{body.text()}\nret void\n}}"
        )
    mask = code.cast("bitcast", wrong.operand, f"i{lanes}", 1)
    count = code.select(code.binary("icmp ne", mask, 0), i64(lanes), i64(0))
    data = code.local("float", lanes)
    code.store(x.operand, data)
    code.call("void", 1, function, data, count)
    return result.where(wrong, Lanes(code, code.load("float", lanes, data)))


def _libm(name: str, xs: Sequence[Lanes]) -> Lanes:
    code, scalar = xs[0].code, xs[0].scalar
    # Declared pure, as nothing reads errno: LLVM may then hoist or drop the calls.
    parameters = ", ".join([scalar] * len(xs))
    code.declarations[name] = f"declare {scalar} @{name}({parameters}) nounwind willreturn readnone"
    calls = [
        code.call(scalar, 1, name, *(code.lane(x.operand, lane) for x in xs))
        for lane in range(xs[0].operand.lanes)
    ]
    return Lanes(code, code.vector(calls))


_VECTORIZED: dict[str, Callable[[Lanes], Lanes]] = {
    "exp": _exp, "exp2": _exp2, "expm1": _expm1, "tanh": _tanh, "erf": _erf,
    "log": _log, "log1p": _log1p, "atan": _arctangent, "asin": _arcsine, "acos": _arccosine,
    "sin": lambda x: _sine(x, "sin"), "cos": lambda x: _sine(x, "cos"),
}  # fmt: skip


def transcendental(name: str, xs: Sequence[Lanes]) -> Lanes:
    """The function that C calls ``name``, on f32 or f64."""
    if xs[0].scalar == "double":
        return _libm(name, xs)
    return _VECTORIZED[name](xs[0]) if name in _VECTORIZED else _libm(f"{name}f", xs)
