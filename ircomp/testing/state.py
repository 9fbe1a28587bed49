"""Steps of random programs that keep state between calls, or that make some calls fail."""

from __future__ import annotations

from ircomp.ir import DYNAMIC, F32, INDEX, TensorType, Value
from ircomp.ops import build
from ircomp.ops.control import Assert, GlobalLoad, GlobalStore, If
from ircomp.ops.movement import Concat
from ircomp.testing import arithmetic
from ircomp.testing.draft import Draft
from ircomp.testing.layers import product, repeated, replaced, scaled


def _load(d: Draft, name: str) -> Value:
    return d.value(GlobalLoad(name, d.globals[name]))


def _store(d: Draft, name: str, value: Value) -> None:
    """At times only in the calls that ask for it."""

    def store() -> list[Value]:
        d.add(GlobalStore(name), [build.cast(d, value, d.globals[name])])
        return []

    if d.chance(15):
        d.add(If(), [d.condition(70)], [d.block([], store), d.block([], list)])
    else:
        store()


def guard(d: Draft, x: Value) -> Value:
    """An assertion that fails in some calls, on its own or in a body."""
    holds = d.condition(75)

    def body(number: Value) -> Value:
        d.add(Assert("this call is to fail"), [holds])
        return number

    return build.elementwise(d, [x], x.element, body) if d.chance(40) else body(x)


def accumulator(d: Draft, x: Value) -> Value:
    """A global of the type of ``x``, which is combined with it. It may be one that exists."""
    type = TensorType(tuple(d.shape(x)), x.element)
    fitting = [name for name, other in d.globals.items() if other == type]
    name = d.pick(fitting) if fitting and d.chance(60) else d.variable(type)
    old = _load(d, name)
    ops = ["addf", "subf", "maximumf"] if x.element.kind == "float" else ["addi", "subi", "xori"]
    combine = f"arith.{d.pick(ops)}"
    new = build.elementwise(d, [old, x], x.element, lambda a, b: build.scalar(d, combine, a, b))
    match d.below(5):
        case 2:  # A delay: the old value outlives the store.
            _store(d, name, x)
            return old
        case 3:
            d.pool.append(old)
    _store(d, name, new)
    return _load(d, name) if d.chance(20) else new


def _grown(d: Draft, rows: Value, axis: int, most: int | None) -> Value:
    """A global with ``rows`` appended. With ``most``, only so many of the last are kept."""
    shape = [DYNAMIC if a == axis else n for a, n in enumerate(d.shape(rows))]
    type = TensorType(tuple(shape), rows.element)
    name = d.variable(type)
    whole = kept = d.value(Concat(axis), _load(d, name), build.cast(d, rows, type))
    if most is not None:
        count = build.index_value(d, whole.shape[axis])
        length = build.scalar(d, "arith.minsi", count, build.index_value(d, most)).size
        offsets = [count.size - length if a == axis else 0 for a in range(len(shape))]
        kept = build.extract_slice(d, whole, offsets, replaced(whole.shape, axis, length))
    d.add(GlobalStore(name), [kept])
    return whole


def _ring(d: Draft, rows: Value, axis: int, size: int) -> Value:
    """A global of a fixed size, with ``rows`` written at a position that goes round."""
    shape = replaced(d.shape(rows), axis, size)
    name, counter = d.variable(TensorType(tuple(shape), rows.element)), d.variable(INDEX)
    calls = _load(d, counter)
    position = build.scalar(d, "arith.remui", calls, build.index_value(d, size))
    offsets = replaced([0] * len(shape), axis, position.size)
    whole = build.insert_slice(d, rows, _load(d, name), offsets)
    d.add(GlobalStore(name), [whole])
    d.add(GlobalStore(counter), [build.index_value(d, calls.size + 1)])
    return whole


def cache(d: Draft, x: Value) -> Value:
    """Attention of ``x`` over keys and values that each call adds to, as in a decoder."""
    if not 2 <= len(x.shape) <= 4 or 0 in (extents := d.shape(x)) or max(extents) > 70:
        return x
    x = x if x.element.kind == "float" or d.chance(30) else arithmetic.converted(d, x, F32)
    batch = "ab"[: len(x.shape) - 2]
    heads = batch[:-1] if d.chance(30) else batch  # Several queries may share their keys.
    outer, depth, columns = extents[: len(heads)], extents[-1], d.extent(33)
    times = d.pick([n for n in (1, 2, 3) if outer[-1] % n == 0]) if outer else 1
    if times > 1:  # They may also share them through a broadcast.
        outer[-1] //= times
    ring, most = d.pick([(0, None)] * 4 + [(0, 3), (0, 20), (3, None), (17, None)])
    count = 1 if ring else d.pick([1, 3, 18])
    width = d.extent(9)
    tokens = d.argument(d.data([*outer, count, width], x.element), x.element)
    if not ring and not d.chance(20):
        tokens = d.sequence([*outer, count, width], len(outer), x.element)

    def stored(letter: str, extent: int) -> tuple[Value, str]:
        word = heads + "".join(d.shuffled(["t", letter], 40))
        weights = d.given(d.data([width, extent], x.element), x.element)
        rows = product(d, tokens, weights, f"{heads}tw,w{letter}->{word}")
        axis = word.index("t")
        whole = _ring(d, rows, axis, ring) if ring else _grown(d, rows, axis, most)
        return repeated(d, whole, len(outer) - 1, times) if times > 1 else whole, word

    keys, word = stored("k", depth)
    scores = product(d, x, scaled(d, keys), f"{batch}mk,{word}->{batch}mt")
    d.results += [keys] if d.chance(15) else []
    if not d.chance(70):
        d.results.append(scores)
        return x
    if x.element.kind == "float" and d.chance(50):
        pool = list(d.pool)  # Later steps cannot take a tensor whose shape changes between calls.
        scores, d.pool = arithmetic.softmax(d, scores, range(len(x.shape) - 1)), pool
    values, word = stored("n", columns)
    return product(d, scores, values, f"{batch}mt,{word}->{batch}mn")
