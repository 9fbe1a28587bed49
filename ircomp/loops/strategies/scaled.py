"""The strategy for two dequantized factors whose scales change along K, a group at a time.

The kernel sums each group's levels in integers, and adds that to floats with both scales:

    sum(a * sa * ((w - z) * sw + o))
        = sum over groups of sw * sa * sum(a * w) - (sw * z - o) * sa * sum(a)
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce
from itertools import takewhile
from typing import NamedTuple

from ircomp.analysis import access
from ircomp.analysis.bodies import EXTENSIONS
from ircomp.analysis.quantized import GROUP_UNIT, Dequantization, dequantized
from ircomp.analysis.views import views
from ircomp.ir import F32, I32, I64, Leaf, Size, index
from ircomp.ir.index import ceildiv
from ircomp.loops import nests, nodes
from ircomp.loops.nodes import (
    Address,
    Apply,
    Buffer,
    Const,
    Load,
    Loop,
    Multiply,
    Node,
    Store,
    StoreAddress,
)
from ircomp.loops.reduction import converted, summed_in_lanes
from ircomp.loops.scaled_shape import ScaledShape, decoding_for
from ircomp.loops.strategies import operands
from ircomp.loops.strategies.product import Product
from ircomp.loops.strategies.streams import Streams
from ircomp.loops.work import STAGGER, Body, Nest, Plan, Work
from ircomp.ops.kernel import BLOCKS
from ircomp.ops.movement import Piece, Unpack
from ircomp.ops.structured import generic_of
from ircomp.plan.bit_planes import chunk_size, low_bits
from ircomp.plan.blocking import MatrixProblem, derived, scaled_blocks
from ircomp.plan.vectors import Axis, flattened, flattened_axes

#: A longer group is taken in parts, so that sums of bytes times 4 bits stay within 16 bits.
_LONGEST_GROUP = 32


class _Factor(NamedTuple):
    source: Dequantization
    levels: Node
    scale: Node
    zero_point: Node | None
    offset: Node | None

    @property
    def parameters(self) -> list[Node]:
        return [x for x in (self.scale, self.zero_point, self.offset) if x]


def _still_packed(piece: Piece) -> Piece:
    """Activations whose groups are not the weights' are unpacked and reshaped on their way."""
    *_, last = views(piece)
    op = last.value.owner
    return op.kind.pull(op, last.at)[0] if op and isinstance(op.kind, Unpack) else last


def _factor(work: Work, number: int, replaced: dict[Leaf, Size]) -> _Factor | None:
    op = work.stage.op
    at = [index.substitute(i, replaced) for i in generic_of(op).maps[number](work.stage.point)]
    found, place = dequantized(_still_packed(Piece(op.operands[number], tuple(at)))) or (None, ())
    if not found or not found.scale or found.op not in work.elements.inside:
        return None
    parts = [found.clamped or found.levels, *filter(None, found.parameters)]
    loops = access.loops_at(found.op, found.op.result, place)
    known = dict(zip([*parts, None], [*work.elements.body(found.op, loops, parts), None]))
    levels, scale, zero = known[parts[0]], known[found.scale], known[found.zero_point]
    assert levels and scale
    if zero and zero.type.kind == "int":
        zero = nodes.apply("arith.sitofp", zero, to=F32)
    return _Factor(found, levels, scale, zero, known[found.offset])


def _biased(zero_point: Node | None, bias: int) -> Node | None:
    """The zero point of levels that the kernel reads with ``bias`` added."""
    if zero_point is None or isinstance(zero_point, Const):
        total = bias + (float(zero_point.data) if zero_point else 0)
        return nodes.number(F32, total) if total else None
    return nodes.apply("arith.addf", zero_point, nodes.number(F32, bias)) if bias else zero_point


def _times(a: Node, b: Node) -> Node:
    return nodes.apply("arith.mulf", a, b)


class _Scaled:
    def __init__(self, product: Product, shape: ScaledShape, weights: operands.PackedTiles) -> None:
        self.work = work = product.work
        self.product, self.shape, self.weights = product, shape, weights
        column, self.k = self.product.column, flattened(work.stage.summed)
        self.group = Leaf("group", self.k.high // shape.group)
        self.lhs, self.rhs = (self._at(n, self.group.expr * shape.group) for n in (0, 1))
        self.zero_point = _biased(self.rhs.zero_point, shape.decoding.bias)
        varying = nodes.dependencies(self.rhs.levels, *self.rhs.parameters)
        others = [axis.leaf for axis in work.axes if axis.leaf is not column]
        m = flattened([leaf for leaf in others if leaf not in varying])
        batch = [Axis.over(leaf) for leaf in others if leaf in varying]
        sizes = index.product(axis.span for axis in batch), m.high, column.count, self.k.high
        self.problem = MatrixProblem(*sizes, shape.instruction, shape.vectors, fills_lhs=True)
        self.blocks = blocks = scaled_blocks(self.problem, work.target, product.kernel.blocks)
        down = Leaf("down", derived(ceildiv(m.high, blocks.rows)))
        across = Leaf("across", derived(ceildiv(column.count, blocks.columns)))
        self.block = flattened_axes([*batch, Axis.over(down), Axis.over(across)], "block")
        self.rows = m.part(down.expr * blocks.rows, blocks.rows)
        self.columns = Axis.over(column).part(across.expr * blocks.columns, blocks.columns)
        self.row = self.rows.leaf.expr - self.rows.low

    def _at(self, number: int, depth: Size) -> _Factor:
        """A factor at one place along K."""
        places = {self.k.leaf: depth}
        places |= {leaf: index.substitute(size, places) for leaf, size in self.k.aliases.items()}
        factor = _factor(self.work, number, places)
        assert factor
        return factor

    def _row_levels(self, table: Buffer) -> Body:
        """Each row in the order in which narrow weights come out of their words: one phase after
        another."""
        shape, depth, operand = self.shape, self.k.high, self.shape.instruction.operand
        pitch = depth + 4 * STAGGER
        step = Leaf("step", depth // shape.phases)
        panel, stores = self.work.scratch.take(operand, self.blocks.rows * pitch), []
        for phase in range(shape.phases):
            level = converted(self._at(0, step.expr * shape.phases + phase).levels, operand)
            stores.append(Store(panel, self.row * pitch + phase * step.count + step.expr, level))
        point = StoreAddress(Address(table, self.row), Address(panel, self.row * pitch))
        return [point, *nests.nest([Axis.over(step)], stores, self.work.target)]

    def _row_scales(self, table: Buffer) -> Body:
        """For each group ``sa``, and then ``-sa * sum(a)``, times ``z`` if that is a number."""
        group, zero_point, target = self.group, self.zero_point, self.work.target
        panel = self.work.scratch.take(F32, 2 * self.blocks.rows * group.count)
        start = 2 * self.row * group.count
        point = StoreAddress(Address(table, self.blocks.rows + self.row), Address(panel, start))
        body: Body = [Store(panel, start + group.expr, self.lhs.scale)]
        if self.shape.offsets:
            within = Leaf("within", self.shape.group)
            level = self._at(0, group.expr * self.shape.group + within.expr).levels
            summing, total = summed_in_lanes(converted(level, I32), within, target)
            offset = _times(nodes.apply("arith.sitofp", total, to=F32), self.lhs.scale)
            offset = nodes.apply("arith.negf", offset)
            if zero_point and not self.shape.zero_points:
                offset = _times(offset, zero_point)
            body += [summing, Store(panel, start + group.count + group.expr, offset)]
        return [point, Loop(Axis.over(group), body)]

    def _stored_scales(self) -> operands.PackedTiles | None:
        """The columns' scales, if they are all that is needed, and lie in tiles of floats."""
        load, width = self.rhs.scale, self.product.width
        if isinstance(load, Apply) and load.kind.op == "arith.extf":
            (load,) = load.operands
        if self.shape.zero_points or not isinstance(load, Load) or load.type.bits < 16:
            return None
        found = operands.packed_tiles(load, self.product.column, [self.group], width, 1)
        pitches = [index.stride_of(x.load.offset, x.tile) for x in (found, self.weights) if x]
        return found if pitches == [self.group.count * width, self.k.high * width] else None

    def _column_scales(self, streams: Streams) -> tuple[Address, Body]:
        """For each stream and group a tile of ``sw``, and then one of ``sw * z - o`` if the rows'
        offsets do not account for that."""
        parts, width = [self.rhs.scale], self.product.width
        if self.shape.zero_points:
            terms = [_times(self.rhs.scale, self.zero_point)] if self.zero_point else []
            terms += [nodes.apply("arith.negf", self.rhs.offset)] if self.rhs.offset else []
            parts.append(reduce(partial(nodes.apply, "arith.addf"), terms))
        columns, count = streams.columns, self.group.count
        panel = self.work.scratch.take(F32, streams.most * count * len(parts) * width)
        group = streams.ways.leaf.expr * count + self.group.expr
        place = group * len(parts) * width + columns.leaf.expr - columns.low
        ahead = {columns.leaf: columns.leaf.expr + width}
        early = [x for part in parts for x in nodes.prefetches(part, columns.leaf, ahead)]
        stores = [Store(panel, place + n * width, part) for n, part in enumerate(parts)]
        lanes = self.shape.instruction.lanes(self.work.target)
        vectors = replace(columns, lanes=width & -width, tail_lanes=lanes)
        loops = [streams.ways, Axis.over(self.group), vectors]
        return Address(panel, 0), nests.wrap(loops, [*early, *stores])

    def _tile_of_weights(self, tile: Size) -> Address:
        load = self.weights.load
        start = index.substitute(load.offset, {self.weights.tile: tile})
        return Address(load.buffer, start * load.buffer.element_bits // 8)

    def lower(self) -> Nest:
        scratch, width, rows, blocks = self.work.scratch, self.product.width, self.rows, self.blocks
        table = scratch.take(I64, 2 * blocks.rows)
        prepare = Loop(rows, [*self._row_levels(table), *self._row_scales(table)])
        streams = Streams(self.columns, width, blocks.rows, self.product.height)
        columns = streams.columns
        ways = streams.ways
        pitch = streams.most * width
        shape, fill = self.shape, Body()
        if stored := self._stored_scales():
            start = index.substitute(stored.load.offset, {stored.tile: streams.first})
            shape = replace(shape, stored_scales=stored.load.type)
            scales = Address(stored.load.buffer, start)
        else:
            scales, fill = self._column_scales(streams)
        sums = scratch.take(F32, blocks.rows * pitch, [streams.steps.leaf])
        first = self._tile_of_weights(streams.first)
        tallest = self.product.height
        if isinstance(self.problem.m, int):
            tallest = min(tallest, self.problem.m)
        call = Multiply(
            shape=shape,
            heights=frozenset(range(1, tallest + 1)),
            rows=rows.span,
            tiles=ways.span,
            table=Address(table, 0),
            segments=self.group.count,
            run=self.shape.group,
            table_pitch=blocks.rows,
            rhs=first,
            rhs_step=self._tile_of_weights(streams.first + streams.distance).offset - first.offset,
            sums=Address(sums, 0),
            sums_pitch=pitch,
            accumulate=0,
            upcoming=self._tile_of_weights(streams.first + 1),
            scales=scales,
        )
        column = ways.leaf.expr * width + columns.leaf.expr - columns.low
        total = Load(F32, sums, self.row * pitch + column)
        epilogue = self.work.finish([self.product.result(total)])
        finish = nests.nest([rows, columns], epilogue, self.work.target)
        return Nest([self.block], [prepare, Loop(streams.steps, [*fill, call, Loop(ways, finish)])])


def plan(product: Product) -> Plan | None:
    """None if the factors do not lie as the kernel reads them."""
    work, summed = product.work, product.summed
    if product.instruction.accumulator is not I32 or work.stage.op.result.element is not F32:
        return None
    lhs, rhs = (_factor(work, number, {}) for number in (0, 1))
    if not work.parallel or product.kernel.rhs != 1:
        return None
    if not lhs or not rhs or not isinstance(load := rhs.levels, Load):
        return None
    instruction, bits = product.instruction, load.type.bits
    varying = nodes.dependencies(*lhs.parameters, *rhs.parameters)
    extent = index.product(x.count for x in takewhile(lambda x: x not in varying, summed[::-1]))
    if not lhs.source.is_scaled_bytes or not isinstance(extent, int) or extent % GROUP_UNIT:
        return None
    depth = 32 // low_bits(bits) if bits < 8 else instruction.k
    weights = operands.packed_tiles(load, product.column, summed, product.width, depth)
    group, unsigned = math.gcd(extent, _LONGEST_GROUP), rhs.source.unsigned
    if not weights or load.buffer.element_bits != bits or group * product.width % chunk_size(bits):
        return None
    decoding = decoding_for(instruction, bits, unsigned, rhs.source.table, lhs.source.reach)
    if not decoding:
        return None
    zero_point = _biased(rhs.zero_point, decoding.bias)
    shape = ScaledShape(
        instruction,
        product.kernel.vectors,
        load.type,
        extension=EXTENSIONS[1 + unsigned] if bits == 8 < instruction.operand.bits else "",
        group=group,
        offsets=bool(zero_point or rhs.offset),
        zero_points=bool(rhs.offset) or not isinstance(zero_point, Const | None),
        decoding=decoding,
    )
    cost = product.work.target.costs.kernels.scaled
    return Plan.on_matrix_kernel(cost, BLOCKS, partial(_Scaled, product, shape, weights))
