"""``context_copy``, ``context_truncate`` and ``context_select``: loops over a table of the state.

Each checks its arguments and finds its memory before it changes anything, so a failure leaves the
state as it was. They work on the bytes as they lie, whatever the element type and the layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ircomp.backend.emit import host_state
from ircomp.backend.emit.runtime_calls import (
    CONTEXT,
    PARAMETERS,
    Room,
    make_room,
    note_sizes,
)
from ircomp.backend.emit.statements import SLOT
from ircomp.backend.emit.unit import Unit
from ircomp.backend.llvm.code import Code, Operand, i64, literal
from ircomp.ir import TensorType, Type
from ircomp.loops.nodes import Failure
from ircomp.plan.branching import Branching, Change, PackedAxis
from ircomp.runtime.branching import NEGATIVE_LENGTH, NEGATIVE_ROW, NO_ROWS, NO_SUCH_ROW, TOO_LONG

#: ``rt.enter`` passes two pointers on. These functions' own parameters travel as those.
_FIRST, _SECOND = Operand("ptr", "%arguments"), Operand("ptr", "%results")
_BROKEN_SOURCE = "cannot copy a context in which a call failed after it had changed the state"


class _Row(NamedTuple):
    """A tensor in the table. The last four are those of a ``PackedAxis``."""

    buffer: int
    element_bytes: int
    first_word: int
    rank: int
    outer: int = 0
    inner: int = 0
    tile: int = 1
    extent_word: int = 0


class _Tensor:
    """A state's memory around one axis, as ``[before, tiles, between, tile, run]`` bytes."""

    def __init__(self, writer: _Writer, row: Operand, context: Operand) -> None:
        self.writer = writer
        self.row = row
        code = writer.code
        self.words = code.call("ptr", 1, "rt.state", context)
        self.buffer = writer.buffer(context, self._field("buffer"))
        self.extents = code.offset(self.words, "i64", self._field("first_word"))

    def _field(self, name: str) -> Operand:
        code = self.writer.code
        return code.load("i64", 1, code.offset(self.row, "i64", _Row._fields.index(name)))

    def _after(self, name: str) -> Operand:
        return self.writer.code.binary("add", self._field(name), 1)

    def _product(self, first: Operand, low: Operand, high: Operand) -> Operand:
        code = self.writer.code
        product = code.local("i64")
        code.store(first, product)
        with code.loop(low, high) as dim:
            extent = code.load("i64", 1, code.offset(self.extents, "i64", dim))
            code.store(code.binary("mul", code.load("i64", 1, product), extent), product)
        return code.load("i64", 1, product)

    def data(self) -> Operand:
        return self.writer.code.load("ptr", 1, self.buffer)

    def bytes(self) -> Operand:
        return self._product(self._field("element_bytes"), i64(0), self._field("rank"))

    def extent(self) -> Operand:
        code = self.writer.code
        return code.load("i64", 1, code.offset(self.words, "i64", self._field("extent_word")))

    def shape(self, extent: Operand) -> _Shape:
        """With that extent along the axis."""
        code = self.writer.code
        tile = self._field("tile")
        raised = code.binary("add", extent, code.binary("sub", tile, 1))
        return _Shape(
            self._product(i64(1), i64(0), self._field("outer")),
            code.binary("udiv", raised, tile),
            self._product(i64(1), self._after("outer"), self._field("inner")),
            tile,
            self._product(self._field("element_bytes"), self._after("inner"), self._field("rank")),
        )

    def resize(self, extent: Operand, shape: _Shape) -> None:
        code = self.writer.code
        code.store(shape.tiles, code.offset(self.extents, "i64", self._field("outer")))
        code.store(extent, code.offset(self.words, "i64", self._field("extent_word")))


class _Shape(NamedTuple):
    before: Operand
    tiles: Operand
    between: Operand
    tile: Operand
    run: Operand


class _Writer:
    """The body of one of the functions."""

    def __init__(self, unit: Unit, state: Mapping[str, Type]) -> None:
        self.unit = unit
        self.state = state
        self.code = unit.code()
        self.first_words, self.word_count = host_state.state_layout(state)
        self.buffers = {symbol: number for number, symbol in enumerate(state)}

    def row(self, symbol: str) -> _Row:
        type = self.state[symbol]
        first_word = self.first_words[symbol]
        return _Row(self.buffers[symbol], type.element.bytes, first_word, len(type.shape))

    def row_along(self, axis: PackedAxis) -> _Row:
        row = self.row(axis.symbol)
        word = self.first_words[axis.extent] if axis.extent else row.first_word + axis.outer
        return row._replace(outer=axis.outer, inner=axis.inner, tile=axis.tile, extent_word=word)

    @contextmanager
    def each(self, rows: Sequence[_Row], context: Operand = CONTEXT) -> Iterator[_Tensor]:
        code = self.code
        start = self.unit.generated.weights.add_table([word for row in rows for word in row] or [0])
        table = code.offset(code.call("ptr", 1, "rt.weights"), "i8", start)
        with code.loop(i64(0), i64(len(rows))) as number:
            row = code.offset(table, f"[{len(_Row._fields)} x i64]", number)
            yield _Tensor(self, row, context)

    def buffer(self, context: Operand, number: Operand) -> Operand:
        buffers = self.code.call("ptr", 1, "rt.buffers", context)
        return self.code.offset(buffers, f"[{SLOT} x i8]", number)

    def status(self, message: str) -> Operand:
        return literal("i32", self.unit.status(Failure(message, None)))

    def require_at_most(self, low: Operand, high: Operand, message: str) -> None:
        code = self.code
        with code.when(code.binary("icmp sgt", low, high)):
            note_sizes(code, low, high, must_be_equal=False)
            code.line(f"ret {self.status(message)}\n{code.fresh('never')}:")

    def product(self, first: Operand, *others: Operand) -> Operand:
        for factor in others:
            first = self.code.binary("mul", first, factor)
        return first

    def address(
        self, data: Operand, shape: _Shape, before: Operand, position: Operand, between: Operand
    ) -> Operand:
        code = self.code
        tile, within = (code.binary(op, position, shape.tile) for op in ("udiv", "urem"))
        offset = before
        for extent, at in zip(shape[1:], (tile, between, within, i64(0))):
            offset = code.binary("add", code.binary("mul", offset, extent), at)
        return code.offset(data, "i8", offset)

    def copy_bytes(self, to: Operand, source: Operand, size: Operand) -> None:
        self.code.call("void", 1, "llvm.memmove.p0.p0.i64", to, source, size, literal("i1", 0))

    def clear_padding(self, data: Operand, shape: _Shape, extent: Operand) -> None:
        """A pack leaves zeros after the last element, and appending in place counts on them."""
        code = self.code
        spare = code.binary("sub", self.product(shape.tiles, shape.tile), extent)
        with (
            code.when(code.binary("icmp ne", spare, 0)),
            code.loop(i64(0), shape.before) as before,
            code.loop(i64(0), shape.between) as between,
        ):
            start = self.address(data, shape, before, extent, between)
            size = self.product(spare, shape.run)
            zero, is_volatile = literal("i8", 0), literal("i1", 0)
            code.call("void", 1, "llvm.memset.p0.i64", start, zero, size, is_volatile)


def _copy(writer: _Writer) -> None:
    """It runs in the source's context, while the receiver's is held too."""
    code, receiver = writer.code, _FIRST
    words = [code.call("ptr", 1, "rt.state", context) for context in (receiver, CONTEXT)]
    condition = code.load("i64", 1, words[1])
    is_broken = code.binary("icmp eq", condition, host_state.BROKEN)
    code.return_if(is_broken, writer.status(_BROKEN_SOURCE))
    rows = [writer.row(name) for name, t in writer.state.items() if isinstance(t, TensorType)]
    with code.when(code.binary("icmp eq", condition, host_state.READY)):
        with writer.each(rows) as source:
            buffer = _Tensor(writer, source.row, receiver).buffer
            make_room(code, Room.EXTENDED, buffer, source.bytes())
        with writer.each(rows) as source:
            data = _Tensor(writer, source.row, receiver).data()
            writer.copy_bytes(data, source.data(), source.bytes())
    writer.copy_bytes(words[0], words[1], i64(8 * writer.word_count))


def _truncate(writer: _Writer, rows: Sequence[_Row]) -> None:
    code = writer.code
    length = code.cast("ptrtoint", _FIRST, "i64")
    code.return_if(code.binary("icmp slt", length, 0), writer.status(NEGATIVE_LENGTH))
    with writer.each(rows) as tensor:
        writer.require_at_most(length, tensor.extent(), TOO_LONG)
    with writer.each(rows) as tensor:
        data = tensor.data()
        old = tensor.shape(tensor.extent())
        new = tensor.shape(length)
        # Encoded state has the axis outermost, so nothing moves.
        with code.loop(i64(1), new.before) as before:
            to, source = (writer.address(data, x, before, i64(0), i64(0)) for x in (new, old))
            writer.copy_bytes(to, source, writer.product(*new[1:]))
        writer.clear_padding(data, new, length)
        tensor.resize(length, new)


def _chosen_row(code: Code, position: Operand) -> Operand:
    return code.load("i64", 1, code.offset(_FIRST, "i64", position))


@contextmanager
def _each_with_batch(writer: _Writer, rows: Sequence[_Row]) -> Iterator[_Tensor]:
    """A tensor that no call has stored yet has a batch of size 0, and keeps it."""
    code = writer.code
    with writer.each(rows) as tensor, code.when(code.binary("icmp ne", tensor.extent(), 0)):
        yield tensor


def _check_selection(writer: _Writer, rows: Sequence[_Row], count: Operand) -> None:
    code = writer.code
    code.return_if(code.binary("icmp slt", count, 1), writer.status(NO_ROWS))
    fewest = code.local("i64")
    code.store(i64(-1), fewest)
    with _each_with_batch(writer, rows) as tensor:
        code.store(code.intrinsic("umin", code.load("i64", 1, fewest), tensor.extent()), fewest)
    last = code.binary("sub", code.intrinsic("smax", code.load("i64", 1, fewest), i64(0)), 1)
    with code.loop(i64(0), count) as position:
        is_negative = code.binary("icmp slt", _chosen_row(code, position), 0)
        code.return_if(is_negative, writer.status(NEGATIVE_ROW))
        writer.require_at_most(_chosen_row(code, position), last, NO_SUCH_ROW)


def _move_rows(writer: _Writer, tensor: _Tensor, count: Operand, spare: Operand) -> None:
    """Copy the rows that move to the ``spare`` buffer, and from there to their new places."""
    code = writer.code
    data = tensor.data()
    gathered = code.load("ptr", 1, spare)
    old, new = tensor.shape(tensor.extent()), tensor.shape(count)
    is_resized = code.binary("icmp ne", old.tiles, new.tiles)
    for is_gathering in (True, False):
        with code.loop(i64(0), new.before) as before, code.loop(i64(0), count) as position:
            row = _chosen_row(code, position)
            moves = code.binary("or", is_resized, code.binary("icmp ne", row, position))
            with code.when(moves), code.loop(i64(0), new.between) as between:
                held = writer.address(gathered, new, before, position, between)
                if is_gathering:
                    source = writer.address(data, old, before, row, between)
                    writer.copy_bytes(held, source, new.run)
                else:
                    place = writer.address(data, new, before, position, between)
                    writer.copy_bytes(place, held, new.run)
    writer.clear_padding(data, new, count)
    tensor.resize(count, new)


def _select(writer: _Writer, rows: Sequence[_Row]) -> None:
    code = writer.code
    count = code.cast("ptrtoint", _SECOND, "i64")
    # The first buffer after the state's is working memory, which holds nothing between calls.
    spare = writer.buffer(CONTEXT, i64(len(writer.state)))
    _check_selection(writer, rows, count)
    most = code.local("i64")
    code.store(i64(0), most)
    with _each_with_batch(writer, rows) as tensor:
        size = code.intrinsic("umax", writer.product(*tensor.shape(count)), tensor.bytes())
        make_room(code, Room.EXTENDED, tensor.buffer, size)
        code.store(code.intrinsic("umax", code.load("i64", 1, most), size), most)
    make_room(code, Room.RESERVED, spare, code.load("i64", 1, most))
    with _each_with_batch(writer, rows) as tensor:
        _move_rows(writer, tensor, count, spare)


def _define(unit: Unit, name: str, body: str) -> None:
    head = f"define internal i32 @{name}.{unit.number}({PARAMETERS}) noinline optnone"
    unit.variant.definitions.append(f"{head} #{unit.number} {{\n{body}\n}}\n")


def _changing(
    writer: _Writer,
    change: Change,
    initializer: str,
    emit: Callable[[_Writer, Sequence[_Row]], None],
) -> str:
    if change.refusal:
        return f"ret {writer.status(change.refusal)}"
    host_state.enter(writer.unit, writer.code, initializer)
    emit(writer, list(map(writer.row_along, change.axes)))
    host_state.leave(writer.code)
    return f"{writer.code.text()}\nret i32 0"


def emit_branching(
    unit: Unit, state: Mapping[str, Type], initializer: str, plan: Branching
) -> None:
    """Add the functions of one variant. ``state`` is the globals as they are stored."""
    unit.generated.can_branch = True
    copier = _Writer(unit, state)
    if state:
        _copy(copier)
    _define(unit, "copy", f"{copier.code.text()}\nret i32 0")
    _define(
        unit, "truncate", _changing(_Writer(unit, state), plan.truncate, initializer, _truncate)
    )
    _define(unit, "select", _changing(_Writer(unit, state), plan.select, initializer, _select))
