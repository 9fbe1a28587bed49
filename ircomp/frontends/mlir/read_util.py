"""Globals, hints and self-checks: the util, ml_program and check dialects."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.errors import Error
from ircomp.frontends.mlir.cursor import Cursor, Item
from ircomp.frontends.mlir.read_core import colon_type, constant_kind, read_constant
from ircomp.frontends.mlir.read_linalg import accumulator_type
from ircomp.frontends.mlir.reader import Reader, operations, reads
from ircomp.ir import I1, AffineMap, Value, compatible
from ircomp.lib.formula import Term, on_terms
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.control import Assert
from ircomp.ops.scalar import Constant
from ircomp.ops.tensor import Barrier, Parameter

GLOBALS = ("util.global", "ml_program.global")


def _initial_value(r: Reader) -> Constant | Parameter | None:
    while r.sees("WORD"):
        r.take()
    r.symbol()
    r.attributes()
    if r.sees("("):
        return r.enclosed("(", constant_kind)
    if r.accept(":"):
        r.type()
    return constant_kind(r) if r.accept("=") else None


def _stores(item: Item, name: str) -> bool:
    stores = (op for op in operations(item) if op.text.strip('"') == "util.global.store")
    return any(_mentions(op, name) for op in stores)


def _mentions(item: Item, name: str) -> bool:
    is_it = item.kind == "SYMBOL" and item.text[1:].strip('"') == name
    return is_it or any(_mentions(child, name) for child in item.children)


@reads("util.global.load", "ml_program.global_load", "ml_program.global_load_const")
def _load_global(r: Reader) -> Value:
    r.accept("immutable")
    name, key = (name := r.symbol()), ("global", name)
    item = r.scope.definitions.get(name)
    if item is None or item.text not in GLOBALS:
        raise Error(f"undefined global @{name}")
    if key not in r.b.available:
        running = r.scope.notes.get("initializing", [])
        for setter in r.scope.initializers:
            if any(setter is other for other in running) or not _stores(setter, name):
                continue
            inner = r.nested(setter)
            inner.accept("attributes")
            inner.attributes()
            inner.isolated(inner.region_item(), [], initializing=[*running, setter])
    if key not in r.b.available:
        if f"@{name}" not in r.source.expanded:  # Every function shares the one array.
            r.source.expanded[f"@{name}"] = _initial_value(r.nested(item))
        require(r.source.expanded[f"@{name}"], f"the global @{name} has no value")
        r.b.available[key] = (r.b.value(r.source.expanded[f"@{name}"]),)
    return r.check(r.b.available[key][0], colon_type(r))


@reads("util.global.store")
def _store_global(r: Reader) -> Sequence[Value]:
    require(r.scope.notes.get("initializing"), "globals may be stored only in util.initializer")
    value = r.value()
    r.expect(",")
    key = ("global", r.symbol())
    r.b.available[key] = (r.check(value, colon_type(r)),)
    return []


@reads("util.assume.int")
def _assume(r: Reader) -> list[Value]:
    def assumed(r: Reader) -> Value:
        value = r.value()
        r.take("[" if r.sees("[") else "<")
        return value

    values = r.separated(assumed)
    r.expect(":")
    return r.check_all(values, r.types())


@reads("util.unfoldable_constant", "flow.tensor.dynamic_constant")
def _unfoldable(r: Reader) -> Value:
    value = read_constant(r)
    if r.accept("->"):
        type = r.type()
        r.check(value, type)
        # Sizes that come through a barrier stay unknown until the program runs.
        shape = [
            n if isinstance(n, int) else r.b.value(Barrier(), build.index_value(r.b, known)).size
            for n, known in zip(type.shape, value.shape)
        ]
        value = build.reshape(r.b, value, shape)
    return r.b.value(Barrier(), value)


# Checks


def _tolerances(r: Reader) -> dict[str, float]:
    found = {"atol": 1e-4, "rtol": 0.0}
    while r.accept(","):
        name = r.word()
        require(name in found, f"unknown tolerance '{name}'")
        found[name] = r.field({name: r.attribute()}, name, int | float)
    return found


def _close(x: Term, y: Term, atol: float, rtol: float) -> Term:
    wide = accumulator_type(x.type)
    x, y = x.to(wide), y.to(wide)
    both_nan = x.compare("uno", x) & y.compare("uno", y)
    return x.equals(y) | both_nan | (abs(x - y) < abs(y) * rtol + atol) | (abs(x - y) <= atol)


@reads(
    *(f"check.expect_{what}" for what in ("true", "false", "all_true")),
    *(f"check.expect_{how}eq{const}" for how in ("", "almost_") for const in ("", "_const")),
)
def _check(r: Reader) -> Sequence[Value]:
    if r.sees("<"):
        r.take()
    b, inner = r.b, r.group("(")
    values = [inner.value()]
    if "eq" in r.name:
        inner.expect(",")
        values.append(read_constant(inner) if r.name.endswith("const") else inner.value())
    tolerances = _tolerances(inner)
    inner.finish()
    r.attributes()
    r.expect(":")
    r.check(values[0], r.separated(Cursor.type)[0])
    got, wanted, message = values[0], values[-1], f"{r.name} failed"
    require(compatible(got.type, wanted.type), f"cannot compare {got.type} with {wanted.type}")
    for left, right in zip(got.shape, wanted.shape):
        build.assert_equal(b, left, right, f"{message}: the shapes differ")

    def check(x: Term, y: Term, *_: Term) -> Term:
        if "eq" not in r.name:
            holds = x.equals(0) if r.name.endswith("false") else ~x.equals(0)
        elif "almost" in r.name and x.type.kind == "float":
            holds = _close(x, y, **tolerances)
        else:
            holds = x.equals(y)
        b.add(Assert(message), [holds.value])
        return holds

    if got.is_tensor:
        maps = [AffineMap.identity(len(got.shape))] * 3
        build.generic(b, [got, wanted], [build.empty(b, got.shape, I1)], maps, on_terms(b, check))
    else:
        check(Term(b, got), Term(b, wanted))
    return []
