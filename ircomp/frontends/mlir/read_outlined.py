"""Input that IREE has begun to compile. Dispatches are inlined and HAL wrappers dropped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ircomp.errors import Error
from ircomp.frontends.mlir.cursor import Item
from ircomp.frontends.mlir.read_core import dim_of, dropped_axes, empty_of
from ircomp.frontends.mlir.reader import Reader, operations, reads
from ircomp.ir import I32, INDEX, Op, Value
from ircomp.ops import build
from ircomp.ops.builder import require, sizes_of
from ircomp.ops.movement import ExtractSlice, InsertSlice

_DIALECTS = ("flow", "iree_tensor_ext")


@dataclass
class _Binding:
    """What a dispatch's tensor argument holds now, and the block that may store to it."""

    contents: Value
    block: list[Op]


def _results(r: Reader, operands: Sequence[Value]) -> list[Value | int]:
    """Each result's initial value, or the position of the operand that it overwrites."""

    def shaped(inner: Reader) -> Value:
        type = inner.tensor_type()
        return empty_of(inner, type, inner.dims())

    def result(inner: Reader) -> Value | int:
        if not inner.sees("VALUE"):
            return shaped(inner)
        tied = inner.value()
        require(tied in operands and tied.is_tensor, "a result can be tied only to an operand")
        if inner.accept("as"):
            inner.type()
        inner.dims()
        return len(operands) - 1 - operands[::-1].index(tied)

    r.expect(":", "(", "->")
    return r.listed("(", result) if r.sees("(") else [result(r)]


def _inline(
    r: Reader, operands: Sequence[Value], results: Sequence[Value | int], body: Reader
) -> list[Value]:
    require("dispatch" not in r.scope.notes, "a dispatch cannot hold another")
    passed = [*operands, *(value for value in results if isinstance(value, Value))]
    names = body.value_names()  # Their types follow from what is passed.
    require(len(names) == len(passed), f"the dispatch takes {len(names)} values, not {len(passed)}")
    if body.accept("attributes"):
        body.take("{")
    handles = [Value(INDEX) if value.is_tensor else value for value in passed]
    bindings = {h: _Binding(v, r.b.ops) for h, v in zip(handles, passed) if v.is_tensor}
    body.isolated(body.region_item(), zip(names, handles), dispatch=bindings)
    written = [handles[n if isinstance(n, int) else passed.index(n)] for n in results]
    return [bindings[handle].contents for handle in written]


def _nested_ops(item: Item) -> Iterator[Item]:
    for inner in operations(item):
        yield from _nested_ops(inner) if inner.text.endswith("module") else [inner]


def _entry_point(r: Reader) -> Reader:
    """A reader at the arguments of the function that ``@executable::@export`` names."""
    executable, _, name = (r.group("{") if r.sees("{") else r).symbol_path().partition("::")
    found = r.scope.definitions.get(executable)
    functions = {}
    for inner in map(r.nested, _nested_ops(found) if found else []):
        inner.skip("WORD")
        if inner.parent.text.endswith("func"):
            functions[inner.symbol()] = inner
        elif inner.sees("SYMBOL"):
            function = inner.symbol()
            if inner.accept("as") and inner.enclosed("(", Reader.string) == name:
                name = function
    if name not in functions:
        raise Error(f"undefined entry point @{executable}::@{name}")
    return functions[name]


@reads("flow.dispatch", "flow.dispatch.workgroups")
def _dispatch(r: Reader) -> list[Value]:
    body = _entry_point(r) if r.name == "flow.dispatch" else r
    r.optional("[", Reader.size)
    operands = r.listed("(", Reader.value)
    results = _results(r, operands)
    if body is r:
        if r.accept("attributes"):
            r.take("{")
        r.expect("=")
    values = _inline(r, operands, results, body)
    if r.accept("count"):
        r.skip_rest()
    return values


def _binding(r: Reader) -> _Binding:
    found: _Binding | None = r.scope.notes.get("dispatch", {}).get(r.value())
    if found is None:
        raise Error("expected a tensor argument of a dispatch")
    return found


def _window(r: Reader, whole: Value) -> tuple[list[Value], list[Value]]:
    """The sizes, and all three lists. Both are empty where the window is the whole tensor."""
    names = ("offsets", "sizes", "strides")
    lists = [r.mixed() if r.accept(",", name, "=") else [] for name in names]
    offsets, sizes, strides = map(sizes_of, lists)
    if set(offsets) <= {0} and set(strides) <= {1} and sizes in ((), whole.shape):
        return [], []
    return lists[1], [value for part in lists for value in part]


@reads(*(f"{dialect}.dispatch.tensor.load" for dialect in _DIALECTS))
def _load(r: Reader) -> Value:
    value = _binding(r).contents
    sizes, window = _window(r, value)
    r.skip_to("->")
    type = r.tensor_type()
    if window or len(type.shape) != len(value.shape):
        sizes = sizes or build.sizes(r.b, value.shape)
        window = window or _whole(sizes)
        value = r.b.value(ExtractSlice(dropped_axes(sizes, type)), value, *window)
    return r.result(value, type)


def _whole(sizes: Sequence[Value]) -> list[Value]:
    return [*(Value.literal(0) for _ in sizes), *sizes, *(Value.literal(1) for _ in sizes)]


@reads(*(f"{dialect}.dispatch.tensor.store" for dialect in _DIALECTS))
def _store(r: Reader) -> Sequence[Value]:
    value, binding = r.value(), _binding(r.expect(","))
    into = binding.contents
    is_tiled = binding.block is not r.b.ops
    require(not is_tiled, "a dispatch that stores inside a loop or branch is tiled already")
    sizes, window = _window(r, into)
    r.stated(value)
    r.skip_rest()
    if window or value.shape != into.shape or value.element is not into.element:
        sizes = sizes or build.sizes(r.b, into.shape)
        kind = InsertSlice(dropped_axes(sizes, value.type))
        value = r.b.value(kind, value, into, *(window or _whole(sizes)))
    binding.contents = value
    return []


@reads("flow.dispatch.tie_shape", "hal.tensor.export")
@reads(*(f"{dialect}.dispatch.workload.ordinal" for dialect in _DIALECTS))
def _first_operand(r: Reader) -> Value:
    r.skip("WORD", "(", "=>")
    value = r.value()
    r.skip_rest()
    return value


# The HAL. A buffer view is read as the tensor in it, and a fence or a device as the index 0.


def imported(r: Reader) -> str:
    """Step over hal.tensor.import up to its type, and return the name of what it imports."""
    r.skip("WORD", "(", "=>")
    name = r.take("VALUE", "a buffer view").text[1:]
    r.skip_to("->")
    return name


@reads("hal.tensor.import")
def _import(r: Reader) -> Value:
    value = _first_operand(r.nested(r.parent))
    imported(r)
    type = r.tensor_type()
    if r.accept("as"):
        type = r.tensor_type()
    r.dims()
    return r.result(value, type)


@reads("hal.buffer_view.dim")
def _buffer_dim(r: Reader) -> Value:
    view, axis = r.enclosed("<", Reader.typed_value), r.enclosed("[", Reader.size)
    return r.stated(dim_of(r.b, view, build.index_value(r.b, axis.size)))


@reads("hal.tensor.barrier")
def _join(r: Reader) -> list[Value]:
    values = r.operands("join")
    r.skip_rest()
    return values


@reads("util.null", "hal.devices.get", "hal.fence.create", "hal.fence.await")
def _nothing_to_wait_for(r: Reader) -> Value:
    r.skip_rest()
    return build.constant(r.b, I32 if r.name == "hal.fence.await" else INDEX, 0)


@reads("hal.fence.signal")
def _signal(r: Reader) -> Sequence[Value]:
    r.skip_rest()
    return []
