"""The parsed structure of MLIR text, and a cursor that reads types and attributes from it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeVar

from ircomp.errors import Error, Location
from ircomp.frontends.mlir import literals
from ircomp.ir import DYNAMIC, AffineMap
from ircomp.ir.limits import MAX_NESTING
from ircomp.ir.types import I1, INDEX, SCALAR_TYPES, Encoding, ScalarType, TensorType, Type
from ircomp.ops.builder import check_limits

T = TypeVar("T")

#: ``!hal.buffer_view``, which stands for whatever tensor it holds. It is compared by identity.
BUFFER_VIEW = TensorType((), I1)
_HAL_TYPES: dict[str, Type] = {
    "!hal.buffer_view": BUFFER_VIEW,
    "!hal.fence": INDEX,
    "!hal.device": INDEX,
}
BRACKETS = {"(": ")", "[": "]", "{": "}", "<": ">"}


@dataclass(slots=True)
class Item:
    """A token, a bracketed group, or a statement.

    ``kind`` is a terminal of the grammar, an opening bracket, ``region``, ``label`` or
    ``operation``. An operation's ``text`` is its name, and ``results`` names its results.
    """

    kind: str
    text: str
    line: int
    column: int
    children: Sequence[Item] = ()
    results: str = ""
    depth: int = 0


@dataclass(slots=True)
class Source:
    """One file's text, less its large constants, with what its top level defines."""

    name: str
    lines: list[str]
    blobs: list[bytes]
    parse_map: Callable[[str], AffineMap]
    aliases: dict[str, Item] = field(default_factory=dict)
    resources: dict[str, Item] = field(default_factory=dict)
    expanded: dict[str, Any] = field(default_factory=dict)
    expanding: int = 0

    def locate(self, item: Item) -> Location:
        return Location(self.name, item.line, item.column, self.lines[item.line - 1])


@dataclass(frozen=True, slots=True)
class DialectAttribute:
    """``#name<...>`` or ``name<...>``, whose contents are left to whoever knows the name."""

    name: str
    contents: Item | None


class IntegerSet(NamedTuple):
    """Where each of ``slacks`` is zero (``exact``), or else at least zero."""

    slacks: AffineMap
    exact: tuple[bool, ...]


class Rounding(NamedTuple):
    """``#iree_codegen.encoding.round_dims_to<16>``, when it wraps no encoding."""

    multiples: tuple[int, ...]


def unquote(text: str) -> str:
    def unescape(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes.fromhex(code.decode()) if len(code) == 2 else _ESCAPES.get(code, code)

    raw = re.sub(rb"\\([0-9a-fA-F]{2}|.)", unescape, text[1:-1].encode(errors="replace"))
    return raw.decode(errors="replace")


_ESCAPES = {b"n": b"\n", b"t": b"\t"}


def scalar_type(name: str) -> ScalarType:
    found = SCALAR_TYPES.get(re.sub(r"^[su](?=i\d)", "", name))
    if found is None:
        raise Error(f"unsupported type '{name}'")
    return found


@lru_cache(maxsize=4096)
def _tensor_type(sizes: str, element: ScalarType) -> TensorType:
    extents = "".join(sizes.split()).split("x")[:-1]
    if "*" in extents:
        raise Error("unranked tensors are not supported")
    shape = tuple(DYNAMIC if extent == "?" else int(extent[:30]) for extent in extents)
    check_limits(type := TensorType(shape, element))
    return type


class Cursor:
    """Reads a list of items from left to right. Every error is placed at the item it is about."""

    def __init__(self, source: Source, parent: Item) -> None:
        self.source, self.parent = source, parent
        self.items, self.position = parent.children, 0

    def nested(self, parent: Item) -> Self:
        """A cursor of the same class over the children of ``parent``."""
        inner = object.__new__(type(self))
        inner.__dict__.update(self.__dict__, parent=parent, items=parent.children, position=0)
        return inner

    # Tokens

    @property
    def done(self) -> bool:
        return self.position >= len(self.items)

    def peek(self, ahead: int = 0) -> Item | None:
        position = self.position + ahead
        return self.items[position] if position < len(self.items) else None

    def sees(self, *kinds_or_texts: str) -> bool:
        """Whether the next item is of one of these kinds, or is one of these words or marks."""
        item = self.peek()
        return item is not None and (
            item.kind in kinds_or_texts or (item.kind in _PLAIN and item.text in kinds_or_texts)
        )

    def error(self, message: str, item: Item | None = None) -> Error:
        return Error(message, self.source.locate(item or self.peek() or self.parent))

    def unexpected(self, wanted: str) -> Error:
        item = self.peek()
        found = f"'{item.text[:40]}'" if item else "nothing more"
        return self.error(f"expected {wanted}, found {found}")

    def take(self, kind: str = "", wanted: str = "") -> Item:
        item = self.peek()
        if item is None or (kind and item.kind != kind):
            raise self.unexpected(wanted or f"'{kind}'")
        self.position += 1
        return item

    def accept(self, *texts: str) -> bool:
        """Skip these words or marks, in turn, if the first is next."""
        if not self.sees(texts[0]):
            return False
        self.expect(*texts)
        return True

    def expect(self, *texts: str) -> Self:
        """Skip these words or marks. The cursor is returned, to read what follows them."""
        for text in texts:
            if not self.sees(text):
                raise self.unexpected(f"'{text}'")
            self.position += 1
        return self

    def skip(self, *kinds_or_texts: str) -> None:
        """Skip any number of items that ``sees`` would find."""
        while self.sees(*kinds_or_texts):
            self.position += 1

    def skip_to(self, mark: str) -> None:
        """Skip what is of no use, up to and including ``mark``."""
        while not self.done and not self.sees(mark):
            self.position += 1
        self.expect(mark)

    def skip_rest(self) -> None:
        self.position = len(self.items)

    def finish(self) -> None:
        if not self.done:
            raise self.error(f"unexpected '{self.items[self.position].text[:40]}'")

    def group(self, bracket: str) -> Self:
        return self.nested(self.take(bracket))

    def separated(self, read: Callable[[Self], T]) -> list[T]:
        """One or more, with commas between them."""
        found = [read(self)]
        while self.accept(","):
            found.append(read(self))
        return found

    def enclosed(self, bracket: str, read: Callable[[Self], T]) -> T:
        inner = self.group(bracket)
        found = read(inner)
        inner.finish()
        return found

    def listed(self, bracket: str, read: Callable[[Self], T]) -> list[T]:
        """Any number, in brackets, with commas between them."""
        return self.enclosed(bracket, lambda inner: [] if inner.done else inner.separated(read))

    def optional(self, bracket: str, read: Callable[[Self], T]) -> list[T]:
        """Like ``listed``, where the brackets may be missing."""
        return self.listed(bracket, read) if self.sees(bracket) else []

    def word(self) -> str:
        return self.take("WORD", "a keyword").text

    def string(self) -> str:
        return unquote(self.take("STRING", "a string").text)

    def symbol(self) -> str:
        text = self.take("SYMBOL", "a symbol such as @main").text[1:]
        return unquote(text) if text.startswith('"') else text

    def integer(self) -> int:
        item = self.peek()
        if item is None or not re.fullmatch(r"-?(\d{1,19}|0x[0-9a-fA-F]{1,16})", item.text):
            raise self.unexpected("an integer")
        self.position += 1
        return int(item.text, 16 if "x" in item.text else 10)

    def integers(self) -> tuple[int, ...]:
        return tuple(self.listed("[", Cursor.integer))

    def _alias(self, read: Callable[[Cursor], T]) -> T:
        item, source = self.take(), self.source
        if item.text not in source.expanded:
            if source.expanding > MAX_NESTING // 4:
                raise self.error("aliases refer to themselves, or to each other too deeply", item)
            source.expanding += 1
            inner = Cursor(source, source.aliases[item.text])
            try:
                source.expanded[item.text] = read(inner)
                inner.finish()
            except Error as error:
                source.expanded[item.text] = error
            source.expanding -= 1
        if isinstance(found := source.expanded[item.text], Error):
            raise found
        return found  # type: ignore[no-any-return]

    def _sees_alias(self, kind: str) -> bool:
        item = self.peek()
        return item is not None and item.kind == kind and item.text in self.source.aliases

    # Types

    def type(self) -> Type:
        if self._sees_alias("BANG"):
            return self._alias(Cursor.type)
        if not self.sees("TENSOR", "WORD", "BANG"):
            raise self.unexpected("a type")
        item = self.take()
        try:
            if item.kind == "TENSOR":
                sizes, element = re.findall(r"<((?:[\d?]+x)*)(\w+)>", item.text)[0]
                return _tensor_type(sizes, scalar_type(element))
            if item.text in ("tensor", "vector") and self.sees("<"):
                return self.enclosed("<", Cursor.tensor_contents)
            if item.text == "complex":
                return scalar_type(f"complex<{self.enclosed('<', Cursor.scalar_type)}>")
            return _HAL_TYPES.get(item.text) or scalar_type(item.text)
        except Error as error:
            raise error.at(self.source.locate(item)) from None

    def tensor_contents(self) -> TensorType:
        sizes = self.take().text if self.sees("SHAPE") else ""
        type = _tensor_type(sizes, self.scalar_type())
        encoding = self.attribute() if self.accept(",") else None
        # Other encodings, such as packed storage, do not change the values either.
        return type.encoded(encoding) if isinstance(encoding, Encoding) else type

    def scalar_type(self) -> ScalarType:
        item, type = self.peek(), self.type()
        if not isinstance(type, ScalarType):
            raise self.error(f"expected a scalar type, found {type}", item)
        return type

    def tensor_type(self) -> TensorType:
        item, type = self.peek(), self.type()
        if not isinstance(type, TensorType):
            raise self.error(f"expected a tensor type, found {type}", item)
        return type

    def types(self) -> list[Type]:
        """Types with commas between them, in parentheses or not."""
        return self.listed("(", Cursor.type) if self.sees("(") else self.separated(Cursor.type)

    # Attributes

    def attribute(self) -> Any:
        """A Python number, string, list or dict; a type, ``AffineMap`` or ``Encoding``; a
        ``Literal`` for typed data; or a ``DialectAttribute``. A keyword is its text."""
        if self._sees_alias("HASH"):
            return self._alias(Cursor.attribute)
        item = self.peek()
        if item is None:
            raise self.unexpected("an attribute")
        try:
            return self._attribute(item)
        except Error as error:
            raise error.at(self.source.locate(item)) from None

    def _attribute(self, item: Item) -> Any:
        if self.sees("["):
            return self.listed("[", Cursor.attribute)
        if self.sees("{"):
            return self.attributes()
        if self.sees("STRING"):
            return self.string()
        if self.sees("SYMBOL"):
            return self.symbol_path()
        if self.sees("MAP") and item.text.startswith("affine_set"):
            head, _, rest = self.take().text.removeprefix("affine_set").partition(":")
            sides = [re.split("([<>=]=)", part) for part in rest.strip(" \n>")[1:-1].split(",")]
            if any(len(side) != 3 for side in sides):
                raise Error("malformed affine set")
            slacks = (f"({b}) - ({a})" if op == "<=" else f"({a}) - ({b})" for a, op, b in sides)
            map = self.source.parse_map(f"affine_map{head} -> ({', '.join(slacks)})>")
            return IntegerSet(map, tuple(op == "==" for _, op, _ in sides))
        if self.sees("MAP"):
            return self.source.parse_map(self.take().text)
        if self.sees("DENSE", "dense_resource"):
            return self.literal()
        if self.sees("NUMBER"):
            text = self.take().text
            type = self.scalar_type() if self.accept(":") else None
            return literals.number(text, type)
        if self.sees("true", "false", "?"):
            return {"true": True, "false": False, "?": None}[self.take().text]
        if self.accept("array"):
            inner = self.group("<")
            inner.word()
            return inner.separated(Cursor.attribute) if inner.accept(":") else []
        if self.sees("TENSOR", "tensor", "complex") or item.text in SCALAR_TYPES:
            return self.type()
        if not self.sees("HASH", "WORD", "BANG"):
            raise self.unexpected("an attribute")
        self.take()
        contents = self.take() if self.sees("<", "(") else None
        if item.kind == "WORD" and contents is None:
            return item.text
        if item.kind == "HASH" and contents is None and "." not in item.text:
            raise Error(f"undefined alias {item.text}")
        if contents and item.text in ("#iree_encoding.encoding", "#iree_linalg_ext.encoding"):
            return _read_encoding(self.nested(contents))
        if contents and item.text.endswith(".round_dims_to"):
            listed = self.nested(contents).separated(Cursor.attribute)
            multiples = tuple(n for n in listed if isinstance(n, int) and n > 0)
            if not multiples:
                raise Error("round_dims_to must be positive")
            if isinstance(listed[-1], Encoding):
                return replace(listed[-1], round_dims_to=multiples)
            return Rounding(multiples)
        return DialectAttribute(item.text, contents)

    def symbol_path(self) -> str:
        names = [self.symbol()]
        while self.accept("::"):
            names.append(self.symbol())
        return "::".join(names)

    def literal(self) -> literals.Literal:
        """A constant with its type: a number, ``true``, ``dense<…>`` or ``dense_resource<…>``."""
        if self._sees_alias("HASH"):
            found = self.attribute()
            if not isinstance(found, literals.Literal):
                raise self.error("expected a constant", self.items[self.position - 1])
            return found
        if not self.sees("NUMBER", "DENSE", "true", "false", "dense_resource"):
            raise self.unexpected("a constant")
        item = self.take()
        key = self.enclosed("<", Cursor._key) if item.text == "dense_resource" else None
        default = "i1" if item.kind == "WORD" else "f64" if "." in item.text else "i64"
        type = self.type() if self.accept(":") else SCALAR_TYPES[default]
        try:
            if key is not None:
                if key not in self.source.resources:
                    raise Error(f"the file has no data for the resource '{key}'")
                return literals.resource(self.source.resources[key].text, type, self.source.blobs)
            if (item.kind == "DENSE") != isinstance(type, TensorType):
                raise Error(f"this is not a constant of type {type}")
            text = item.text.partition("<")[2][:-1] if item.kind == "DENSE" else item.text
            return literals.dense(text, type, self.source.blobs)
        except Error as error:
            raise error.at(self.source.locate(item)) from None

    def _key(self) -> str:
        return self.string() if self.sees("STRING") else self.word()

    def fields(self) -> dict[str, Any]:
        """``a = 1, b`` up to the end. A value that cannot be read is kept as its ``Error``,
        which is raised only if the field is asked for."""
        found: dict[str, Any] = {}
        while not self.done:
            name = self._key()
            start = self.position
            try:
                found[name] = self.attribute() if self.accept("=") else True
                if not self.done and not self.sees(","):
                    raise self.unexpected("','")
            except Error as error:
                if self.items[start].text != "=":
                    raise
                found[name] = error
                while not self.done and not self.sees(","):
                    self.take()
            while self.accept(",") and self.sees("NUMBER") and name in found:
                earlier = found[name] if isinstance(found[name], list) else [found[name]]
                found[name] = [*earlier, self.attribute()]  # As in `round_dims_to = 16, 16, 16`.
        return found

    def attributes(self) -> dict[str, Any]:
        """The dictionaries that stand here, if any: ``{…}``, ``<{…}>`` or ``<…>``."""
        found: dict[str, Any] = {}
        while self.sees("{", "<"):
            inner = self.nested(self.take())
            found |= inner.attributes() if inner.sees("{") else inner.fields()
            inner.finish()
        return found

    def field(self, fields: dict[str, Any], name: str, expected: Any, default: Any = ...) -> Any:
        """``fields[name]``, checked to be of class ``expected``, or a list of them for ``[C]``."""
        if name not in fields:
            if default is ...:
                raise self.error(f"the attribute '{name}' is missing", self.parent)
            return default
        found = fields[name]
        if isinstance(found, Error):
            raise found
        if isinstance(expected, list):
            if isinstance(found, literals.Literal):
                found = found.data.flat[:100].tolist()
            if isinstance(found, list) and all(isinstance(item, expected[0]) for item in found):
                return tuple(found)
        elif isinstance(found, expected):
            return found
        raise self.error(f"the attribute '{name}' has the wrong form", self.parent)


_PLAIN = ("WORD", "MARK")
_ROLES = {"LHS": 0, "RHS": 1, "RESULT": 2}


def _read_encoding(c: Cursor) -> Encoding | None:
    """Any spelling of an encoding. Fields that are stale or contradict each other are dropped."""
    fields = c.fields()
    role = fields.get("role")
    operand = _ROLES.get(role) if isinstance(role, str) else c.field(fields, "operand_index", int)
    names = list(map(str, c.field(fields, "element_types", [ScalarType | str], ())))
    types = tuple(scalar_type(name.replace("i7", "i8")) for name in names)
    factors = [*names, "", ""][:2]
    signs, small = tuple(n.startswith("ui") for n in factors), tuple("i7" in n for n in factors)
    stated = c.field(fields, "user_indexing_maps", [object], ())
    chains = [m if isinstance(m, list) else [m] for m in stated]
    chains = chains or [[AffineMap.select(3, dims)] for dims in ((0, 2), (2, 1), (0, 1))]
    if not all(chain and all(isinstance(m, AffineMap) for m in chain) for chain in chains):
        raise c.error("user_indexing_maps must hold affine maps", c.parent)
    if len(chains) == 4 and not chains[3][0].dims:  # As ``Writer`` prints it.
        fields["round_dims_to"] = list(chains.pop()[0].results)
    maps = tuple(chain[0] for chain in chains)
    if operand not in (0, 1, 2) or len(maps) != 3 or len({m.dims for m in maps}) != 1:
        return None
    assert operand is not None
    steps = chains[operand][1:] or [c.field(fields, "bcast_map", AffineMap, None)]
    bcast: AffineMap | None = None
    for step in filter(None, steps):
        if step.dims == len((bcast or maps[operand]).results) and not step.symbols:
            bcast = step.after(bcast) if bcast else step
    if isinstance(fields.get("round_dims_to"), Rounding):
        fields["round_dims_to"] = list(fields["round_dims_to"].multiples)
    if isinstance(fields.get("round_dims_to"), int):
        fields["round_dims_to"] = [fields["round_dims_to"]]
    rounding = c.field(fields, "round_dims_to", [int], None)
    if rounding is not None and (not rounding or min(rounding) < 1):
        raise c.error("round_dims_to must be positive", c.parent)
    sizes = c.field(fields, "iteration_sizes", [int | None], None)
    usable = sizes and len(sizes) == maps[0].dims and all(n is None or n >= 0 for n in sizes)
    growing = c.field(fields, "growing_loop", int, None)
    growing = growing if growing in range(maps[0].dims) else None
    sizes = sizes if usable else None
    flags = [c.field(fields, name, bool, False) for name in ("scaled", "any_rows")]
    return Encoding(operand, types, maps, bcast, sizes, rounding, signs, small, growing, *flags)
