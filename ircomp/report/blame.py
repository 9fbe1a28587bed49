"""Where a wrong result comes from: the pass, the source's node, and a small program that shows it.

Each is found by bisection, with the interpreter as the judge.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ircomp import pipeline
from ircomp.analysis.bodies import needed_ops
from ircomp.errors import Error, Location
from ircomp.interp import Interpreted
from ircomp.interp.machine import Machine
from ircomp.ir import Array, Block, Function, Module, Op, Value
from ircomp.ops.control import Call, GlobalLoad
from ircomp.ops.rewrite import Rewriter, without_dead_ops
from ircomp.runtime.signature import Program
from ircomp.targets import Options

#: Whether a result is too far from the expected one.
Differs = Callable[[Array, Array], bool]


class Example(NamedTuple):
    """A module with one public function, and the arguments for that."""

    module: Module
    inputs: Sequence[Array]
    #: How often the function is called with them. The results are those of the last call.
    calls: int = 1

    @property
    def function(self) -> Function:
        return next(function for function in self.module.functions if function.public)

    def results(self, program: Program) -> list[Array]:
        for _ in range(self.calls):
            returned = program.numeric[self.function.name](*self.inputs)
        return [returned] if len(self.function.body.results) == 1 else list(returned or ())

    def values(self) -> dict[Value, Array]:
        """What the interpreter gives for each value of the function's own block."""
        signed = [x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x for x in self.inputs]
        body = self.function.body
        found, own = dict(zip(body.args, signed)), set(body.ops)

        def observe(op: Op, _: Sequence[Array], results: Sequence[Array]) -> None:
            found.update(zip(op.results, results) if op in own else ())

        machine = Machine(self.module, observe=observe)
        machine.initialize()
        machine.call(self.function.name, signed)
        return found


class Blame(NamedTuple):
    #: None if the IR is right after the last pass, and so the generated code is not.
    culprit: pipeline.Pass | None
    node: Location | None
    example: Example


class _Cutter:
    """Makes programs of some of the source's nodes, each of which is a run of ops."""

    def __init__(self, whole: Example) -> None:
        self.whole, self.body, self.arrays = whole, whole.function.body, whole.values()
        #: The tensors that depend on an argument's elements. Others are recomputed, not given.
        self.varying = set(self.body.args)
        for op in self.body.ops:
            reads = (x for x in op.inputs if x.is_tensor or x in self.body.args)
            if not self.varying.isdisjoint(reads) or isinstance(op.kind, Call | GlobalLoad):
                self.varying.update(result for result in op.results if result.is_tensor)
        self.nodes = self._nodes(self.body.ops)

    @staticmethod
    def _nodes(ops: Sequence[Op]) -> list[list[Op]]:
        return [list(run) for _, run in itertools.groupby(ops, lambda op: op.location)]

    def live_after(self, count: int) -> list[Value]:
        """What the first nodes hand on to the others."""
        later = {x for node in self.nodes[count:] for op in node for x in op.inputs}
        wanted = (later & self.varying) | set(self.body.results)
        return [x for node in self.nodes[:count] for op in node for x in op.results if x in wanted]

    def needed_nodes(self, results: Sequence[Value]) -> list[list[Op]]:
        return self._nodes(needed_ops(self.body, results))

    def part(self, results: Sequence[Value], skipped: Sequence[Sequence[Op]] = ()) -> Example:
        """The tensors that the ``skipped`` nodes compute become arguments."""
        gone = {op for node in skipped for op in node if op.results}
        gone = {op for op in gone if self.varying.issuperset(op.results)}
        kept = Block((), tuple(op for op in self.body.ops if op not in gone), ())
        ops = needed_ops(kept, results)
        used = {*results, *(value for op in ops for value in op.inputs)}
        given = [x for x in self.arrays if x in used and (not x.owner or x.owner in gone)]
        b, old = Rewriter(), Block(tuple(given), tuple(ops), tuple(results))
        args = [Value.fresh(value.type, value.name) for value in given]
        body = without_dead_ops(b.block_of(args, lambda *args: b.body(old, args)))
        main, module = self.whole.function, self.whole.module
        has_calls = any(isinstance(op.kind, Call) for op in body.walk())
        others = [f for f in module.functions if f is not main and (has_calls or f.initializes)]
        cut = replace(main, body=body, argument_labels=(), result_labels=(), edge="")
        inputs = [np.array(self.arrays[value], order="C") for value in given]
        return Example(module.with_functions([*others, cut]), inputs, self.whole.calls)


class _Search:
    def __init__(self, whole: Example, options: Options, differs: Differs) -> None:
        self.whole, self.options, self.differs = whole, options, differs
        expected = self._expected(whole)
        stages = list(pipeline.stages(whole.module, pipeline.PASSES, options))

        def is_wrong(stage: tuple[pipeline.Pass, Module]) -> bool:
            return self._is_wrong(whole, Interpreted(stage[1], options.target), expected)

        #: How many stages are right.
        self.place = len(stages)
        if is_wrong(stages[-1]):
            self.place = bisect_left(stages, True, hi=len(stages) - 1, key=is_wrong)
        self.culprit = stages[self.place][0] if self.place < len(stages) else None

    def _expected(self, example: Example) -> list[Array]:
        return example.results(Interpreted(example.module, self.options.target))

    def _is_wrong(self, example: Example, program: Program, expected: Sequence[Array]) -> bool:
        try:
            return any(map(self.differs, example.results(program), expected))
        except Error:
            return True

    def shows(self, example: Example) -> bool:
        """Whether the culprit gets it wrong."""
        try:
            expected = self._expected(example)
            if not self.culprit:
                program: Program = pipeline.compile_in_process(example.module, self.options)
            else:
                stages = pipeline.stages(example.module, pipeline.PASSES, self.options)
                _, module = next(itertools.islice(stages, self.place, None))
                program = Interpreted(module, self.options.target)
        except Error:  # That is another fault.
            return False
        return self._is_wrong(example, program, expected)

    def blame(self) -> Blame | None:
        if not self.culprit and not self.shows(self.whole):
            return None
        cutter = _Cutter(self.whole)

        def ends_wrong(count: int) -> bool:
            live = cutter.live_after(count)
            return bool(live) and self.shows(cutter.part(live))

        count = bisect_left(range(len(cutter.nodes) + 1), True, key=ends_wrong)
        if count > len(cutter.nodes):
            return Blame(self.culprit, None, self.whole)
        node, results = cutter.nodes[count - 1], cutter.live_after(count)
        own = [value for value in results if value.owner in node]
        if own and own != results and self.shows(cutter.part(own)):
            results = own
        nodes, kept = cutter.needed_nodes(results), 1
        while kept < len(nodes) and not self.shows(cutter.part(results, nodes[:-kept])):
            kept += max(kept // 2, 1)
        return Blame(self.culprit, node[0].location, cutter.part(results, nodes[:-kept]))


def blame(whole: Example, options: Options, differs: Differs) -> Blame | None:
    """None if the compiled code agrees with the interpreter."""
    return _Search(whole, options, differs).blame()
