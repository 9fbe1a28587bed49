"""Give each state that grows by concatenation the encoding of the contraction that reads it.

The encoding names the loop along which the state grows. Its layout has that dim outermost, so the
old elements stay where they are, and the memory plan lets a dispatch write the new ones alone.
State that one function hands over to others is encoded too, so that it is packed once.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from ircomp.analysis.bodies import has_windows, is_matrix_product
from ircomp.analysis.ranges import Ranges
from ircomp.analysis.state import handed_over
from ircomp.analysis.uses import users_in
from ircomp.analysis.views import tail_of, unshaped
from ircomp.ir import INDEX, Block, Encoding, Module, Op, Size, TensorType, Value, index
from ircomp.ops import build
from ircomp.ops.control import Assert, GlobalLoad, GlobalStore
from ircomp.ops.encoding import SetEncoding, UnsetEncoding
from ircomp.ops.movement import AnyReshape, Concat, ExtractSlice
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scalar import Scalar
from ircomp.ops.structured import generic_of
from ircomp.ops.tensor import Dim
from ircomp.plan.encodings import channels_last
from ircomp.plan.kernels import encoding_of

_EQUALS = Scalar("arith.cmpi", predicate="eq")


def _extended(concat: Op) -> Value:
    """The first piece, or the tensor that it is a slice of."""
    op = concat.operands[0].owner
    return (op if op and isinstance(op.kind, ExtractSlice) else concat).operands[0]


def _asserted_equal(block: Block) -> Iterator[tuple[Size, Size]]:
    for op in block.ops:
        test = op.operands[0].owner if isinstance(op.kind, Assert) else None
        if test and test.kind == _EQUALS and test.operands[0].type is INDEX:
            yield test.operands[0].size, test.operands[1].size


def _loaded_state(value: Value, equal: Container[tuple[Size, Size]]) -> str | None:
    """The global that ``value`` is, perhaps through a reshape that only gives the dynamic extents
    other symbols. If all of them but one are asserted to stay ``equal``, so does that one."""
    loaded = unshaped(value)
    if not isinstance(loaded.kind, GlobalLoad) or str(value.type) != str(loaded.type):
        return None
    exists = index.minimum(index.product(loaded.shape), 1)  # An empty state takes any extents.
    may_change = [
        own != new and (own, new) not in equal and (own * exists, new * exists) not in equal
        for own, new in zip(loaded.shape, value.shape)
    ]
    return loaded.kind.symbol if sum(may_change) <= 1 else None


def _appends(block: Block) -> Iterator[tuple[str, Op]]:
    """Each global whose new value is its old one and more, with that concatenation."""
    equal = set(_asserted_equal(block))
    for op in block.ops:
        if not isinstance(op.kind, GlobalStore):
            continue
        concat = op.operands[0].owner
        if concat and isinstance(concat.kind, Concat):
            old = _extended(concat)
            is_own = _loaded_state(old, equal) == op.kind.symbol
            if is_own and str(old.type) == str(concat.result.type):
                yield op.kind.symbol, concat


def _encoding(concat: Op, users: Mapping[Value, Sequence[Op | None]]) -> Encoding | None:
    assert isinstance(concat.kind, Concat)
    value = concat.result
    axis = concat.kind.axis
    slices = (x for op in filter(None, users[value]) for x in op.results)
    windows = (x for x in slices if (tail := tail_of(x)) and tail[1] == axis)
    for read, op in ((x, op) for x in (value, *windows) for op in filter(None, users[x])):
        if is_matrix_product(op) and not has_windows(op) and read in op.operands[:2]:
            number = op.operands.index(read)
            if (loop := generic_of(op).maps[number].positions[axis]) is not None:
                return replace(encoding_of(op, number, Ranges()), growing=loop)
    if index.product(value.shape[:axis]) == 1:
        return None
    last = max(other for other in range(len(value.shape)) if other != axis)
    return replace(channels_last(value, last), growing=axis)


def _factors(block: Block, names: Container[str]) -> Iterator[tuple[str, Value, Encoding]]:
    """Each of these globals that a product reads, with that value and the encoding it needs."""
    equal = set(_asserted_equal(block))
    for op in block.ops if names else ():
        is_product = is_matrix_product(op) and not has_windows(op)
        for number, value in enumerate(op.operands[:2] if is_product else ()):
            name = _loaded_state(value, equal)
            if name is not None and name in names and not value.tensor.encoding:
                yield name, value, encoding_of(op, number, Ranges())


class _Encoder(TensorRewriter):
    def __init__(
        self, encodings: dict[str, Encoding], appends: dict[Op, str], read: dict[Value, str]
    ) -> None:
        super().__init__()
        self.encodings, self.appends = encodings, appends
        #: The values that are a loaded state, perhaps with other symbols for its extents.
        self.loaded = {_extended(concat): name for concat, name in appends.items()} | read
        #: The encoded tensor that each plain one was taken from.
        self.encoded: dict[Value, Value] = {}

    def _plain(self, encoded: Value) -> Value:
        plain = self.value(UnsetEncoding(), encoded)
        self.encoded[plain] = encoded
        return plain

    def _renamed(self, reshape: Op) -> Value:
        """The loaded state, with the symbols that ``reshape`` gives its extents."""
        loaded = self.encoded[self[unshaped(reshape.result)]]
        return self._plain(build.reshape(self, loaded, self.copy(reshape)[0].shape))

    def visit(self, op: Op) -> Sequence[Value]:
        kind = op.kind
        operands = self.mapped(op.operands)
        if isinstance(kind, GlobalLoad) and kind.symbol in self.encodings:
            type = op.result.tensor.encoded(self.encodings[kind.symbol])
            return [self._plain(self.value(GlobalLoad(kind.symbol, type)))]
        if isinstance(kind, Dim) and operands[0] in self.encoded:  # Spares it a plain copy.
            return self.copy(op, [self.encoded[operands[0]], *operands[1:]])
        if isinstance(kind, GlobalStore) and kind.symbol in self.encodings:
            encoding = self.encodings[kind.symbol]
            known = self.encoded.get(operands[0])
            is_ready = known and known.tensor.encoding == encoding
            stored = known if known and is_ready else self.value(SetEncoding(encoding), *operands)
            return self.add(kind, [stored])
        if isinstance(kind, AnyReshape) and self.loaded.get(op.result) in self.encodings:
            return [self._renamed(op)]
        if (name := self.appends.get(op)) in self.encodings:
            (joined,) = self.copy(op)
            return [self._plain(self.value(SetEncoding(self.encodings[name]), joined))]
        return self.copy(op)


def encode_state(module: Module) -> Module:
    encodings: dict[str, Encoding] = {}
    appends: dict[Op, str] = {}
    read: dict[Value, str] = {}
    read_only = handed_over(module)
    for function in module.functions if module.globals else ():
        for name, value, needed in _factors(function.body, read_only):
            read[value] = name
            encodings.setdefault(name, needed)
        users = users_in(function.body)
        for name, concat in _appends(function.body):
            appends[concat] = name
            is_plain = concat.operands[0].tensor.encoding is None
            if is_plain and (encoding := _encoding(concat, users)):
                encodings.setdefault(name, encoding)
    if not encodings:
        return module
    types = {
        name: type.encoded(encodings[name])
        if name in encodings and isinstance(type, TensorType)
        else type
        for name, type in module.globals.items()
    }
    return replace(_Encoder(encodings, appends, read).module(module), globals=types)
