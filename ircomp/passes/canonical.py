"""The part of normalization that concerns structured ops.

Afterwards a body is straight-line scalar code, each output is written exactly once per element,
and only reductions read their outputs. An op that cannot be made so becomes ``scf.for`` loops.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence

from ircomp.analysis.bodies import is_copy, is_map, needed_values, product_factors
from ircomp.analysis.uses import form_of, outer_values
from ircomp.ir import I1, AffineMap, Block, Op, Size, Value
from ircomp.ops import build
from ircomp.ops.builder import Builder, open_requirements
from ircomp.ops.control import Assert, If
from ircomp.ops.scalar import Constant
from ircomp.ops.structured import Generic, LoopIndex, generic_of
from ircomp.ops.tensor import Empty
from ircomp.passes.common import Deduplicating


def _is_straight(block: Block) -> bool:
    """Whether the ops are all scalar, and can run whichever way their branches go."""
    return all(
        (not op.regions or isinstance(op.kind, If))
        and not any(result.is_tensor for result in op.results)
        and (isinstance(op.kind, Assert | If) or not op.has_effect)
        for op in block.walk()
    )


def _result_groups(op: Op) -> list[list[int]]:
    """For each result, the results that have to be computed along with it."""
    (body,) = op.regions
    accumulators = body.args[generic_of(op).inputs :]
    if op.has_effect:
        return [list(range(len(op.results)))] * len(op.results)
    groups = []
    for output in range(len(op.results)):
        group: list[int] = []
        needed = {accumulators[output]}
        while (wider := [n for n, arg in enumerate(accumulators) if arg in needed]) != group:
            group = wider
            needed |= needed_values(body, [body.results[n] for n in group])
        groups.append(group)
    return groups


def uniform_value(value: Value) -> Value | Constant | None:
    """The one scalar that all of an operand's elements are."""
    if not value.is_tensor:
        return value
    if isinstance(value.kind, Constant) and not value.shape:
        return Constant(value.element, value.kind.data)
    op = value.owner
    if op and is_copy(op) and len(op.results) == 1 and not op.regions[0].ops:
        (yielded,) = op.regions[0].results
        given = dict(zip(op.regions[0].args, op.operands))
        source = given.get(yielded, yielded)
        return None if source.is_tensor else source
    return None


def with_all_extents(
    b: Builder, maps: Sequence[AffineMap], extents: Sequence[Size]
) -> tuple[list[Value], list[AffineMap]]:
    """An extra input that gives the extents of the loops that none of ``maps`` does, if needed."""
    missing = sorted(set(range(len(extents))) - {p for map in maps for p in map.positions})
    if not missing:
        return [], []
    unread = build.empty(b, [extents[loop] for loop in missing], I1)
    return [unread], [AffineMap.select(len(extents), missing)]


def _situation(op: Op, operands: Sequence[Value]) -> Hashable:
    """All that normalizing a structured op depends on, or None if that is hard to say."""
    (body,) = op.regions
    if outer_values(body):
        return None
    roles = [
        (value.type, operands.index(value), isinstance(value.kind, Empty), not uniform_value(value))
        for value in operands
    ]
    return op.kind, form_of(body), *roles


class StructuredNormalizer(Deduplicating):
    def __init__(self) -> None:
        super().__init__()
        #: The loop indices, while a body is being written out at one point.
        self.point: Sequence[Size] | None = None
        #: In a straight body, the conditions of the enclosing branches; else None.
        self.conditions: list[Value] | None = None
        #: The forms of ops that turned out to be normal as they were.
        self.normal: set[Hashable] = set()

    def body_at(self, body: Block, args: Sequence[Value], point: Sequence[Size]) -> list[Value]:
        outer = self.point
        self.point = point
        results = self.body(body, args)
        self.point = outer
        return results

    def visit(self, op: Op) -> Sequence[Value]:
        if isinstance(op.kind, Generic):
            return self._unless_normal(op)
        if isinstance(op.kind, LoopIndex) and self.point is not None:
            return [build.index_value(self, self.point[op.kind.loop])]
        if self.conditions is not None and isinstance(op.kind, If):
            return self._both_branches(op, self.conditions)
        if self.conditions and isinstance(op.kind, Assert):
            holds = self[op.operands[0]]
            for condition in self.conditions:
                holds = build.select(self, condition, holds, build.constant(self, I1, 1))
            return self.add(op.kind, [holds])
        return self.copy(op)

    def _both_branches(self, op: Op, conditions: list[Value]) -> list[Value]:
        """No scalar op can trap, so both branches run and a select picks."""
        condition = self[op.operands[0]]
        sides = []
        opposite = build.scalar(self, "arith.xori", condition, build.constant(self, I1, 1))
        for block, taken in zip(op.regions, (condition, opposite)):
            conditions.append(taken)
            sides.append(self.body(block, []))
            conditions.pop()
        return [build.select(self, condition, a, b) for a, b in zip(*sides)]

    def _unless_normal(self, op: Op) -> Sequence[Value]:
        """Layers repeat, so an op like one that needed no change is only handed on."""
        operands = self.mapped(op.operands)
        key = _situation(op, operands) if self.conditions is None and self.point is None else None
        if key in self.normal and self.may_take_over(op.regions[0]):
            return self.copy(op, operands, visit_body=False)
        results = self._structured(op)
        new = results[0].owner if key and len(results) == len(op.results) == 1 else None
        is_same = new and [*new.operands] == operands and new.regions and not open_requirements(new)
        if new and is_same and _situation(new, operands) == key:
            self.normal.add(key)
        return results

    def _structured(self, op: Op) -> Sequence[Value]:
        kind = generic_of(op)
        operands = self.mapped(op.operands)
        shapes = [value.shape for value in operands]
        extents = kind.extents(shapes)
        outs = operands[kind.inputs :]
        for needed in kind.requirements_on(shapes):
            # Checked here once and for all, since fusing and tiling blur an op's own extents.
            build.check(self, needed, kind.name)
        # A static extent of a result must not depend on an input, which fusion may take away.
        types = kind.infer(operands, op.regions)
        outs = [build.cast(self, out, type) for out, type in zip(outs, types)]
        operands[kind.inputs :] = outs
        if 0 in extents:
            return outs
        groups = _result_groups(op)
        straight = _is_straight(op.regions[0])
        whole = all(map.covers(out.shape) for map, out in zip(kind.output_maps, outs))
        same_loops = all(len({tuple(kind.output_maps[n].used) for n in g}) == 1 for g in groups)
        if not (outs and straight and whole and same_loops):
            return self._as_loops(op, operands, extents, [])
        (body,) = op.regions
        built = {}
        results = []
        for n, group in enumerate(map(tuple, groups)):
            if not op.has_effect and body.results[n] is body.args[kind.inputs + n]:
                results.append(outs[n])
                continue
            if group not in built:
                built[group] = self._rebuilt(op, operands, extents, list(group))
            results.append(built[group][group.index(n)])
        return results

    def _inputs(
        self, op: Op, operands: Sequence[Value], read: Container[Value], reduces: bool
    ) -> tuple[dict[tuple[Value, AffineMap], int], dict[Value, Value]]:
        """For the arguments of the body that are ``read``: the number of each distinct input that
        is left, and the scalars that stand for the uniform ones."""
        kind = generic_of(op)
        keeps_operands = bool(product_factors(op)) or kind.name == "linalg.fill"
        ins: dict[tuple[Value, AffineMap], int] = {}
        uniform: dict[Value, Value] = {}
        for arg, value, map in zip(op.regions[0].args, operands, kind.maps):
            if arg not in read:
                continue
            is_kept = keeps_operands and (value.is_tensor or not reduces)
            scalar = None if is_kept else uniform_value(value)
            if scalar is None:
                ins.setdefault((value, map), len(ins))
            else:
                uniform[arg] = scalar if isinstance(scalar, Value) else self.value(scalar)
        return ins, uniform

    def _rebuilt(
        self, op: Op, operands: Sequence[Value], extents: Sequence[Size], outputs: list[int]
    ) -> Sequence[Value]:
        kind = generic_of(op)
        (body,) = op.regions
        written = [kind.inputs + n for n in outputs]
        yielded = [body.results[n] for n in outputs]
        effects = [value for inner in body.ops if inner.has_effect for value in inner.inputs]
        needed = needed_values(body, [*yielded, *effects])
        reduces = len(kind.maps[written[0]].used) < kind.rank
        accumulators = [body.args[number] for number in written] if reduces else []
        ins, uniform = self._inputs(op, operands, needed.difference(accumulators), reduces)
        out_maps = [kind.maps[n] for n in written]
        outs = [operands[n] for n in written]
        if not reduces:
            shapes = ([1 if p is None else extents[p] for p in map.positions] for map in out_maps)
            outs = [build.empty(self, shape, out.element) for shape, out in zip(shapes, outs)]
        maps = [map for _, map in ins]
        extra, extra_maps = with_all_extents(self, [*maps, *out_maps], extents)
        inputs = [*(value for value, _ in ins), *extra]

        def new_body(*args: Value) -> list[Value]:
            reads = zip(body.args, zip(operands, kind.maps))
            given = uniform | {arg: args[ins[key]] for arg, key in reads if key in ins}
            given |= zip(accumulators, args[len(inputs) :])
            wanted = tuple(x for x in body.ops if x.has_effect or not needed.isdisjoint(x.results))
            outer = self.point, self.conditions
            self.point = None
            self.conditions = []
            results = self.body(Block(tuple(given), wanted, tuple(yielded)), list(given.values()))
            self.point, self.conditions = outer
            return results

        all_maps = (*maps, *extra_maps, *out_maps)
        same = all_maps == kind.maps and inputs == operands[: kind.inputs]
        spelling = kind.spelling if same else None
        results = build.generic(self, inputs, outs, all_maps, new_body, spelling)
        return [self._unless_identity(result) for result in results]

    def _unless_identity(self, result: Value) -> Value:
        op = result.owner
        if op and len(op.operands) == 2 and is_map(op) and is_copy(op):
            source, _ = op.operands
            first, second = generic_of(op).maps
            (body,) = op.regions
            if first == second and body.results[0] is body.args[0] and source.type == result.type:
                return source
        return result

    def _as_loops(
        self, op: Op, operands: Sequence[Value], extents: Sequence[Size], point: list[Size]
    ) -> Sequence[Value]:
        kind = generic_of(op)
        ins, outs = operands[: kind.inputs], operands[kind.inputs :]

        def step(i: Value, *carried: Value) -> Sequence[Value]:
            return self._as_loops(op, [*ins, *carried], extents, [*point, i.size])

        if len(point) < kind.rank:
            return build.loop(self, extents[len(point)], outs, step)
        places = [map(point) for map in kind.maps]
        args = [
            build.extract(self, value, [build.index_value(self, i) for i in at])
            if value.is_tensor
            else value
            for value, at in zip(operands, places)
        ]
        results = self.body_at(op.regions[0], args, point)
        return [build.insert(self, *entry) for entry in zip(results, outs, places[kind.inputs :])]
