"""Globals, hints and self-checks: the util, ml_program and check dialects."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.errors import Error
from ircomp.frontends.mlir.cursor import Cursor
from ircomp.frontends.mlir.read_core import constant_kind, read_constant
from ircomp.frontends.mlir.reader import Reader, reads
from ircomp.ir import I1, INDEX, AffineMap, Type, Value, compatible
from ircomp.lib.formula import Term, on_terms
from ircomp.lib.normalization import wide_float
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.control import Assert, GlobalLoad, GlobalStore
from ircomp.ops.scalar import Constant
from ircomp.ops.tensor import Barrier, Parameter

GLOBALS = ("util.global", "ml_program.global")


def global_definition(r: Reader) -> tuple[Type, Constant | Parameter | None]:
    """A global's type, and its initial value if it states one."""
    r.skip("WORD")
    r.symbol()
    r.attributes()
    initial = r.enclosed("(", constant_kind) if r.sees("(") else None
    type = r.type() if r.accept(":") else None
    initial = constant_kind(r) if r.accept("=") else initial
    if (type := type or (initial.type if initial else None)) is None:
        raise r.unexpected("a type or a value")
    return type, initial


def _global_named(r: Reader) -> str:
    """The symbol that stands next, or the one whose address does."""
    if not r.sees("VALUE"):
        return r.symbol()
    name: str | None = r.scope.notes.get(r.value())
    if name is None:
        raise Error("expected the result of util.global.address")
    return name


@reads("util.global.address")
def _address(r: Reader) -> Value:
    r.accept("immutable")
    handle = Value(INDEX)
    r.scope.notes[handle] = r.symbol()
    r.skip_rest()
    return handle


@reads("util.global.load", "util.global.load.indirect")
@reads("ml_program.global_load", "ml_program.global_load_const")
def _load_global(r: Reader) -> Value:
    r.accept("immutable")
    loaded = r.b.value(r.scope.load_global(_global_named(r)))
    r.skip_to("->" if r.name.endswith("indirect") else ":")
    return r.result(loaded, r.type())


@reads("util.global.store", "util.global.store.indirect", "ml_program.global_store")
def _store_global(r: Reader) -> Sequence[Value]:
    if r.name.startswith("util"):
        value = r.value()
        _ = r.accept(",")
        name = _global_named(r)
    else:
        name = r.symbol()
        _ = r.accept("=")
        value = r.value()
    r.skip_rest()
    variable = r.scope.load_global(name)
    require(isinstance(variable, GlobalLoad), f"@{name} cannot be stored")
    return r.b.add(GlobalStore(name), [r.result(value, variable.type)])


@reads("util.assume.int")
def _assume(r: Reader) -> list[Value]:
    def assumed(r: Reader) -> Value:
        value = r.value()
        r.take("[" if r.sees("[") else "<")
        return value

    return r.check_all(r.separated(assumed), r.expect(":").types())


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
    wide = wide_float(x.type)
    x, y = x.to(wide), y.to(wide)
    both_nan = x.compare("uno", x) & y.compare("uno", y)
    return x.equals(y) | both_nan | (abs(x - y) < abs(y) * rtol + atol) | (abs(x - y) <= atol)


@reads(*(f"check.expect_{what}" for what in ("true", "false", "all_true")))
@reads(*(f"check.expect_{how}eq{const}" for how in ("", "almost_") for const in ("", "_const")))
def _check(r: Reader) -> Sequence[Value]:
    r.accept("<")
    b, inner = r.b, r.group("(")
    values = [inner.value()]
    if "eq" in r.name:
        inner.expect(",")
        values.append(read_constant(inner) if r.name.endswith("const") else inner.value())
    tolerances = _tolerances(inner)
    inner.finish()
    r.attributes()
    r.check(values[0], r.expect(":").separated(Cursor.type)[0])
    got = values[0]
    wanted = values[-1]
    message = f"{r.name} failed"
    require(compatible(got.type, wanted.type), f"cannot compare {got.type} with {wanted.type}")
    build.assert_shape(b, got.shape, wanted.shape, f"{message}: the shapes differ")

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
