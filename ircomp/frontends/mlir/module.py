"""From the tree of items to a module: aliases, resources, nested modules and functions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ircomp.errors import Error, Location
from ircomp.frontends.mlir.cursor import BUFFER_VIEW, Cursor, Item, Source, unquote
from ircomp.frontends.mlir.read_outlined import imported
from ircomp.frontends.mlir.read_util import GLOBALS, global_definition
from ircomp.frontends.mlir.reader import Reader, Scope, normalized, operations, reader_for
from ircomp.ir import Function, Label, Module, Type, Value
from ircomp.ir.core import INITIALIZER, labelled_arguments
from ircomp.ir.limits import MAX_EXPANDED_OPS, MAX_NESTING
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.control import GlobalLoad, GlobalStore, check_types
from ircomp.ops.scalar import Constant
from ircomp.ops.tensor import Parameter
from ircomp.ops.writer import write_module

_MODULES = ("module", "builtin.module")
_FUNCTIONS = ("func.func", "util.func", "func")
_MAY_STORE = ("util.global.store", "util.global.address", "ml_program.global_store")
_CALLS = ("func.call", "util.call", "call")


class ModuleReader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.definitions: dict[str, Item] = {}
        self.initializers: list[Item] = []
        self.functions: dict[str, Function] = {}
        self.reading: list[str] = []
        self.loads: dict[str, Constant | Parameter | GlobalLoad] = {}
        #: The globals that some op may store to, and the values that they start with.
        self.stored: set[str] = set()
        self.initial: dict[str, Constant | Parameter] = {}
        self.sizes: dict[str, int] = {}
        self.metadata: dict[str, str] = {}

    def read(self, items: Sequence[Item]) -> Module:
        self._collect(items)
        functions = {
            name: item for name, item in self.definitions.items() if item.text in _FUNCTIONS
        }
        total = 0
        has_globals = any(item.text in GLOBALS for item in self.definitions.values())
        for item in (*functions.values(), *self.initializers):
            self.stored.update(_stored_globals(item) if has_globals else ())
            total += self._expanded_size(item)
            if total > MAX_EXPANDED_OPS:
                message = f"a module may have at most {MAX_EXPANDED_OPS:,} ops once all is inlined"
                raise Error(message, self.source.locate(item))
        for name in functions:
            self.function(name)
        if not self.functions:
            cursor = Cursor(self.source, Item("", "", 1, 1))
            raise cursor.error("the text defines no function")
        first = self._initializer()
        variables = {
            name: load.type
            for name in self.definitions
            if isinstance(load := self.loads.get(name), GlobalLoad)
        }
        return Module((*self.functions.values(), *first), write_module, variables, self.metadata)

    def _reader(self, item: Item) -> Reader:
        reader = Reader(self.source, item, Scope(self.function, self.definitions, self.load_global))
        reader.b.location = self.source.locate(item)
        return reader

    def load_global(self, name: str) -> Constant | Parameter | GlobalLoad:
        if name not in self.loads:
            item = self.definitions.get(name)
            if item is None or item.text not in GLOBALS:
                raise Error(f"undefined global @{name}")
            type, initial = global_definition(self._reader(item))
            if name in self.stored:
                self.loads[name] = GlobalLoad(name, type)
                self.initial |= {name: initial} if initial else {}
            elif initial:
                self.loads[name] = initial
            else:
                raise Error(f"the global @{name} has no value")
        return self.loads[name]

    def _initializer(self) -> list[Function]:
        """One function that stores the initial values, then runs each initializer in turn."""
        r = self._reader(Item("", "", 1, 1))

        def run_all() -> list[Value]:
            for item in self.initializers:
                inner = r.nested(item)
                inner.position = next(
                    (n for n, part in enumerate(item.children) if part.kind == "region"), 0
                )
                inner.isolated(inner.region_item(), [])
            later, r.b.ops = r.b.ops, []  # Only now is it known which globals are used.
            for name, initial in self.initial.items():
                r.b.add(GlobalStore(name), [r.b.value(initial)])
            r.b.ops += later
            return []

        body = r.b.block([], run_all)
        return [Function(INITIALIZER, body, False, r.b.location, True)] if body.ops else []

    def _collect(self, items: Sequence[Item]) -> None:
        for item in items:
            item = normalized(self.source, item) if item.text.startswith('"') else item
            cursor = Cursor(self.source, item)
            if item.kind == "alias":
                if self.source.aliases.setdefault(item.text, item) is not item:
                    raise cursor.error(f"{item.text} is defined twice", item)
            elif item.kind == "trailer":
                self._collect_resources(item)
            elif item.text == "util.initializer":
                self.initializers.append(item)
            elif item.text in _MODULES:
                self._collect_metadata(item)
                self._collect(operations(item))
            elif item.text in (*_FUNCTIONS, *GLOBALS, "flow.executable"):
                while cursor.sees("WORD"):
                    cursor.take()
                name = cursor.symbol()
                if self.definitions.setdefault(name, item) is not item:
                    raise cursor.error(f"@{name} is defined twice", item)
            else:
                reader_for(self.source, item)
                raise cursor.error(f"{item.text} must be inside a function", item)

    def _collect_metadata(self, module: Item) -> None:
        cursor = Cursor(self.source, module)
        while not cursor.done and not cursor.sees("{"):
            cursor.take()
        pairs = cursor.field(cursor.attributes(), "ircomp.metadata", dict, {})
        if not all(isinstance(value, str) for value in pairs.values()):
            raise cursor.error("the values of ircomp.metadata must be strings", module)
        self.metadata |= pairs

    def _collect_resources(self, parent: Item) -> None:
        children = parent.children
        for key, colon, item in zip(children, children[1:], children[2:]):
            if item.kind == "STRING" and colon.text == ":":
                self.source.resources[unquote(key.text) if key.kind == "STRING" else key.text] = (
                    item
                )
        for item in children:
            self._collect_resources(item)

    def _expanded_size(self, item: Item) -> int:
        """How many ops ``item`` has, counting those of what it names each time that it does."""
        if item.kind == "SYMBOL" and (name := item.text[1:].strip('"')) in self.definitions:
            if name not in self.sizes:
                self.sizes[name] = 0
                self.sizes[name] = sum(map(self._expanded_size, operations(self.definitions[name])))
            return self.sizes[name]
        parts = operations(item) if item.text in _FUNCTIONS else item.children
        own = 1 if item.kind == "operation" else 0
        return own + sum(map(self._expanded_size, parts))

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
        r = self._reader(item)
        public = not (r.accept("private") or r.accept("nested"))
        r.accept("public")
        r.symbol()
        if not any(part.kind in ("region", "{") for part in item.children):
            raise Error(f"@{name} has no body: external functions are not supported")
        argument_labels = _labels(r, r.peek())
        arguments = r.listed("(", Reader.argument)
        result_labels = _labels(r, r.peek(1) if r.sees("->") else None)
        declared: list[Type] = []
        if r.accept("->"):
            declared = r.listed("(", _result_type) if r.sees("(") else [r.type()]
        attributes = r.nested(r.take("{")).fields() if r.accept("attributes") else {}
        region = r.region_item()
        arguments = r.label_arguments(region) or arguments
        r.skip_location()
        r.finish()

        def body(*args: Value) -> list[Value]:
            results = r.statements(region, zip((name for name, _ in arguments), args))
            if region.children:
                r.b.location = self.source.locate(region.children[-1])
            types = [v.type if t is BUFFER_VIEW else t for v, t in zip(results, declared)]
            try:
                check_types(results, types + declared[len(types) :], "results")
            except Error as error:
                raise error.at(r.b.location) from None
            return [build.cast(r.b, value, type) for value, type in zip(results, types)]

        viewed = self._viewed(r, item) if any(t is BUFFER_VIEW for _, t in arguments) else {}
        args = []
        for position, (argument, type) in enumerate(arguments):
            if type is BUFFER_VIEW:
                type = viewed.get(argument) or self._reflected(r, attributes, position)
            args.append(Value.fresh(type, argument))
        if argument_labels:
            ranks = [len(label.dims or arg.shape) for label, arg in zip(argument_labels, args)]
            require(ranks == [len(arg.shape) for arg in args], "expected a name for each dim")
            args, names = labelled_arguments([arg.type for arg in args], argument_labels), args
            for arg, written in zip(args, names):
                arg.name = written.name
        require(len(result_labels) in (0, len(declared)), "expected a name for each result")
        block = r.b.block_of(args, body)
        edge = r.field(attributes, "ircomp.edge", str, "")
        return Function(name, block, public, location, False, argument_labels, result_labels, edge)

    def _viewed(self, outer: Reader, function: Item) -> dict[str, Type]:
        """The tensor type of each buffer view, from where it is imported or passed on."""
        found: dict[str, Type] = {}
        for item in operations(function):
            r = outer.nested(normalized(self.source, item))
            if r.parent.text == "hal.tensor.import":
                name = imported(r)
                found.setdefault(name, r.tensor_type())
            elif r.parent.text in _CALLS:
                args = self.function(r.symbol()).body.args
                for passed, arg in zip(r.take("(").children[::2], args):
                    found.setdefault(passed.text[1:], arg.type)
        return found

    def _reflected(self, r: Reader, attributes: dict[str, Any], position: int) -> Type:
        """The type of a buffer view that is never imported, from what IREE notes for callers."""
        reflection = r.field(attributes, "iree.reflection", dict, {})
        declaration = r.field(reflection, "iree.abi.declaration", str, "")
        match = re.search(rf"%input{position}: (tensor<(?:(?:\d+|\?)x)*[a-z]\w*>)", declaration)
        if not match:
            raise Error(f"nothing tells what the buffer view in argument {position} holds")
        type = replace(r.parent, kind="TENSOR", text=match[1])
        return r.nested(replace(r.parent, children=[type])).type()


def _result_type(r: Reader) -> Type:
    type = r.type()
    r.attributes()
    return type


def _stored_globals(item: Item) -> Iterator[str]:
    """What any op within ``item`` stores to, or takes the address of."""

    def symbols(part: Item) -> Iterator[str]:
        if part.kind == "SYMBOL":
            yield unquote(part.text[1:]) if part.text[1] == '"' else part.text[1:]
        for child in part.children:
            yield from symbols(child)

    if item.kind == "operation" and item.text.strip('"') in _MAY_STORE:
        yield from symbols(item)
    for child in item.children:
        yield from _stored_globals(child) if child.children else ()


def _labels(r: Reader, listed: Item | None) -> tuple[Label, ...]:
    """What the dictionaries in a list of arguments or results say of their names."""
    found = (
        r.nested(item).fields() for item in (listed.children if listed else ()) if item.kind == "{"
    )
    return tuple(
        Label(
            r.field(fields, "ircomp.name", str),
            r.field(fields, "ircomp.unsigned", bool, False),
            r.field(fields, "ircomp.dims", [str], ()),
        )
        for fields in found
        if "ircomp.name" in fields
    )
