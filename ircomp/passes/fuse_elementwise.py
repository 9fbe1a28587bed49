"""Merge elementwise ops into the bodies of their consumers, where nothing is computed twice."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ircomp.analysis.bodies import is_copy, is_map, is_matrix_product, needed_values
from ircomp.analysis.overwrites import next_overwrites
from ircomp.analysis.reuse import reads_per_element, widens
from ircomp.analysis.uses import constant_values, users_in
from ircomp.ir import AffineMap, Block, Function, Module, Op, Value
from ircomp.ops import build
from ircomp.ops.rewrite import Rewriter, TensorRewriter
from ircomp.ops.scalar import AffineApply
from ircomp.ops.structured import Generic, LoopIndex, generic_of
from ircomp.passes.canonical import with_all_extents

#: In scalar ops. The bound keeps compile time linear.
_LARGEST_BODY = 60


def inline_body(b: Rewriter, op: Op, args: Sequence[Value], loops: AffineMap) -> list[Value]:
    """Write ``op``'s body into another's, whose loops ``loops`` maps to those of ``op``."""
    (body,) = op.regions
    b.bind(body.args, args)
    for inner in body.ops:
        if isinstance(inner.kind, LoopIndex):
            position = AffineMap(loops.dims, (loops.results[inner.kind.loop],))
            dims = [b.value(LoopIndex(loop)) for loop in range(loops.dims)]
            known = position.positions[0]
            at = b.value(AffineApply(position), *dims) if known is None else dims[known]
            b.bind(inner.results, [at])
        else:
            b.emit(inner)
    return b.mapped(body.results)


class _Fuser(TensorRewriter):
    def function(self, function: Function) -> Function:
        self.constants = constant_values(function.body)
        #: For each op, the numbers of the operands whose producers it takes in.
        self.absorbs: dict[Op, set[int]] = {}
        self.absorbed: set[Op] = set()
        return super().function(function)

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        if any(isinstance(op.kind, Generic) for op in block.ops):
            self._choose(block)
        return super().body(block, args)

    def _choose(self, block: Block) -> None:
        users = users_in(block)
        overwriter = next_overwrites(block)
        position = {op: n for n, op in enumerate(block.ops)}
        #: For each op, the one in whose body it ends up, and how much that body may still grow.
        host: dict[Op, Op | None] = {}
        room: dict[Op | None, int] = {None: 0}
        for op in reversed(block.ops):
            if not isinstance(op.kind, Generic) or is_matrix_product(op):
                continue
            last = host.setdefault(op, op)
            room.setdefault(last, _LARGEST_BODY - len(op.regions[0].ops))
            for number, value in enumerate(op.operands[: op.kind.inputs]):
                producer = value.owner
                if not producer or producer not in position or last is None:
                    continue
                only_use = users[value] == [op] and op.inputs.count(value) == 1
                size = 1 + sum(len(body.ops) for body in producer.regions)
                in_time = position[last] <= position[overwriter.get(producer, last)]
                fits = (only_use or is_copy(producer)) and size <= room[last] and in_time
                if fits and self._may_fuse(producer, op, number):
                    room[last] -= size
                    self.absorbs.setdefault(op, set()).add(number)
                    host[producer] = last if only_use else None
                    if only_use:
                        self.absorbed.add(producer)

    def _may_fuse(self, producer: Op, consumer: Op, number: int) -> bool:
        if not is_map(producer):
            return False
        (body,) = producer.regions
        if body.args[-1] in needed_values(body, body.results):
            return False
        if is_copy(producer):
            return True
        # What depends on constants alone is computed once, at compile time.
        folds = producer.result in self.constants and not self.constants >= set(consumer.results)
        return reads_per_element(consumer, number) <= 1 and (not folds or widens(producer))

    def visit(self, op: Op) -> Sequence[Value]:
        return self._fused(op) if op in self.absorbs and op not in self.absorbed else self.copy(op)

    def _fused(self, op: Op) -> Sequence[Value]:
        kind = generic_of(op)
        ins: dict[tuple[Value, AffineMap], int] = {}

        def gather(member: Op, loops: AffineMap) -> Callable[[Sequence[Value]], list[Value]]:
            """Note the inputs of ``member``; the function returned writes out its body."""
            parts: list[int | Callable[[Sequence[Value]], list[Value]]] = []
            for number, value in enumerate(member.operands[: generic_of(member).inputs]):
                map = generic_of(member).maps[number].after(loops)
                if number in self.absorbs.get(member, ()) and value.owner:
                    producer_loops = generic_of(value.owner).maps[-1].inverse().after(map)
                    parts.append(gather(value.owner, producer_loops))
                else:
                    parts.append(ins.setdefault((self[value], map), len(ins)))

            def write(args: Sequence[Value]) -> list[Value]:
                given = [args[part] if isinstance(part, int) else part(args)[0] for part in parts]
                accumulators = args[len(args) - len(op.results) :] if member is op else []
                return inline_body(self, member, [*given, *accumulators], loops)

            return write

        write = gather(op, AffineMap.identity(kind.rank))
        maps = [map for _, map in ins]
        extents = kind.extents([value.shape for value in self.mapped(op.operands)])
        extra, extra_maps = with_all_extents(self, [*maps, *kind.output_maps], extents)
        outs = self.mapped(op.operands[kind.inputs :])
        inputs, maps = [*(v for v, _ in ins), *extra], [*maps, *extra_maps, *kind.output_maps]
        return build.generic(self, inputs, outs, maps, lambda *args: write(args))


def fuse_elementwise(module: Module) -> Module:
    return _Fuser().module(module)
