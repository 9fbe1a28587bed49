"""Writing IR as text. Each op kind writes its own syntax with these helpers."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ircomp.ir import (
    DYNAMIC,
    INDEX,
    AffineMap,
    Array,
    Block,
    Encoding,
    Function,
    Label,
    Module,
    Op,
    ScalarType,
    Type,
    Value,
    boxes,
)
from ircomp.ir.data import Data
from ircomp.ops.encoding_dims import Extents, loop_extents

_LISTED_ELEMENTS = 64


def scalar_text(element: ScalarType, number: Array) -> str:
    if element.kind == "complex":
        part = ScalarType("", "float", element.bits // 2, number.real.dtype.name)
        return f"({scalar_text(part, number.real)}, {scalar_text(part, number.imag)})"
    if element.kind == "int":
        return str(bool(number)).lower() if element.bits == 1 else str(int(number))
    exact = float(number.astype(np.float64))
    if not np.isfinite(exact):
        return f"0x{int(np.array(number).view(f'u{element.bytes}')):0{element.bytes * 2}X}"
    shortest = np.float64(exact) if element.bits == 64 else np.float32(exact)
    return np.format_float_scientific(shortest, trim="0")


def _nested_text(element: ScalarType, data: Array) -> str:
    if data.ndim == 0:
        return scalar_text(element, data)
    return f"[{', '.join(_nested_text(element, data[n, ...]) for n in range(len(data)))}]"


def _loosened(value: Value, stated: Type) -> Value:
    """A stand-in that is dynamic wherever ``stated`` is, or ``value`` if that is so already."""
    pairs = list(zip(value.shape, stated.shape))
    if not any(isinstance(own, int) and not isinstance(other, int) for own, other in pairs):
        return value
    return Value(value.tensor.resized([own if isinstance(n, int) else DYNAMIC for own, n in pairs]))


class Writer:
    """With ``elide``, large constants are left out, and the text is for reading only."""

    def __init__(self, globals: Mapping[str, Type], elide: bool = False) -> None:
        self.globals, self.elide = globals, elide
        self.aliases: dict[str, str] = {}
        self.names: dict[Value, str] = {}
        self._stand_ins: dict[Value, str] = {}
        self._alias_counts: dict[str, int] = {}
        self._taken: dict[str, int] = {}
        self._depth = 0
        self._lines: list[str] = []
        self._written: ChainMap[object, str] = ChainMap()
        self._in_scope: set[Value] = set()
        self._body = Block((), (), ())
        self._loop_extents: dict[Value, Extents] | None = None

    # Values

    def _unique(self, hint: str) -> str:
        stem = "" if hint[:1].isdigit() else hint
        name = stem
        while not name or name in self._taken:
            self._taken[stem] = count = self._taken.get(stem, 0) + 1
            name = f"{stem}_{count}" if stem else str(count - 1)
        self._taken.setdefault(name, 0)
        return f"%{name}"

    def define(self, value: Value) -> str:
        self.names[value] = self._unique(value.name)
        return self.names[value]

    def value(self, value: Value) -> str:
        return self.names.get(value) or self._stand_ins.get(value) or self.define(value)

    def values(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.value, values))

    def typed(self, values: Sequence[Value]) -> str:
        return f"{self.values(values)} : {self.types(values)}" if values else ""

    def mixed(self, sizes: Sequence[Value]) -> str:
        listed = (str(v.size) if isinstance(v.size, int) else self.value(v) for v in sizes)
        return f"[{', '.join(listed)}]"

    def dynamic(self, sizes: Sequence[Value]) -> str:
        return self.values([value for value in sizes if not isinstance(value.size, int)])

    # Types and attributes

    def _alias(self, stem: str, text: str) -> str:
        if text not in self.aliases:
            self._alias_counts[stem] = count = self._alias_counts.get(stem, -1) + 1
            self.aliases[text] = f"#{stem}{count or ''}"
        return self.aliases[text]

    def map(self, map: AffineMap) -> str:
        return self._alias("map", str(map))

    def encoding(self, encoding: Encoding) -> str:
        maps = [self.map(map) for map in encoding.maps]
        if encoding.bcast_map:
            maps[encoding.operand] = f"[{maps[encoding.operand]}, {self.map(encoding.bcast_map)}]"
        if encoding.round_dims_to is not None:  # IREE has no such field now, but ignores this map.
            maps.append(self.map(AffineMap(0, tuple(encoding.round_dims_to))))
        types = list(map(str, encoding.element_types))
        for n, name in enumerate(types[:2]):
            types[n] = ("u" if encoding.unsigned[n] else "") + ("i7" if encoding.small[n] else name)
        fields = [
            f"operand_index = {encoding.operand} : index, op_type = matmul",
            f"element_types = [{', '.join(types)}]",
            f"user_indexing_maps = [{', '.join(maps)}]",
        ]
        if encoding.iteration_sizes is not None:
            sizes = ("?" if size is None else str(size) for size in encoding.iteration_sizes)
            fields.append(f"iteration_sizes = [{', '.join(sizes)}]")
        if encoding.growing is not None:
            fields.append(f"growing_loop = {encoding.growing}")
        if encoding.scaled:
            fields.append("scaled = true")
        if encoding.any_rows:
            fields.append("any_rows = true")
        return self._alias("encoding", f"#iree_encoding.encoding<{', '.join(fields)}>")

    def type(self, type: Type) -> str:
        if isinstance(type, ScalarType) or type.encoding is None:
            return str(type)
        return f"{str(type)[:-1]}, {self.encoding(type.encoding)}>"

    def types(self, values: Sequence[Value]) -> str:
        return ", ".join(self.type(value.type) for value in values)

    def result_types(self, values: Sequence[Value]) -> str:
        return self.types(values) if len(values) == 1 else f"({self.types(values)})"

    def shaped(self, type: Type, sizes: Sequence[Value]) -> str:
        """A type with its dynamic extents, as the flow dialect writes it."""
        dynamic = self.dynamic(sizes)
        return self.type(type) + (f"{{{dynamic}}}" if dynamic else "")

    def _once(self, key: object, hint: str, op: Callable[[], str]) -> str:
        """The result of an op that only the text needs. It is written unless one is in scope."""
        if key not in self._written:
            text = op()
            self._written[key] = self._unique(hint)
            self._lines.append(self._line(f"{self._written[key]} = {text}"))
        return self._written[key]

    def _cast(self, source: Value, result: Value) -> str:
        return f"tensor.cast {self.typed([source])} to {self.type(result.type)}"

    def passed_as(self, values: Sequence[Value], types: Sequence[Type]) -> list[Value]:
        """Stand-ins for where MLIR wants equal types, but ircomp knows more static extents. The
        casts that define them are read as nothing."""
        passed = list(map(_loosened, values, types))
        for value, loose in zip(values, passed):
            if loose is not value:
                cast = partial(self._cast, value, loose)
                self._stand_ins[loose] = self._once((value, loose.type), "", cast)
        return passed

    def _dim(self, tensor: Value, axis: int) -> str:
        def op() -> str:
            number = self._unique("axis")
            self._lines.append(self._line(f"{number} = arith.constant {axis} : index"))
            return f"tensor.dim {self.value(tensor)}, {number} : {self.type(tensor.type)}"

        return self._once((tensor, axis), "dim", op)

    def dims(self, tensor: Value) -> str:
        """The dynamic extents in braces, as the flow dialect writes them after a type."""
        axes = [axis for axis, extent in enumerate(tensor.shape) if not isinstance(extent, int)]
        return f"{{{', '.join(self._dim(tensor, axis) for axis in axes)}}}" if axes else ""

    def measured(self, tensor: Value) -> str:
        """Like ``shaped``, for an operand."""
        return self.type(tensor.type) + self.dims(tensor)

    def encoding_dims(self, encoded: Value) -> str:
        """The extents of the dynamic loops of a tensor's encoding. One that no tensor in scope
        has is poison."""
        sizes = encoded.tensor.encoding.iteration_sizes if encoded.tensor.encoding else None
        if not sizes or None not in sizes:
            return ""
        if self._loop_extents is None:
            self._loop_extents = loop_extents(self._body)
        known = self._loop_extents[encoded]
        plain_first = sorted(known, key=lambda dim: dim[0].tensor.encoding is not None)

        def extent(loop: int) -> str:
            for tensor, axis in plain_first:
                if known[tensor, axis] == loop and tensor in self._in_scope:
                    return self._dim(tensor, axis)
            return self._once("ub.poison", "unknown", lambda: "ub.poison : index")

        dynamic = [extent(loop) for loop, size in enumerate(sizes) if size is None]
        return f" encoding_dims{{{', '.join(dynamic)}}}"

    def string(self, text: str) -> str:
        encoded = text.encode(errors="surrogateescape")
        plain = (chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in encoded)
        return f'"{"".join(plain)}"'

    def symbol(self, name: str) -> str:
        return "@" + (name if re.fullmatch(r"[a-zA-Z_][\w$.]*", name, re.A) else self.string(name))

    def constant(self, type: Type, source: Data) -> str:
        if self.elide and source.size > _LISTED_ELEMENTS and not source.is_splat:
            return f"dense_resource<__elided__> : {self.type(type)}"
        element = type.element
        data = source.part(boxes.whole(source.shape))
        if isinstance(type, ScalarType):
            text = scalar_text(element, data)
            if element.kind == "complex":
                parts = (f"{part} : f{element.bits // 2}" for part in text[1:-1].split(", "))
                text = f"[{', '.join(parts)}]"
            return text if element.bits == 1 else f"{text} : {type}"
        if data.size == 0:
            text = ""
        elif data.size == 1 or not any(data.strides):
            text = scalar_text(element, np.asarray(data.flat[0]))
        elif data.size <= _LISTED_ELEMENTS or element.bits == 1:
            text = _nested_text(element, data)
        else:
            raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
            raw = raw & (2**element.bits - 1) if element.bits < 8 else raw
            text = f'"0x{raw.data.hex().upper()}"'
        return f"dense<{text}> : {self.type(type)}"

    # Structure

    def _line(self, text: str) -> str:
        return "  " * self._depth + text + "\n"

    def op(self, op: Op) -> str:
        """One op, and a cast for each result of which ircomp knows more than MLIR infers."""
        stated = tuple(map(_loosened, op.results, op.kind.stated_types(op)))
        if stated == op.results:
            return self._op(op, ", ".join(map(self.define, op.results)))
        pairs = [(loose, own) for loose, own in zip(stated, op.results) if loose is not own]
        self._stand_ins |= {loose: self._unique("") for loose, _ in pairs}
        lines = [self._op(replace(op, results=stated), self.values(stated))]
        lines += [f"{self.define(own)} = {self._cast(loose, own)}" for loose, own in pairs]
        return ("\n" + "  " * self._depth).join(lines)

    def _op(self, op: Op, results: str) -> str:
        text = op.kind.write(op, self)
        name = op.kind.name
        if name == "tensor.dim":
            self._written[op.operands[0], op.operands[1].size] = results
        if name == "ub.poison" and op.result.type is INDEX:
            self._written[name] = results
        if name == "arith.constant" and text.startswith("["):
            name = "complex.constant"
        space = "" if name == "tensor.empty" else " "
        return f"{results} = {name}{space}{text}" if results else f"{name}{space}{text}"

    def _terminator(self, name: str, values: Sequence[Value]) -> str:
        if name == "scf.condition":
            name = f"{name}({self.value(values[0])})"
            values = values[1:]
        return f"{name} {self.typed(values)}" if values else name

    def _labelled(self, values: Sequence[Value], labels: Sequence[Label] = ()) -> list[str]:
        texts = [self.type(value.type) for value in values]
        for number, (name, unsigned, dims) in enumerate(labels):
            fields = [f"ircomp.name = {self.string(name)}"]
            fields += [f"ircomp.dims = [{', '.join(map(self.string, dims))}]"] if any(dims) else []
            fields += ["ircomp.unsigned = true"] if unsigned else []
            texts[number] += f" {{{', '.join(fields)}}}"
        return texts

    def _arguments(self, args: Sequence[Value], labels: Sequence[Label] = ()) -> str:
        typed = zip(args, self._labelled(args, labels))
        return ", ".join(f"{self.define(arg)}: {type}" for arg, type in typed)

    def region(
        self, block: Block, terminator: str, label: bool = False, yields: Sequence[Value] = ()
    ) -> str:
        """``yields`` are values whose types the terminator's must have, if there is such a rule."""
        # Names may repeat in sibling regions, which keeps bodies short.
        outer = len(self._taken)
        counts = {hint: self._taken.get(hint) for hint in ("", *self._hints(block))}
        lines = [self._line(f"^bb0({self._arguments(block.args)}):")] if label else []
        self._depth += 1
        around = self._lines, self._written
        self._lines = lines
        self._written = self._written.new_child()
        self._in_scope.update(block.args)
        for op in block.ops:
            text = self.op(op)
            lines.append(self._line(text))
            self._in_scope.update(op.results)
        results = self.passed_as(block.results, [value.type for value in yields or block.results])
        self._in_scope.difference_update(block.args, *(op.results for op in block.ops))
        self._lines, self._written = around
        lines.append(self._line(self._terminator(terminator, results)))
        self._depth -= 1
        while len(self._taken) > outer:
            self._taken.popitem()
        self._taken.update({hint: count for hint, count in counts.items() if count is not None})
        return "{\n" + "".join(lines) + "  " * self._depth + "}"

    @staticmethod
    def _hints(block: Block) -> list[str]:
        return [v.name for v in (*block.args, *(v for op in block.ops for v in op.results))]

    def constant_region(self, rank: int, terminator: str, value: Value) -> str:
        """A region over ``rank`` indices that always yields ``value``."""
        args = tuple(Value(Value.literal(0).type, "i") for _ in range(rank))
        return self.region(Block(args, (), (value,)), terminator, label=True)

    def function(self, function: Function) -> str:
        self._taken = {}
        self._body = body = function.body
        self._loop_extents = None
        if function.initializes:
            return f"util.initializer {self.region(body, 'util.return')}\n"
        head = (
            f"{self.symbol(function.name)}({self._arguments(body.args, function.argument_labels)})"
        )
        arrow = f" -> {self.result_types(body.results)}" if body.results else ""
        if function.result_labels:
            arrow = f" -> ({', '.join(self._labelled(body.results, function.result_labels))})"
        if function.edge:
            arrow += f" attributes {{ircomp.edge = {self.string(function.edge)}}}"
        visibility = "" if function.public else "private "
        return f"func.func {visibility}{head}{arrow} {self.region(body, 'return')}\n"

    def aliases_text(self) -> str:
        """The definitions of the aliases used so far."""
        return "".join(f"{name} = {text}\n" for text, name in self.aliases.items())

    def globals_text(self) -> str:
        return "".join(
            f"util.global private mutable {self.symbol(name)} : {self.type(type)}\n"
            for name, type in self.globals.items()
        )

    def preamble(self) -> str:
        variables = self.globals_text()  # Their types may bring new aliases.
        return self.aliases_text() + variables


def write_module(module: Module, elide: bool = False) -> str:
    writer = Writer(module.globals, elide)
    functions = "\n".join(map(writer.function, module.functions))
    if not module.metadata:
        return writer.preamble() + functions
    pairs = (" = ".join(map(writer.string, pair)) for pair in module.metadata.items())
    head = f"module attributes {{ircomp.metadata = {{{', '.join(pairs)}}}}} {{\n"
    variables = writer.globals_text()
    return f"{writer.aliases_text()}{head}{variables}{functions}}}\n"
