"""From the tree of items to a module: aliases, resources, nested modules and functions."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.errors import Error, Location
from ircomp.ir import Function, Module, Type, Value
from ircomp.ir.limits import MAX_NESTING
from ircomp.ops import build
from ircomp.ops.control import check_types
from ircomp.ops.cursor import Cursor, Item, Source, unquote
from ircomp.ops.read_util import GLOBALS
from ircomp.ops.reader import Reader, Scope, reader_for
from ircomp.ops.writer import write_module

_MODULES = ("module", "builtin.module")
_FUNCTIONS = ("func.func", "util.func", "func")


class ModuleReader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.definitions: dict[str, Item] = {}
        self.functions: dict[str, Function] = {}
        self.reading: list[str] = []

    def read(self, items: Sequence[Item]) -> Module:
        self._collect(items)
        for name, item in self.definitions.items():
            if item.text in _FUNCTIONS:
                self.function(name)
        if not self.functions:
            cursor = Cursor(self.source, Item("", "", 1, 1))
            raise cursor.error("the text defines no function")
        return Module(tuple(self.functions.values()), write_module)

    def _collect(self, items: Sequence[Item]) -> None:
        for item in items:
            cursor = Cursor(self.source, item)
            if item.kind == "alias":
                self.source.aliases[item.text] = item
            elif item.kind == "trailer":
                self._collect_resources(item)
            elif item.text == "util.initializer":
                self.definitions[f"\0{len(self.definitions)}"] = item
            elif item.text in _MODULES:
                self._collect(
                    [c for part in item.children if part.kind == "region" for c in part.children]
                )
            elif item.text in (*_FUNCTIONS, *GLOBALS):
                while cursor.sees("WORD"):
                    cursor.take()
                name = cursor.symbol()
                if self.definitions.setdefault(name, item) is not item:
                    raise cursor.error(f"@{name} is defined twice", item)
            else:
                try:
                    reader_for(item.text)
                except Error as error:
                    raise error.at(self.source.locate(item)) from None
                raise cursor.error(f"{item.text} must be inside a function", item)

    def _collect_resources(self, parent: Item) -> None:
        children = parent.children
        for position, item in enumerate(children):
            if item.kind == "STRING" and position >= 2 and children[position - 1].text == ":":
                key = children[position - 2]
                self.source.resources[unquote(key.text) if key.kind == "STRING" else key.text] = (
                    item
                )
            self._collect_resources(item)

    def function(self, name: str) -> Function:
        if name not in self.functions:
            item = self.definitions.get(name)
            if item is None or item.text not in _FUNCTIONS:
                raise Error(f"undefined function @{name}")
            if name in self.reading:
                raise Error(f"@{name} calls itself: recursion is not supported")
            if len(self.reading) > MAX_NESTING // 2:
                raise Error(f"calls may nest at most {MAX_NESTING // 2} deep")
            self.reading.append(name)
            location = self.source.locate(item)
            try:
                self.functions[name] = self._read_function(name, item, location)
            except Error as error:
                raise error.at(location) from None
            self.reading.pop()
        return self.functions[name]

    def _read_function(self, name: str, item: Item, location: Location) -> Function:
        r = Reader(self.source, item, Scope(self.function, self.definitions))
        r.b.location = location
        public = not (r.accept("private") or r.accept("nested"))
        r.accept("public")
        r.symbol()
        arguments = r.listed("(", Reader.argument)
        declared: list[Type] = []
        if r.accept("->"):
            declared = r.listed("(", _result_type) if r.sees("(") else [r.type()]
        if r.accept("attributes"):
            r.take("{")
        region = r.region_item()
        r.skip_location()
        r.finish()

        def body(*args: Value) -> list[Value]:
            results = r.statements(region, zip((name for name, _ in arguments), args))
            if region.children:
                r.b.location = self.source.locate(region.children[-1])
            try:
                check_types(results, declared, "results")
            except Error as error:
                raise error.at(r.b.location) from None
            return [build.cast(r.b, value, type) for value, type in zip(results, declared)]

        args = [Value.fresh(type, name) for name, type in arguments]
        return Function(name, r.b.block_of(args, body), public, location)


def _result_type(r: Reader) -> Type:
    type = r.type()
    r.attributes()
    return type
