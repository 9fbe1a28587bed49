"""From bytes to the tree of ``Item``: weights and comments are cut out, and Lark reads the rest."""

from __future__ import annotations

import binascii
import io
import re
from functools import cache, lru_cache
from importlib import resources
from typing import IO, Any

from lark import Lark, Token, Transformer, Tree
from lark.exceptions import UnexpectedInput

from ircomp.errors import Error, Location
from ircomp.frontends.mlir.cursor import Item, Source
from ircomp.frontends.mlir.literals import BLOB_MARK
from ircomp.ir import AffineMap, Size, affine, index
from ircomp.ir.limits import MAX_LOOPS, MAX_NESTING

_CHUNK = 1 << 22
#: In characters of one affine expression.
_LONGEST_EXPRESSION = 600
_BLOB_START = re.compile(rb'"0x[0-9a-fA-F]{128}')
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*"?)|//[^\n]*')

_OTHER_DIALECT = re.compile(
    r'%[\w$.-]{1,99}(:\d+)? ?[=:]\s{0,9}"?(?P<name>(!?torch|stablehlo|[cmv]hlo|tosa)\.[\w.]+)',
    re.ASCII,
)


def _cut_blobs(file: IO[bytes]) -> tuple[bytes, list[bytes]]:
    """The text with a mark in place of each long hex string, and those strings decoded.

    Lines reach hundreds of megabytes, so the file is read in chunks and never held whole.
    """
    text = bytearray()
    blobs: list[bytes] = []
    pending, start = file.read(_CHUNK), 0
    while True:
        match = _BLOB_START.search(pending, start)
        if match is None:
            more = file.read(_CHUNK)
            keep = max(start, len(pending) - 256) if more else len(pending)
            text += pending[start:keep]
            if not more:
                return bytes(text), blobs
            pending, start = pending[keep:] + more, 0
            continue
        text += pending[start : match.start()]
        start, decoded = match.start() + 3, io.BytesIO()
        while True:
            end = pending.find(b'"', start)
            stop = end if end >= 0 else len(pending) - (len(pending) - start) % 2
            try:
                decoded.write(binascii.a2b_hex(memoryview(pending)[start:stop]))
            except binascii.Error:
                line = Location("", text.count(b"\n") + 1, len(text) - text.rfind(b"\n"))
                raise Error("expected a string of hexadecimal bytes", line) from None
            more = b"" if end >= 0 else file.read(_CHUNK)
            if not more:
                break
            pending, start = pending[stop:] + more, 0
        text += f'"{BLOB_MARK}{len(blobs)}'.encode()
        blobs.append(decoded.getvalue())
        start = stop


def _item(part: Token | Item) -> Item:
    if isinstance(part, Item):
        return part
    return Item(part.type, part.value, part.line or 1, part.column or 1)


def _parent(kind: str, head: Token, parts: list[Any], results: str = "") -> Item:
    children = [_item(part) for part in parts]
    deepest = max((child.depth for child in children), default=0)
    depth = deepest if kind == "operation" else deepest + 1
    item = Item(kind, head.value, head.line or 1, head.column or 1, children, results, depth)
    if depth > MAX_NESTING:
        place = Location("", item.line, item.column)
        raise Error(f"brackets and regions may nest at most {MAX_NESTING} deep", place)
    return item


class _Items(Transformer[Token, list[Item]]):
    def start(self, parts: list[Item]) -> list[Item]:
        return parts

    def alias(self, parts: list[Any]) -> Item:
        return _parent("alias", parts[0].update(value=parts[0][:-1].strip()), parts[1:])

    def trailer(self, parts: list[Any]) -> Item:
        return _parent("trailer", parts[0], parts[1:])

    def operation(self, parts: list[Any]) -> Item:
        results = parts.pop(0)[:-1] if parts[0].type == "RESULTS" else ""
        return _parent("operation", parts[0], parts[1:], results)

    def region(self, parts: list[Any]) -> Item:
        return _parent("region", parts[0], parts[1:])

    def label(self, parts: list[Any]) -> Item:
        return _parent("label", parts[0], parts[1:-1])

    def group(self, parts: list[Any]) -> Item:
        return _parent(parts[0].value, parts[0], parts[1:])


@cache
def _parser(name: str) -> Lark:
    grammar = resources.files("ircomp.grammar").joinpath(f"{name}.lark").read_text("utf-8")
    transformer = _Items() if name == "mlir" else None
    return Lark(grammar, parser="lalr", transformer=transformer, g_regex_flags=re.ASCII)


def _affine_expression(node: Any, names: dict[str, Size], depth: int) -> Size:
    if depth > MAX_NESTING:
        raise Error(f"an affine expression may nest at most {MAX_NESTING} deep")
    if not isinstance(node, Tree):
        if node.type == "NAME" and node not in names:
            raise Error(f"the affine map does not declare '{node}'")
        return names[node] if node.type == "NAME" else int(node)
    result, *others = (_affine_expression(c, names, depth + 1) for c in node.children[::2])
    for operator, other in zip(node.children[1::2], others):
        if operator in ("+", "-"):
            result = result + other if operator == "+" else result - other
        elif operator == "*":
            if affine.dims_in(result) and affine.dims_in(other):
                raise Error("an affine map cannot multiply two dims")
            result = result * other
        elif affine.dims_in(other) or (isinstance(other, int) and other <= 0):
            raise Error(f"the divisor of {operator} must be a positive number or a symbol")
        else:
            result = (index.OPERATORS | {"ceildiv": index.ceildiv})[str(operator)](result, other)
        if len(str(result)) > _LONGEST_EXPRESSION:
            raise Error("this affine expression is too long")
    return -result if node.data == "negative" else result


@lru_cache(maxsize=4096)
def parse_map(text: str) -> AffineMap:
    try:
        tree: Any = _parser("affine").parse(text)
    except UnexpectedInput:
        raise Error("malformed affine map") from None
    dims, symbols, results = tree.children
    dim_names, symbol_names = (list(map(str, n.children)) if n else [] for n in (dims, symbols))
    if max(len(dim_names), len(symbol_names)) > MAX_LOOPS:
        raise Error(f"an affine map may have at most {MAX_LOOPS} dims and as many symbols")
    names = {name: affine.dim(n) for n, name in enumerate(dim_names)}
    names |= {name: affine.symbol(n) for n, name in enumerate(symbol_names)}
    if len(names) < len(dim_names) + len(symbol_names):
        raise Error("the affine map declares a name twice")
    expressions = tuple(_affine_expression(result, names, 0) for result in results.children)
    return AffineMap(len(dim_names), expressions, len(symbol_names))


def _refuse_other_dialects(text: str) -> None:
    if match := _OTHER_DIALECT.search(text):
        start = match.start("name")
        place = Location("", text.count("\n", 0, start) + 1, start - text.rfind("\n", 0, start))
        flag = " --iree-torch-emit-async-entry-points=false" if "torch" in match["name"] else ""
        command = f"iree-compile --compile-to=input{flag} FILE -o model.ir"
        raise Error(f"unsupported {match['name']}: lower it to linalg with `{command}`", place)


def _describe(error: UnexpectedInput) -> str:
    token = getattr(error, "token", None)
    if token is not None and token.type == "$END":
        return "the text ends too early: a bracket is not closed"
    return f"unexpected {str(token or getattr(error, 'char', ''))[:40]!r}"


def parse_items(file: IO[bytes], name: str) -> tuple[Source, list[Item]]:
    lines: list[str] = []

    def located(message: str, line: int, column: int) -> Error:
        return Error(message, Location(name, line, column, "".join(lines[line - 1 : line])))

    try:
        raw, blobs = _cut_blobs(file)
        if raw.startswith(b"ML\xefR"):
            raise located("this is MLIR bytecode: print it with `iree-opt FILE -o model.ir`", 1, 1)
        if raw.count(0) != len(blobs):
            raise located("this is not text: it holds a zero byte", 1, 1)
        text = io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig").read()
        lines = text.replace(BLOB_MARK, "0x…").split("\n")
        text = _STRING_OR_COMMENT.sub(r"\1", text)
        _refuse_other_dialects(text)
        items: Any = _parser("mlir").parse(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise located("this is not UTF-8 text", line, 1) from None
    except UnexpectedInput as error:
        raise located(_describe(error), max(error.line, 1), max(error.column, 1)) from None
    except Error as error:
        assert error.location
        raise located(error.message, error.location.line, error.location.column) from None
    return Source(name, lines, blobs, parse_map), items
