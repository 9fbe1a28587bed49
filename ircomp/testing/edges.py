"""A scalar op on the numbers at which ops that look alike differ."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from ircomp.dtypes import float_info, rounded
from ircomp.errors import Error
from ircomp.interp.scalars import wrapped
from ircomp.ir import Array, Value
from ircomp.ir.types import I1, INDEX, SCALAR_TYPES, ScalarType
from ircomp.ops import build
from ircomp.ops.scalar import PREDICATES, SIGNATURES, Scalar
from ircomp.testing import arithmetic
from ircomp.testing.draft import Draft

_TYPES = {
    "f": "f32 f32 f32 f64 f16 bf16",
    "i": "i32 i32 i8 i8 i64 i64 i16 i4 i1",
    "c": "complex<f32> complex<f64>",
    "b": "i1",
    "a": "f32 f32 i32 i32 f64 i64 f16 bf16 i16 i8",
}
#: What rewrites look for in a constant operand.
_CONSTANTS: dict[str, list[float]] = {
    "int": [0, 1, 2, -1, 0, 4, 8, 3, -2],
    "float": [0, 1, 2, -0.0, -1, 0, 0.5, 3],
}
#: Ties of rounding, the float below a half, and numbers that narrower types cannot hold.
_FLOATS = [1, 2, 0, -0.0, -1, np.nan, np.inf, -np.inf, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -7, 1e-5]
_FLOATS += [0.49999997, 100, 300, 2**23 + 1, 3e9]
_MOST_COMBINATIONS = 1000

#: An op with the types of its operands.
Form = tuple[Scalar, tuple[ScalarType, ...]]


@cache
def _forms(name: str) -> list[Form]:
    """Each way to type the op, the commonest first. A form that is listed twice is likelier."""
    operands, result = SIGNATURES[name].split(":")
    letters = list(dict.fromkeys(operands + (result if result.isupper() else "")))
    options = [[SCALAR_TYPES[type] for type in _TYPES[x.lower()].split()] for x in letters]
    choices = list(itertools.product(*options))
    if "index_cast" in name:
        choices = [pair for type in options[0] for pair in ((type, INDEX), (INDEX, type))]
    forms = []
    for choice in choices:
        types = dict(zip(letters, choice))
        kind = Scalar(name, types.get(result) if result.isupper() else None, _first_predicate(name))
        with suppress(Error):
            kind.result_type(taken := tuple(types[letter] for letter in operands))
            if kind.to is not taken[0]:
                forms.append((kind, taken))
    return forms


def _first_predicate(name: str) -> str | None:
    return PREDICATES[name][0] if name in PREDICATES else None


def any_form(d: Draft, forms: Sequence[Form]) -> Form:
    kind, types = d.pick(forms)
    if kind.predicate:
        kind = Scalar(kind.op, predicate=d.pick(PREDICATES[kind.op]))
    return kind, types


def _edge_values(d: Draft, type: ScalarType) -> Array:
    if type is I1:
        return np.array([False, True])
    if type.kind == "int":
        most = 2 ** (type.bits - 1)
        small = [1, 2, 0, -1, -2, 3, -3, 7, -7, 8, 100, -100, type.bits - 1, type.bits, 2**24 + 1]
        anywhere = d.random.integers(-most, most, 4)
        return wrapped(np.array([*small, -most, 1 - most, most - 1, *anywhere]), type)
    limits = float_info(type.dtype)
    extremes = [float(limits.tiny), float(limits.max), -float(limits.max)]
    numbers = np.array([*_FLOATS, *extremes, *d.random.normal(size=4)])
    if type.kind == "complex":
        pairs = np.stack([numbers, np.roll(numbers, 1)], axis=-1)
        return pairs.astype(limits.dtype).view(type.dtype)[:, 0]
    return rounded(numbers, type.dtype)


def _combinations(d: Draft, types: Sequence[ScalarType]) -> list[Value]:
    """Vectors in which each edge value of one meets each of the others'."""
    grids = [grid.ravel() for grid in np.meshgrid(*(_edge_values(d, type) for type in types))]
    kept = np.sort(d.random.permutation(len(grids[0]))[:_MOST_COMBINATIONS])
    return [d.argument(grid[kept], type) for grid, type in zip(grids, types)]


def _applied(d: Draft, form: Form, given: Sequence[Value], wanted: Sequence[str]) -> Value:
    """The op on ``given``. One operand may be a constant, another operand, or a further op."""
    (kind, types), operands = form, list(given)
    number = len(types) - 1 - (d.below(len(types)) if d.chance(30) else 0)
    type = types[number]
    alike = [value for value in given if value.type is type]
    match d.below(10):
        case 4 | 5 | 6 if len(types) > 1 and type.kind in _CONSTANTS:
            operands[number] = build.constant(d, type, d.pick(_CONSTANTS[type.kind]))
        case 7:
            operands[number] = alike[0]
        case 8 | 9:
            simple = ["arith.negf", "arith.mulf", "arith.addf", "arith.muli", "arith.subi"]
            inner = [
                (other, taken)
                for name in (*wanted, *wanted, *simple)
                for other, taken in dict.fromkeys(_forms(name))
                if set(taken) == {type} and other.result_type(taken) is type
            ]
            if inner:
                other, taken = d.pick(inner)
                operands[number] = d.value(other, *(d.pick(alike) for _ in taken))
    return d.value(kind, *operands)


def _mapped(d: Draft, form: Form, ins: Sequence[Value], wanted: Sequence[str]) -> Value:
    result = form[0].result_type(form[1])
    return build.elementwise(d, ins, result, lambda *args: _applied(d, form, args, wanted))


def on_edges(d: Draft, name: str, wanted: Sequence[str] = ()) -> None:
    """Add a result that is the op on edge values. Nothing comes after it that could hide an error.

    ``wanted`` are other ops that it may be combined with.
    """
    form = any_form(d, _forms(name))
    d.results.append(_mapped(d, form, _combinations(d, form[1]), wanted))


def on_numbers(d: Draft, name: str) -> None:
    """Add a result that is the op outside any body."""
    form = any_form(d, _forms(name))
    numbers = (np.asarray(d.random.choice(_edge_values(d, type))) for type in form[1])
    given = [d.argument(x, type, scalar=True) for x, type in zip(numbers, form[1])]
    d.results.append(_applied(d, form, given, ()))


def forms_giving(name: str, element: ScalarType) -> list[Form]:
    """Those that tensors of real numbers can take."""
    giving = ((kind, types) for kind, types in _forms(name) if kind.result_type(types) is element)
    return [form for form in giving if not any(t is INDEX or t.kind == "complex" for t in form[1])]


def on_tensor(d: Draft, x: Value, name: str, wanted: Sequence[str] = ()) -> Value:
    """The op as one more step of a chain."""
    forms = [
        (kind, types)
        for kind, types in _forms(name)
        if not any(t is INDEX or t.kind == "complex" for t in (*types, kind.result_type(types)))
    ]
    if not forms:
        return x
    form = any_form(d, [form for form in forms if form[1][0] is x.element] or forms)
    others = [d.operand(d.shape(x), type) for type in form[1][1:]]
    return _mapped(d, form, [arithmetic.converted(d, x, form[1][0]), *others], wanted)
