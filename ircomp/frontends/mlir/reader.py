"""Reading ops. A reader consumes one op's clauses, builds core ops and returns the results.

An op that is not a core op is lowered by its reader, so that nothing later has to know it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from ircomp.errors import Error
from ircomp.frontends.mlir.cursor import BUFFER_VIEW, Cursor, Item, Source
from ircomp.frontends.mlir.generic_form import refuse_meaningful, respelled
from ircomp.ir import Block, Function, Type, Value, compatible
from ircomp.ops import build
from ircomp.ops.builder import Builder
from ircomp.ops.control import GlobalLoad
from ircomp.ops.scalar import Constant
from ircomp.ops.tensor import Parameter

Read: TypeAlias = Callable[["Reader"], Value | Sequence[Value]]
R = TypeVar("R", bound=Read)

#: The reader of each op's custom syntax, by name.
READERS: dict[str, Read] = {}
#: The ops whose clauses may come in any order, and whose attributes matter.
STRUCTURED: set[str] = set()
_RETIRED = {
    f"{dialect}.upper_bound_tile_size": "it is retired, so state round_dims_to in the encoding"
    for dialect in ("iree_linalg_ext", "iree_encoding")
}
_RETURNS = ("return", "func.return", "util.return")
TERMINATORS = {
    *_RETURNS, "linalg.yield", "tensor.yield", "scf.yield",
    "scf.condition", "flow.return", "iree_linalg_ext.yield", "util.initializer.return",
    "affine.yield",
}  # fmt: skip


def reads(*names: str) -> Callable[[R], R]:
    def register(read: R) -> R:
        READERS.update(dict.fromkeys(names, read))
        return read

    return register


@dataclass
class Scope:
    """What the readers of one function share."""

    #: Finds a function by name, reading it first if need be.
    function: Callable[[str], Function]
    #: The definitions at module level, by symbol.
    definitions: dict[str, Item]
    #: The op that gives a global's value: a constant, unless something stores to it.
    load_global: Callable[[str], Constant | Parameter | GlobalLoad]
    builder: Builder = field(default_factory=Builder)
    values: ChainMap[str, tuple[Value, ...]] = field(default_factory=ChainMap)
    #: For readers that keep notes from one op to the next.
    notes: dict[Any, Any] = field(default_factory=dict)


class Reader(Cursor):
    """A cursor over an op's clauses that also knows the values in scope."""

    def __init__(self, source: Source, parent: Item, scope: Scope) -> None:
        super().__init__(source, parent)
        self.scope, self.b, self.name = scope, scope.builder, parent.text

    # Values

    def value(self) -> Value:
        item = self.take("VALUE", "a value such as %x")
        name, _, number = item.text[1:].partition("#")
        values = self.scope.values.get(name)
        if values is None or int(number[:9] or 0) >= len(values):
            raise self.error(f"undefined value {item.text}", item)
        return values[int(number or 0)]

    def values(self) -> list[Value]:
        """Any number of values. A comma before something else is left unread."""
        found = [self.value()] if self.sees("VALUE") else []
        while self.sees(",") and (item := self.peek(1)) and item.kind == "VALUE":
            found.append(self.expect(",").value())
        return found

    def check(self, value: Value, declared: Type) -> Value:
        is_viewed = declared is BUFFER_VIEW and value.is_tensor
        if not is_viewed and not compatible(value.type, declared):
            what = f"%{value.name}" if value.name else "the result"
            raise self.error(f"{what} has type {value.type}, not {declared}", self.parent)
        return value

    def check_all(self, values: Sequence[Value], declared: Sequence[Type]) -> list[Value]:
        if len(values) != len(declared):
            raise self.error(f"expected {len(values)} types, found {len(declared)}", self.parent)
        return [self.check(value, type) for value, type in zip(values, declared)]

    def result(self, value: Value, declared: Type) -> Value:
        """``value``, with the static extents that the text declares for it."""
        self.check(value, declared)
        return value if declared is BUFFER_VIEW else build.cast(self.b, value, declared)

    def results(self, values: Sequence[Value], declared: Sequence[Type]) -> list[Value]:
        self.check_all(values, declared)
        return [self.result(value, type) for value, type in zip(values, declared)]

    def stated(self, value: Value) -> Value:
        """``value``, checked against the ``: T`` that follows."""
        return self.check(value, self.expect(":").type())

    def typed_value(self) -> Value:
        return self.stated(self.value())

    def typed_values(self) -> list[Value]:
        """``%a, %b : A, B``, or nothing."""
        values = self.values()
        if values:
            self.check_all(values, self.expect(":").separated(Cursor.type))
        return values

    def operands(self, keyword: str) -> list[Value]:
        """``keyword(%a, %b : A, B)``, or nothing."""
        return self.enclosed("(", Reader.typed_values) if self.accept(keyword) else []

    def size(self) -> Value:
        return self.value() if self.sees("VALUE") else Value.literal(self.integer())

    def mixed(self, bracket: str = "[") -> list[Value]:
        """A list of numbers and values."""
        return self.listed(bracket, Reader.size)

    def extents(self, type: Type, dynamic: Sequence[Value]) -> list[Value]:
        """An operand for each extent of ``type``, given those for its ``?``."""
        count = sum(not isinstance(extent, int) for extent in type.shape)
        if count != len(dynamic):
            raise self.error(f"{type} needs {count} sizes, but has {len(dynamic)}", self.parent)
        rest = iter(dynamic)
        return [Value.literal(n) if isinstance(n, int) else next(rest) for n in type.shape]

    def dims(self) -> list[Value]:
        """The ``{%m, %n}`` that may follow a type in the flow dialect."""
        item = self.peek()
        if item and item.kind == "{" and all(c.kind in ("VALUE", "MARK") for c in item.children):
            return self.listed("{", Reader.value)
        return []

    def signature(self, operands: Sequence[Value]) -> list[Type]:
        """``: (A, B) -> C``. The operands are checked, and the result types returned."""
        inputs = self.expect(":").listed("(", Cursor.type)
        outputs = self.expect("->").types()
        self.check_all(operands, inputs)
        return outputs

    def arrow_types(self) -> list[Type]:
        return self.types() if self.accept("->") else []

    def value_names(self) -> list[str]:
        """The names in a list in parentheses, whatever else it holds."""
        return [item.text[1:] for item in self.take("(").children if item.kind == "VALUE"]

    # Regions

    def argument(self) -> tuple[str, Type]:
        name = self.take("VALUE", "an argument such as %x").text[1:]
        type = self.expect(":").type()
        self.attributes()
        self.skip_location()
        return name, type

    def skip_location(self) -> None:
        if self.accept("loc"):
            self.take("(")

    def define(self, name: str, values: Sequence[Value], item: Item) -> None:
        if name in self.scope.values.maps[0]:
            raise self.error(f"%{name} is defined twice", item)
        self.scope.values[name] = tuple(values)
        for value in values:
            # A cast that changes nothing may give a name to what had only a number.
            if not value.name or (value.owner and value.name.isdigit() and not name.isdigit()):
                value.name = name

    def region_item(self) -> Item:
        item = self.peek()
        if item is not None and item.kind == "{" and not item.children:
            return self.take()
        return self.take("region", "a region")

    def region(self, arguments: Sequence[tuple[str, Type]] = ()) -> Block:
        """A region. Its block's label, if it has one, declares the arguments in place of these."""
        item = self.region_item()
        arguments = self.label_arguments(item) or arguments
        for last in item.children[-1:]:
            if last.text.strip('"') in _RETURNS:
                raise self.error("only a function's own region may return", last)
        names, types = [name for name, _ in arguments], [type for _, type in arguments]
        return self.b.block(types, lambda *args: self.statements(item, zip(names, args)))

    def label_arguments(self, region: Item) -> list[tuple[str, Type]]:
        first = region.children[0] if region.children else None
        if first and first.kind == "label" and first.children:
            return self.nested(first).listed("(", Reader.argument)
        return []

    def statements(self, region: Item, arguments: Any) -> list[Value]:
        """Read a region's ops into the current block, with names bound to the given values."""
        scope, yielded = self.scope, None
        outer, location = scope.values, self.b.location
        scope.values = outer.new_child()
        for name, value in arguments:
            self.define(name, [value], region)
        for position, item in enumerate(region.children):
            if item.kind == "label" and position:
                raise self.error("a region may have only one block: use scf, not branches", item)
            if yielded is not None:
                raise self.error("nothing may follow a terminator", item)
            if item.kind == "operation":
                read = reader_for(self.source, item)
                yielded = Reader(self.source, normalized(self.source, item), scope)._statement(read)
        scope.values, self.b.location = outer, location
        return yielded or []

    def isolated(self, region: Item, arguments: Any, **notes: Any) -> list[Value]:
        """Like ``statements``, for a region that sees no outer names: it is inlined here."""
        inner = replace(self.scope, values=ChainMap(), notes=self.scope.notes | notes)
        return Reader(self.source, self.parent, inner).statements(region, arguments)

    def _statement(self, read: Read) -> list[Value] | None:
        """Read this op. For a terminator, return what it yields."""
        item = self.parent
        self.b.location = location = self.source.locate(item)
        try:
            found = read(self)
            self.accept("attributes")
            self.attributes()
            self.finish()
        except Error as error:
            raise error.at(location) from None
        results = [found] if isinstance(found, Value) else list(found)
        if self.name in TERMINATORS:
            return results
        names = [part.strip()[1:].partition(":") for part in item.results.split(",") if part]
        counts = [int(count[:9] or 1) for _, _, count in names]
        if names and sum(counts) != len(results):
            raise self.error(f"{self.name} has {len(results)} results, not {sum(counts)}", item)
        for (name, _, _), count in zip(names, counts):
            self.define(name, results[:count], item)
            results = results[count:]
        return None


def reader_for(source: Source, item: Item) -> Read:
    name = item.text.strip('"')
    if name not in READERS:
        why = f": {_RETIRED[name]}" if name in _RETIRED else ""
        raise Error(f"unsupported op {name}{why}", source.locate(item))
    return READERS[name]


def operations(item: Item) -> list[Item]:
    """The ops directly in an op's regions."""
    regions = (part for part in item.children if part.kind == "region")
    return [inner for region in regions for inner in region.children if inner.kind == "operation"]


def normalized(source: Source, item: Item) -> Item:
    """An op in its own syntax, without locations or attributes that cannot matter."""
    parts, name = item.children, item.text.strip('"')
    if places := [n for n, part in enumerate(parts) if part.text == "loc" and part.kind == "WORD"]:
        rest = [part for n, part in enumerate(parts) if n not in places and n - 1 not in places]
        item = replace(item, children=rest)
    if name != item.text:
        return respelled(source, item, name in STRUCTURED)
    if name in STRUCTURED or name in ("stream.tensor.sizeof", "tensor.from_elements"):
        return item
    refuse_meaningful(source, [part for part in item.children if part.kind == "{"])
    kept = [
        part
        for before, part in zip([item, *item.children], item.children)
        if part.kind != "{"
        or before.text == "attributes"
        or not any(first.kind in ("WORD", "STRING") for first in part.children[:1])
    ]
    return item if len(kept) == len(item.children) else replace(item, children=kept)


@reads(*TERMINATORS)
def _terminator(r: Reader) -> list[Value]:
    condition = r.listed("(", Reader.value) if r.name == "scf.condition" else []
    r.attributes()
    return condition + r.typed_values()
