"""Let ops read tensors where they lie, and not through reshapes and broadcasts.

A reshape hides which loops an operand depends on. Once it is folded into the op's maps, heads that
share a key become more rows of one product, a constant that is repeated over a dynamic batch is
computed once, and a norm over groups of channels reads a convolution's result in any layout.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ircomp.analysis import access, bodies
from ircomp.analysis.patterns import Pattern, formula
from ircomp.analysis.uses import constant_values
from ircomp.analysis.views import as_map, passed_on, unshaped, viewed, views
from ircomp.ir import AffineMap, Function, LoopRoles, Module, Op, Size, Value, affine, index
from ircomp.lib.formula import Term, compute
from ircomp.ops import build
from ircomp.ops.control import GlobalLoad
from ircomp.ops.movement import AnyReshape, Concat, Index, Piece, reindex
from ircomp.ops.scalar import constant_of
from ircomp.ops.structured import Generic, generic_of
from ircomp.passes.canonical import uniform_value
from ircomp.passes.common import Deduplicating
from ircomp.plan.spans import compounds
from ircomp.records import record


@record()
class _Loops:
    """A structured op with one result, less its body."""

    operands: tuple[Value, ...]
    maps: tuple[AffineMap, ...]
    extents: tuple[Size, ...]

    def read(self, number: int, point: Index) -> Piece:
        return Piece(self.operands[number], self.maps[number](point))

    def with_operand(self, number: int, value: Value, map: AffineMap) -> _Loops:
        return replace(
            self,
            operands=(*self.operands[:number], value, *self.operands[number + 1 :]),
            maps=(*self.maps[:number], map, *self.maps[number + 1 :]),
        )


@formula
def _product(x: Pattern, factor: Pattern) -> Pattern:
    return x * factor


def _scaled(piece: Piece) -> tuple[Piece, float] | None:
    """If the piece's tensor is another times a float that is no greater than 1: those two."""
    op = piece.value.owner
    if not op or not bodies.is_map(op) or op.result.element.kind != "float":
        return None
    for found in _product.matches(op.regions[0].results[0]):
        source = passed_on(op, found["x"], piece.at)
        number = constant_of(found["factor"])
        if source and number is not None and 2**-10 <= abs(float(number)) <= 1:
            return source, float(number)
    return None


def _hides_loops(chain: Sequence[Piece]) -> bool:
    """Encodings pass through transposes, so those alone are left as they are. But state, which is
    loaded or is a concatenation, gets its encoding from an op that reads it directly."""
    source = chain[-1].value
    if isinstance(source.kind, Concat) or isinstance(unshaped(source).kind, GlobalLoad):
        return True
    is_broadcast = access.loop_variables(*chain[-1].at) < access.loop_variables(*chain[0].at)
    return is_broadcast or any(isinstance(x.value.kind, AnyReshape) for x in chain[:-1])


def _splits(loops: _Loops, candidates: Sequence[int]) -> Iterator[tuple[int, Size]]:
    """Each loop that runs over several dims of a viewed tensor, and the extent of the inner."""
    point = access.variables(loops.extents)
    for number in range(len(loops.operands) - 1):
        for piece in views(loops.read(number, point)):
            for part in compounds(*piece.at):
                loop = point.index(part.left) if part.left in point else None
                divides = part.operator in ("floordiv", "mod") and loop in candidates
                if divides and loop is not None and loops.extents[loop] % part.right == 0:
                    yield loop, part.right


class _Folder(Deduplicating):
    visits_bodies = False

    def function(self, function: Function) -> Function:
        self.constants = constant_values(function.body)
        return super().function(function)

    def reshaped(self, value: Value, shape: Sequence[Size]) -> Value:
        """Straight from the source of an earlier reshape."""
        while value.shape != tuple(shape) and value.owner and isinstance(value.kind, AnyReshape):
            value = value.owner.operands[0]
        return build.reshape(self, value, shape)

    def visit(self, op: Op) -> Sequence[Value]:
        kind = op.kind
        if isinstance(kind, AnyReshape):
            (result,) = self.copy(op)
            return [source if (source := unshaped(result)).shape == result.shape else result]
        is_plain = isinstance(kind, Generic) and len(op.results) == 1 and not op.has_effect
        if not is_plain or bodies.uses_position(op) or bodies.has_windows(op):
            return self.copy(op)
        kind = generic_of(op)
        operands = tuple(self.mapped(op.operands))
        loops = _Loops(operands, kind.maps, kind.extents([value.shape for value in operands]))
        if not all(map.is_projection for map in kind.maps):
            return self.copy(op)
        is_dynamic = not all(isinstance(n, int) for n in op.result.shape)
        if op.result in self.constants and is_dynamic and not bodies.is_copy(op):
            return self._folded(op, loops, kind.maps[-1].used)
        if bodies.is_matrix_product(op):
            roles = LoopRoles.of(kind.maps)
            if any(loops.extents[loop] == 1 for loop in (*roles.k, *roles.n[-1:])):
                return self.copy(op)
            return self._folded(op, self._scale_moved(op, loops), roles.batch)
        if bodies.is_reduction(op) and (found := self._in_two_steps(op, loops)):
            return [found]
        return self.copy(op)

    # Contractions and constants

    def _scale_moved(self, op: Op, loops: _Loops) -> _Loops:
        """Attention scales its keys, which are many and shared, where the queries would do."""
        lhs, rhs, _ = loops.operands
        if op.operands[1] in self.constants or lhs.element.bits < max(32, rhs.element.bits):
            return loops
        point = access.variables(loops.extents)
        *_, last = views(loops.read(1, point))
        if not (found := _scaled(last)):
            return loops
        keys, scale = found
        map = as_map(keys.at, point)
        if not map or not map.is_projection or not viewed(keys):
            return loops
        scaled = build.elementwise(
            self, [lhs], lhs.element, lambda x: (Term(self, x) * scale).value
        )
        return loops.with_operand(0, scaled, loops.maps[0]).with_operand(1, keys.value, map)

    def _split(self, loops: _Loops, loop: int, inner: Size) -> _Loops:
        outer, rank = loops.extents[loop] // inner, len(loops.extents) + 1
        operands, maps = [], []
        for value, map in zip(loops.operands, loops.maps):
            shape: list[Size] = []
            results: list[Size] = []
            for position, extent in zip(map.positions, value.shape):
                if position == loop:
                    shape += [outer, inner]
                    results += [affine.dim(loop), affine.dim(loop + 1)]
                elif position is None:
                    shape.append(extent)
                    results.append(0)
                else:
                    shape.append(extent)
                    results.append(affine.dim(position if position < loop else position + 1))
            scalar = uniform_value(value) if value is loops.operands[-1] else None
            if isinstance(scalar, Value):
                value = build.fill(self, scalar, build.empty(self, shape, value.element))
            operands.append(self.reshaped(value, shape) if value.is_tensor else value)
            maps.append(AffineMap(rank, tuple(results)))
        extents = (*loops.extents[:loop], outer, inner, *loops.extents[loop + 1 :])
        return _Loops(tuple(operands), tuple(maps), extents)

    def _direct(self, loops: _Loops) -> _Loops:
        """Each input is read as far upstream as a projection can."""
        point = access.variables(loops.extents)
        summed = set(range(len(point))) - set(loops.maps[-1].used)
        for number in range(len(loops.operands) - 1):
            chain = list(views(loops.read(number, point)))
            needed = summed.intersection(loops.maps[number].used)
            while len(chain) > 1:
                map = as_map(chain[-1].at, point)
                pairs = zip(chain[-1].value.shape, map.positions if map else ())
                is_whole = all(n == (1 if p is None else loops.extents[p]) for n, p in pairs)
                if map and map.is_projection and is_whole and needed.issubset(map.used):
                    if _hides_loops(chain):
                        loops = loops.with_operand(number, chain[-1].value, map)
                    break
                chain.pop()
        return loops

    def _folded(self, op: Op, loops: _Loops, splittable: Sequence[int]) -> Sequence[Value]:
        shape = loops.operands[-1].shape
        given = tuple(self.mapped(op.operands))
        while found := next(_splits(loops, splittable), None):
            loops = self._split(loops, *found)
            loop = found[0]
            splittable = [n if n < loop else n + 1 for n in splittable] + [loop]
        loops = self._direct(loops)
        *ins, out = loops.operands
        read = {loop for map in loops.maps[:-1] for loop in map.used}
        repeated = [n for n in loops.maps[-1].used if n not in read and loops.extents[n] != 1]
        if not repeated or (bodies.is_reduction(op) and not isinstance(uniform_value(out), Value)):
            if loops.operands == given:
                return self.copy(op)
            return [self.reshaped(self._built(op, ins, out, loops.maps), shape)]
        return [self.reshaped(self._broadcast(op, loops, repeated), shape)]

    def _broadcast(self, op: Op, loops: _Loops, repeated: Sequence[int]) -> Value:
        """The op without the loops that no input depends on, and then a copy for each of those."""
        *ins, out = loops.operands
        start = uniform_value(out) if bodies.is_reduction(op) else None
        others = [loop for loop in range(len(loops.extents)) if loop not in repeated]
        step = AffineMap.select(len(loops.extents), others).inverse()
        kept = [axis for axis, loop in enumerate(loops.maps[-1].positions) if loop not in repeated]
        once = build.empty(self, [out.shape[axis] for axis in kept], out.element)
        once = build.fill(self, start, once) if isinstance(start, Value) else once
        spread = AffineMap.select(len(out.shape), kept)
        maps = [map.after(step) for map in (*loops.maps[:-1], spread.after(loops.maps[-1]))]
        once = self._built(op, ins, once, maps)
        return build.elementwise(self, [once], out.element, lambda x: x, out.shape, [spread])

    def _built(self, op: Op, ins: Sequence[Value], out: Value, maps: Sequence[AffineMap]) -> Value:
        body = op.regions[0]
        (result,) = build.generic(self, ins, [out], maps, lambda *args: self.body(body, args))
        return result

    # Other reductions

    def _in_two_steps(self, op: Op, loops: _Loops) -> Value | None:
        """A sum over a reshape that merges part of one dim with all of others: first over those
        others, in the source's own dims, and then over the parts."""
        *ins, out = loops.operands
        whole = AffineMap.identity(len(loops.extents))
        first = next((x for x, map in zip(ins, loops.maps) if map == whole), None)
        name, _ = bodies.combiner(op) or ("", None)
        if not first or name != "arith.addf" or out.element.bits < 32:
            return None
        source = unshaped(first)
        at = access.variables(source.shape)
        point = reindex(at, source.shape, first.shape)
        if not (kept := _leading_axes(source, at, out, loops.maps[-1](point))):
            return None
        rank = len(source.shape)
        reads = [
            (source, AffineMap.identity(rank))
            if x is first and map == whole
            else (x, as_map(map(point), at))
            for x, map in zip(ins, loops.maps)
        ]
        maps = [map for _, map in reads if map]
        if len(maps) < len(reads):
            return None
        zeros = build.full(self, [source.shape[n] for n in kept], out.element, -0.0)
        parts = self._built(op, [x for x, _ in reads], zeros, [*maps, AffineMap.select(rank, kept)])
        return self._added_up(parts, out)

    def _added_up(self, parts: Value, out: Value) -> Value:
        """Each element of ``out`` plus its own run of the ``parts``."""
        rank = len(out.shape)
        run = index.product(parts.shape) // index.product(out.shape)
        runs = build.reshape(self, parts, [*out.shape, run])
        maps = [AffineMap.identity(rank + 1), AffineMap.select(rank + 1, range(rank))]
        return compute(self, [runs], out, maps, lambda part, total: total + part)


def _leading_axes(source: Value, at: Index, out: Value, written: Index) -> list[int]:
    """The axes of ``source`` that say which sum its element ``at`` is ``written`` to. There are
    none unless each sum takes a run of several places along them, and all of some other axis."""
    kept = [n for n, i in enumerate(at) if not index.leaves(i).isdisjoint(index.leaves(*written))]
    extents = [source.shape[n] for n in kept]
    sums, places = index.product(out.shape), index.product(extents)
    if sums in (0, places) or places % sums != 0:
        return []
    place = index.linearize([at[n] for n in kept], extents)
    is_in_runs = index.linearize(written, out.shape) == place // index.maximum(places // sums, 1)
    has_other_axes = any(i != 0 and n not in kept for n, i in enumerate(at))
    return kept if is_in_runs and has_other_axes else []


def fold_views(module: Module) -> Module:
    return _Folder().module(module)
