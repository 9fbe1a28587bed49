"""Write plans out as ``scf.for`` loops over slices. The planner has decided every box and depth."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ircomp.ir import AffineMap, Leaf, Module, Op, Size, Symbol, Value, affine, index
from ircomp.ops import build
from ircomp.ops.movement import AnyReshape, ExtractSlice, Piece
from ircomp.ops.rewrite import Rewriter
from ircomp.ops.structured import Generic, LoopIndex, generic_of
from ircomp.ops.tensor import Dim, Empty
from ircomp.passes.common import check_sizes
from ircomp.plan import spans
from ircomp.plan.spans import Box, Span
from ircomp.plan.tiling import Nest, Place, Plan, Read

#: In characters of one affine expression, well under the parser's limit.
_LONGEST_TEXT = 200


class _Tiler(Rewriter):
    """Every op is copied, and those that only a nest needed then die."""

    def __init__(self, plans: Iterable[Plan]) -> None:
        super().__init__()
        self.nests = {nest.last: nest for nest in map(Nest, plans) if nest.loops}
        #: For each counter of an open loop, the loop's variable and its step.
        self.open: dict[Leaf, tuple[Size, int]] = {}
        #: The part of each of the group's values that has been computed here.
        self.tiles: dict[Value, tuple[Value, Box]] = {}
        #: Inside the body of a tile, where the tile starts.
        self.origin: Sequence[Size] = ()

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.nests:
            return self._nest(self.nests[op])
        if isinstance(op.kind, Dim):  # Asking for an extent must not keep a whole tensor alive.
            return [build.index_value(self, op.kind.result_size(self.mapped(op.operands)) or 0)]
        if isinstance(op.kind, LoopIndex) and self.origin:
            return [build.index_value(self, self.value(op.kind).size + self.origin[op.kind.loop])]
        origin = self.origin
        self.origin = () if isinstance(op.kind, Generic) else self.origin
        results = self.copy(op)
        self.origin = origin
        return results

    def size(self, old: Size) -> Size:
        """A planned size in terms of the new values. A counter times its step is the variable."""
        terms: list[Size] = []
        for monomial, scale in index.terms_of(old).items():
            factors: list[Size] = []
            for atom in monomial:
                if isinstance(atom, index.Compound):
                    apply = index.OPERATORS[atom.operator]
                    factors.append(apply(self.size(atom.left), self.size(atom.right)))
                elif isinstance(atom, Symbol):
                    source = self[atom.source]
                    factors.append(source.size if atom.axis is None else source.shape[atom.axis])
                elif isinstance(atom, Leaf) and atom in self.open:
                    variable, step = self.open[atom]
                    factors.append(variable // step if scale % step else variable)
                    scale = scale if scale % step else scale // step
                else:
                    factors.append(atom.expr)
            terms.append(index.product(factors) * scale)
        return index.total(terms)

    def sizes(self, old: Iterable[Size]) -> list[Size]:
        return [self._short(self.size(size)) for size in old]

    def _index(self, size: Size) -> Value:
        return build.index_value(self, self._short(size))

    def _short(self, size: Size) -> Size:
        """The parser limits an expression's length, so a long one is computed here in parts."""
        if len(str(size)) <= _LONGEST_TEXT or isinstance(index.as_atom(size), Leaf):
            return size
        if ("short", size) not in self.available:
            (monomial, scale), *others = terms = sorted(index.terms_of(size).items())
            atom = index.as_atom(size)
            if others:
                half = index.polynomial(dict(terms[: len(terms) // 2]))
                name = "addi"
                left = half
                right = size - half
            elif not isinstance(atom, index.Compound):
                name = "muli"
                left = monomial[0].expr
                right = index.polynomial({monomial[1:]: scale})
            elif atom.operator == "mod":
                quotient = self._short(self._short(atom.left) // self._short(atom.right))
                name = "subi"
                left = atom.left
                right = quotient * self._short(atom.right)
            else:
                name = f"{atom.operator}si"
                left = atom.left
                right = atom.right
            value = build.scalar(self, f"arith.{name}", self._index(left), self._index(right))
            self.available["short", size] = (value,)
        return Symbol(self.available["short", size][0]).expr

    # Loops

    def _nest(self, nest: Nest) -> Sequence[Value]:
        self.tiles = {}
        last = nest.last
        for place in nest.places:
            self.location = place.op.location
            check_sizes(self, place.op, lambda size: self._short(self.size(size)))
        self._producers(nest, 0)
        if nest.accumulates:
            outs = last.operands[-len(last.results) :]
            first = [self._slice(out, spans.whole(out.shape)) for out in outs]
        else:
            first = [build.empty(self, self.sizes(v.shape), v.element) for v in last.results]
        return self._loop(nest, 0, first)

    def _loop(self, nest: Nest, depth: int, carried: Sequence[Value]) -> Sequence[Value]:
        root = nest.places[-1]
        if depth == len(nest.loops):
            return self._step(nest, carried)
        position, step, counter = nest.loops[depth]

        def body(variable: Value, *carried: Value) -> Sequence[Value]:
            variable.name = f"d{position}"
            self.open[counter] = (variable.size, step)
            self._producers(nest, depth + 1)
            return self._loop(nest, depth + 1, carried)

        self.location = root.op.location
        (extent,) = self.sizes([list(root.ranges)[position].count])
        return build.loop(self, extent, carried, body, step)

    def _producers(self, nest: Nest, depth: int) -> None:
        for place in nest.places[:-1]:
            if place.depth == depth:
                for result, tile in zip(place.op.results, self._compute(place)):
                    self.tiles[result] = tile, place.result_box(result)

    def _step(self, nest: Nest, carried: Sequence[Value]) -> list[Value]:
        root = nest.places[-1]
        boxes = [root.result_box(result) for result in root.op.results]
        offsets = [self.sizes(span.start for span in box) for box in boxes]
        sums = [
            build.extract_slice(self, whole, at, self.sizes(spans.shape_of(box)))
            for whole, at, box in zip(carried, offsets, boxes)
            if nest.accumulates
        ]
        tiles = self._compute(root, sums)
        return [build.insert_slice(self, *stored) for stored in zip(tiles, carried, offsets)]

    # Tiles

    def _compute(self, place: Place, sums: Sequence[Value] = ()) -> Sequence[Value]:
        self.location = place.op.location
        structured = isinstance(place.op.kind, Generic)
        tiles = self._structured(place, sums) if structured else [self._moved(place)]
        for tile, result in zip(tiles, place.op.results):
            tile.name = tile.name or result.name
        return tiles

    def _held(self, value: Value) -> tuple[Value, Box]:
        return self.tiles.get(value) or (self[value], spans.whole(value.shape))

    def _slice(self, value: Value, box: Box) -> Value:
        source, held = self._held(value)
        shape = self.sizes(spans.shape_of(box))
        if held == box:
            return source
        if isinstance(value.kind, Empty):
            return build.empty(self, shape, value.element)
        offsets = self.sizes(span.start - outer.start for span, outer in zip(box, held))
        key = "slice", source, box
        return build.once(self, key, lambda: build.extract_slice(self, source, offsets, shape))

    def _gather(self, ranges: Mapping[Leaf, Span], pieces: Sequence[Piece]) -> Value:
        """A tensor over ``ranges`` that holds the first piece that applies."""

        def element(*offsets: Value) -> Value:
            point = {
                leaf: self.size(span.start) + offset.size
                for (leaf, span), offset in zip(ranges.items(), offsets)
            }

            def number(size: Size) -> Value:
                return self._index(index.substitute(self.size(size), point))

            found = None
            for value, at, bounds in reversed(pieces):
                chosen, held = self._held(value)
                if value.is_tensor:
                    within = [number(i - span.start) for i, span in zip(at, held)]
                    chosen = build.extract(self, chosen, within)
                for bound in bounds:
                    holds = build.compare(self, "sge", number(bound), number(0))
                    chosen = build.select(self, holds, chosen, found or chosen)
                found = chosen
            assert found
            return found

        shape = self.sizes(span.size for span in ranges.values())
        return build.generate(self, shape, pieces[0].value.element, element)

    def _moved(self, place: Place) -> Value:
        kind = place.op.kind
        reads = list(filter(None, place.reads))
        shape = spans.shape_of(place.box)
        first = reads[0]
        in_order = isinstance(kind, AnyReshape) or (
            isinstance(kind, ExtractSlice) and all(step == 1 for *_, step in kind.window(place.op))
        )
        if in_order and index.product(spans.shape_of(first.box)) == index.product(shape):
            return build.reshape(self, self._slice(first.piece.value, first.box), self.sizes(shape))
        return self._gather(place.ranges, [read.piece for read in reads])

    def _operand(self, place: Place, read: Read) -> tuple[Value, AffineMap]:
        """An operand's tile and its map. A map that would differ from tile to tile, as one with
        a remainder does, is applied beforehand."""
        ranges = place.ranges
        piece = read.piece
        point = {leaf: span.start + affine.dim(n) for n, (leaf, span) in enumerate(ranges.items())}
        starts = ((spans.ends(i, ranges) or (0, 0))[0] for i in piece.at)
        local = [index.substitute(i, point) - start for i, start in zip(piece.at, starts)]
        alike = index.leaves(*local).issubset(affine.dim_leaves(len(ranges)))
        if alike and not any(spans.compounds(*piece.at)):
            return self._slice(piece.value, read.box), AffineMap(len(ranges), tuple(local))
        used = {n: leaf for n, leaf in enumerate(ranges) if leaf in index.leaves(*piece.at)}
        gathered = self._gather({leaf: ranges[leaf] for leaf in used.values()}, [piece])
        return gathered, AffineMap.select(len(ranges), used)

    def _structured(self, place: Place, sums: Sequence[Value]) -> Sequence[Value]:
        op = place.op
        kind = generic_of(place.op)
        (body,) = place.op.regions
        ins = [self._operand(place, read) for read in place.reads[: kind.inputs] if read]
        outs = sums or [
            self._slice(read.piece.value, read.box)
            if read
            else build.empty(self, self.sizes(spans.shape_of(place.result_box(v))), v.element)
            for read, v in zip(place.reads[kind.inputs :], op.results)
        ]
        maps = (*(map for _, map in ins), *kind.output_maps)
        if maps != kind.maps or any(isinstance(inner.kind, LoopIndex) for inner in body.walk()):
            kind = replace(kind, maps=maps, spelling=None)
        self.origin = self.sizes(span.start for span in place.box)
        region = self.region(body)
        self.origin = ()
        return self.add(kind, [*(value for value, _ in ins), *outs], [region])


def apply_plans(module: Module, plans: Iterable[Plan]) -> Module:
    return _Tiler(plans).module(module)
