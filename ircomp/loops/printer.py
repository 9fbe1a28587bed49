"""The loop IR as text, which is for reading only. docs/architecture.md explains it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Sequence

from ircomp.ir import Leaf, Size, Symbol, Value, index
from ircomp.loops import nodes
from ircomp.loops.dispatch import Launch
from ircomp.loops.functions import LoweredFunction
from ircomp.loops.nodes import (
    Address,
    Apply,
    Bounds,
    Check,
    Computed,
    Const,
    Guarded,
    Load,
    Loop,
    Multiply,
    Node,
    Position,
    Prefetch,
    Reduce,
    Statement,
    Store,
    StoreAddress,
    Update,
    Variable,
    When,
)
from ircomp.ops.writer import Writer
from ircomp.plan.blocking import Derived
from ircomp.plan.vectors import Axis


class _Printer:
    """For one launch. ``names`` has those of the function's values, as its IR prints them."""

    def __init__(self, names: Callable[[Value], str]) -> None:
        self.value, self.lines, self.depth = names, list[str](), 1
        self.names: dict[object, str] = {}
        self.counts: Counter[str] = Counter()
        self.definitions: list[str] = []

    def fresh(self, key: object, stem: str) -> str:
        self.names[key] = f"{stem}_{self.counts[stem]}" if self.counts[stem] else stem
        self.counts[stem] += 1
        return self.names[key]

    def leaf(self, leaf: Leaf) -> str:
        if isinstance(leaf, Computed):
            return self.node(leaf.node)
        if isinstance(leaf, Symbol):
            return self.value(leaf.source) + ("" if leaf.axis is None else f".{leaf.axis}")
        if isinstance(leaf, Derived) and leaf not in self.names:
            definition = self.size(leaf.definition)
            self.definitions.append(f"  let {self.fresh(leaf, 'size')} = {definition}")
        return self.names.get(leaf) or self.fresh(leaf, leaf.name)

    def size(self, size: Size) -> str:
        return index.text(size, self.leaf)

    def holds(self, bounds: Bounds) -> str:
        return " and ".join(f"{self.size(bound)} >= 0" for bound in bounds) or "true"

    def place(self, at: Load | Store | Address, guard: Bounds = ()) -> str:
        buffer = at.buffer
        if buffer not in self.names and not buffer.value:
            extent = f"{buffer.element}[{self.size(buffer.size)}] at {self.size(buffer.start)}"
            self.definitions.append(f"  let {self.fresh(buffer, 'scratch')} = {extent}")
        name = self.value(buffer.value) if buffer.value else self.names[buffer]
        return f"{name}[{self.size(at.offset)}{f' if {self.holds(guard)}' if guard else ''}]"

    def node(self, node: Node) -> str:
        """An op's result gets a line of its own, so that what is shared is written once."""
        match node:
            case Const():
                return str(node.data)
            case Position():
                return self.size(node.size)
            case Variable(value=Value() as value):
                return self.value(value)
            case Load():
                return self.place(node, node.guard)
            case Apply(kind=kind) if node not in self.names:
                name = " ".join(filter(None, [kind.op.partition(".")[2], kind.predicate]))
                operands = ", ".join(map(self.node, node.operands))
                self.line(f"{self.fresh(node, 't')} = {name}({operands}) : {node.type}")
            case Guarded() if node not in self.names:
                inside, outside = map(self.node, node.children)
                choice = f"{inside} if {self.holds(node.bounds)} else {outside}"
                self.line(f"{self.fresh(node, 't')} = {choice}")
        return self.names.get(node) or self.fresh(node, "total")

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def nested(self, head: str, body: Sequence[Statement]) -> None:
        self.line(head + ":")
        self.depth += 1
        outer = set(self.names)
        for statement in body:
            self.statement(statement)
        for key in [key for key in self.names if isinstance(key, Apply | Guarded)]:
            if key not in outer:
                del self.names[key]
        self.depth -= 1

    def _loop(self, axis: Axis) -> str:
        head = f"for {self.leaf(axis.leaf)} from {self.size(axis.low)} to {self.size(axis.high)}"
        notes = [f"{self.leaf(leaf)} = {self.size(size)}" for leaf, size in axis.aliases.items()]
        notes += [
            f"{n} {what}" for n, what in ((axis.lanes, "lanes"), (axis.unroll, "unrolled")) if n > 1
        ]
        return ", ".join([head, *notes])

    def statement(self, s: Statement) -> None:
        values = list(map(self.node, nodes.evaluated(s)))
        match s:
            case Loop():
                self.nested(self._loop(s.axis), s.body)
            case When():
                self.nested(f"if {self.holds(s.bounds)}", s.body)
            case Reduce() | Update():
                assigned = f"{', '.join(map(self.node, s.variables))} = {', '.join(values)}"
                self.nested(f"reduce {assigned}", s.body) if isinstance(s, Reduce) else self.line(
                    assigned
                )
            case Store():
                self.line(f"{self.place(s, s.guard)} = {values[0]}")
            case Check():
                self.line(f"assert {values[0]}, {json.dumps(s.error.message)}")
            case StoreAddress():
                otherwise = f" else &{self.place(s.otherwise)}" if s.otherwise else ""
                self.line(f"{self.place(s.entry)} = &{self.place(s.address, s.guard)}{otherwise}")
            case Prefetch():
                self.line(f"prefetch {self.place(s.address)}")
            case Multiply():
                self.line(f"multiply with {s.shape.instruction.name}, {s.shape.vectors} vectors:")
                for name, given in s.arguments().items():
                    text = (
                        f"&{self.place(given)}" if isinstance(given, Address) else self.size(given)
                    )
                    self.line(f"  {name} = {text}")

    def launch(self, launch: Launch) -> list[str]:
        self.depth = 0
        self.nested(
            f"for each {self.leaf(launch.task)} below {self.size(launch.tasks)}", launch.body
        )
        return [*(line[2:] for line in self.definitions), *self.lines]


def loops_text(functions: Sequence[LoweredFunction]) -> str:
    writer, lines, first = Writer(elide=True), [], dict[Launch, int]()
    for lowered in functions:
        writer.function(lowered.function)  # This gives the values their names.
        for number, (op, versions) in enumerate(lowered.dispatches.items()):
            place = f", {op.location.short}" if op.location else ""
            lines.append(f"{writer.symbol(lowered.function.name)} #{number}{place}:")
            for bounds, launches, values in versions:
                for launch in launches:
                    printer = _Printer(lambda v, values=values: writer.value(values.get(v, v)))  # type: ignore[misc]
                    if len(versions) > 1:
                        lines.append(f"  // if {printer.holds(bounds)}" if bounds else "  // else")
                    is_new = first.setdefault(launch, len(lines)) == len(lines)
                    shown = printer.launch(launch) if is_new else ["as an earlier dispatch"]
                    lines += [f"  {line}" for line in shown]
    return "".join(f"{line}\n" for line in lines)
