"""The loop IR as text, which is for reading only. docs/architecture.md explains it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence

from ircomp.ir import Leaf, Size, Symbol, Value, index
from ircomp.loops import nodes
from ircomp.loops.dispatch import Launch
from ircomp.loops.functions import LoweredFunction, Renaming
from ircomp.loops.nodes import Address, Apply, Bounds, Guarded, Load, Node, Statement, Store
from ircomp.ops.writer import Writer
from ircomp.plan.blocking import Derived
from ircomp.plan.vectors import Axis


class _Printer:
    """For one launch. ``writer`` has the names of the function's values, and ``values`` and then
    ``renaming`` say which of those the launch's own stand for."""

    def __init__(self, writer: Writer, values: Renaming, renaming: Renaming) -> None:
        self.writer, self.values, self.depth = writer, values, 0
        self.renaming = renaming
        self.lines: list[str] = []
        self.names: dict[object, str] = {}
        self.counts: Counter[str] = Counter()
        self.definitions: list[str] = []

    def value(self, value: Value) -> str:
        if isinstance(value, nodes.Prepared):
            return f"prepared({self.value(value.source)})"
        value = self.values.get(value, value)
        return self.writer.value(self.renaming.get(value) or value)

    def fresh(self, key: object, stem: str) -> str:
        self.names[key] = f"{stem}_{self.counts[stem]}" if self.counts[stem] else stem
        self.counts[stem] += 1
        return self.names[key]

    def leaf(self, leaf: Leaf | index.Compound) -> str:
        if isinstance(leaf, nodes.Computed):
            return self.node(leaf.node)
        if isinstance(leaf, Symbol):
            return self.value(leaf.source) + ("" if leaf.axis is None else f".{leaf.axis}")
        if leaf in self.names:
            return self.names[leaf]
        if isinstance(leaf, Derived):
            definition = self.size(leaf.definition)
        elif isinstance(leaf, index.Compound):
            definition = f"{leaf.operator}({self.size(leaf.left)}, {self.size(leaf.right)})"
        else:
            return self.fresh(leaf, leaf.name)
        self.definitions.append(f"let {self.fresh(leaf, 'size')} = {definition}")
        return self.names[leaf]

    def size(self, size: Size) -> str:
        return index.text(size, self.leaf)

    def holds(self, bounds: Bounds) -> str:
        return " and ".join(f"{self.size(bound)} >= 0" for bound in bounds) or "true"

    def place(self, at: Load | Store | Address, guard: Bounds = ()) -> str:
        buffer = at.buffer
        if buffer not in self.names and not buffer.value:
            extent = f"{buffer.element}[{self.size(buffer.size)}] at {self.size(buffer.start)}"
            self.definitions.append(f"let {self.fresh(buffer, 'scratch')} = {extent}")
        name = self.value(buffer.value) if buffer.value else self.names[buffer]
        return f"{name}[{self.size(at.offset)}{f' if {self.holds(guard)}' if guard else ''}]"

    def node(self, node: Node) -> str:
        """An op's result gets a line of its own, so that what is shared is written once."""
        match node:
            case nodes.Const():
                return str(node.data)
            case nodes.Position():
                return self.size(node.size)
            case nodes.Variable(value=Value() as value):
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
        for key in set(self.names) - outer:
            if isinstance(key, Apply | Guarded):
                del self.names[key]
        self.depth -= 1

    def _loop(self, axis: Axis) -> str:
        head = f"for {self.leaf(axis.leaf)} from {self.size(axis.low)} to {self.size(axis.high)}"
        notes = [f"{self.leaf(leaf)} = {self.size(size)}" for leaf, size in axis.aliases.items()]
        counts = {"lanes": axis.lanes, "unrolled": axis.unroll}
        return ", ".join([head, *notes, *(f"{n} {what}" for what, n in counts.items() if n > 1)])

    def statement(self, s: Statement) -> None:
        values = list(map(self.node, nodes.evaluated(s)))
        match s:
            case nodes.Loop():
                self.nested(self._loop(s.axis), s.body)
            case nodes.When():
                self.nested(f"if {self.holds(s.bounds)}", s.body)
            case nodes.Reduce():
                totals = ", ".join(map(self.node, s.variables))
                self.nested(f"reduce {totals} = {', '.join(values)}", s.body)
            case nodes.Update():
                self.line(f"{', '.join(map(self.node, s.variables))} = {', '.join(values)}")
            case Store():
                self.line(f"{self.place(s, s.guard)} = {values[0]}")
            case nodes.Let():
                self.line(f"let {self.leaf(s.leaf)} = {values[0]}")
            case nodes.Check():
                self.line(f"assert {values[0]}, {json.dumps(s.error.message)}")
            case nodes.StoreAddress():
                otherwise = f" else &{self.place(s.otherwise)}" if s.otherwise else ""
                self.line(f"{self.place(s.entry)} = &{self.place(s.address, s.guard)}{otherwise}")
            case nodes.Prefetch():
                self.line(f"prefetch {self.place(s.address)}")
            case nodes.Multiply():
                self.line(f"multiply with {s.shape.instruction.name}, {s.shape.vectors} vectors:")
                for name, x in s.arguments().items():
                    if x is not None:
                        text = f"&{self.place(x)}" if isinstance(x, Address) else self.size(x)
                        self.line(f"  {name} = {text}")

    def launch(self, launch: Launch) -> list[str]:
        head = f"for each {self.leaf(launch.task)} below {self.size(launch.tasks)}"
        self.nested(head, launch.body)
        return self.definitions + self.lines


def loops_text(functions: Sequence[LoweredFunction]) -> str:
    lines, printed = [], set()
    writer = Writer(functions[0].state if functions else {}, elide=True)
    for lowered in functions:
        writer.function(lowered.function)  # This gives the values their names.
        for number, (op, versions) in enumerate(lowered.dispatches.items()):
            place = f", {op.location.short}" if op.location else ""
            lines.append(f"{writer.symbol(lowered.function.name)} #{number}{place}:")
            repeat = lowered.repeats[op]
            for bounds, launches, values in versions:
                bounds = tuple(map(repeat.own, bounds))
                for launch in launches:
                    printer = _Printer(writer, values, repeat.renaming)
                    if len(versions) > 1:
                        lines.append(f"  // if {printer.holds(bounds)}" if bounds else "  // else")
                    seen = launch in printed
                    printed.add(launch)
                    shown = ["as an earlier dispatch"] if seen else printer.launch(launch)
                    lines += [f"  {line}" for line in shown]
    return "".join(f"{line}\n" for line in lines)
