"""Along which dim each state grows, and which is its batch: what ``truncate`` and ``select`` need.

Both are read from a module that has been through ``normalize``, where a function loads its state
at its start and stores it at its end. Where an answer would be a guess, they raise ``Error``.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from ircomp.analysis.planned import states_kernels
from ircomp.errors import Error
from ircomp.ir import Function, Module, Size, Value, index
from ircomp.ops.control import Dispatch, GlobalLoad, GlobalStore
from ircomp.ops.encoding import AnyEncodingChange
from ircomp.ops.movement import AnyReshape, Concat, ExtractSlice
from ircomp.ops.scalar import is_wide_integer

#: The global of a ``--state`` pair is called after its argument, behind this.
PAIR_PREFIX = "state."
#: The counters of random ops. They belong to no position and no row.
_RANDOM_PREFIX = "random."


def state_name(symbol: str) -> str:
    """A global as messages call it."""
    return f"the state {symbol.removeprefix(PAIR_PREFIX)!r}"


def _origin(value: Value) -> Value:
    """The value that ``value`` repeats, perhaps in another encoding or with renamed extents."""
    while op := value.owner:
        if isinstance(op.kind, Dispatch):
            value = op.regions[0].results[op.results.index(value)]
        elif isinstance(op.kind, AnyEncodingChange) or (
            isinstance(op.kind, AnyReshape) and _has_same_dims(value, op.operands[0])
        ):
            value = op.operands[0]
        else:
            break
    return value


def _has_same_dims(a: Value, b: Value) -> bool:
    pairs = zip(a.shape, b.shape)
    return len(a.shape) == len(b.shape) and all(
        m == n or not (isinstance(m, int) or isinstance(n, int)) for m, n in pairs
    )


def _is_load(value: Value, symbol: str) -> bool:
    kind = _origin(value).kind
    return isinstance(kind, GlobalLoad) and kind.symbol == symbol


def _updates(function: Function) -> Iterator[tuple[str, Value]]:
    """Each global that a call changes, with its new value."""
    for op in () if function.initializes else function.body.ops:
        if isinstance(op.kind, GlobalStore):
            symbol = op.kind.symbol
            (value,) = op.operands
            if not symbol.startswith(_RANDOM_PREFIX) and not _is_load(value, symbol):
                yield symbol, value


def _appended_axis(symbol: str, value: Value) -> int | None:
    """The axis along which ``value`` is the global's old value, or the start of that, and more."""
    concat = _origin(value).owner
    if concat is None or not isinstance(concat.kind, Concat):
        return None
    old = _origin(concat.operands[0])
    if (cut := old.owner) and isinstance(cut.kind, ExtractSlice) and not cut.kind.dropped:
        is_start = all((first, step) == (0, 1) for first, _, step in cut.kind.window(cut))
        old = cut.operands[0] if is_start else old
    axis = concat.kind.axis
    return axis if _is_load(old, symbol) and not isinstance(old.shape[axis], int) else None


def _require_state(module: Module, verb: str) -> None:
    if all(symbol.startswith(_RANDOM_PREFIX) for symbol in module.globals):
        raise Error(f"cannot {verb}: the program has no state")
    if states_kernels(module):
        raise Error(f"cannot {verb}: the program's source has its state packed already")


def _agreed(axes: Iterable[tuple[str, int]], verb: str) -> dict[str, int]:
    found: dict[str, int] = {}
    for symbol, axis in axes:
        if found.setdefault(symbol, axis) != axis:
            raise Error(f"cannot {verb} {state_name(symbol)}: functions disagree on its dims")
    return found


def growing_axes(module: Module) -> dict[str, int]:
    """The axis of each global that is appended to. What a function that appends does to any other
    state could not be undone. State that only other functions store stays as it is."""
    _require_state(module, "truncate")
    updates = [
        {symbol: _appended_axis(symbol, value) for symbol, value in _updates(function)}
        for function in module.functions
    ]
    appending = [own for own in updates if any(axis is not None for axis in own.values())]
    found = []
    for symbol, axis in (pair for own in appending or updates for pair in own.items()):
        if axis is None:
            raise Error(f"cannot truncate {state_name(symbol)}: calls do not just append to it")
        found.append((symbol, axis))
    if not found:
        raise Error("cannot truncate: no state grows")
    return _agreed(found, "truncate")


def _batch_of(function: Function, stored: Iterable[Value]) -> Size | None:
    """The first of the arguments' leading dynamic extents that the state has too."""
    kept = {extent for value in stored for extent in value.shape}
    for arg in function.body.args:
        for extent in itertools.takewhile(lambda n: not isinstance(n, int), arg.shape):
            if extent in kept:
                return extent
    return None


def _batch_axes_in(function: Function) -> Iterator[tuple[str, int]]:
    updates = dict(_updates(function))
    batch = _batch_of(function, updates.values())
    if batch is None:
        return
    given = index.leaves(*(extent for arg in function.body.args for extent in arg.shape))
    for symbol, value in updates.items():
        sizes = [value.size] if is_wide_integer(value.type) else value.shape
        growing = _appended_axis(symbol, value)
        related = [n for n, size in enumerate(sizes) if index.leaves(size) & index.leaves(batch)]
        others = index.leaves(*(size for n, size in enumerate(value.shape) if n != growing))
        if len(related) == 1 and value.is_tensor and sizes[related[0]] == batch:
            yield symbol, related[0]
        elif related or not others <= given:
            raise Error(f"cannot select rows of {state_name(symbol)}: no one dim is its batch")


def batch_axes(module: Module) -> dict[str, int]:
    """The axis of each global that has a row for each row of the arguments. The others are shared
    by all rows."""
    _require_state(module, "select rows")
    axes = (pair for function in module.functions for pair in _batch_axes_in(function))
    if found := _agreed(axes, "select rows of"):
        return found
    first = next(symbol for symbol in module.globals if not symbol.startswith(_RANDOM_PREFIX))
    raise Error(
        f"cannot select rows of {state_name(first)}: "
        "it shares no dynamic batch dim with the arguments"
    )
