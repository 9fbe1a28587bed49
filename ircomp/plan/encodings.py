"""Where each encoding is set, and in which forms a dispatch stores its results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ircomp.analysis import access
from ircomp.analysis.access import volume
from ircomp.analysis.bodies import (
    has_windows,
    is_copy,
    is_matrix_product,
    is_reduction,
    needed_values,
    tensor_ops,
)
from ircomp.analysis.reuse import is_repeatable
from ircomp.ir import AffineMap, Block, Encoding, Function, LoopRoles, Op, Value, affine, index
from ircomp.ops.control import Dispatch, GlobalStore
from ircomp.ops.encoding import AnyEncodingChange, SetEncoding
from ircomp.ops.movement import InsertSlice, Piece
from ircomp.ops.structured import Generic, generic_of, loop_extents
from ircomp.plan.layouts import fits
from ircomp.targets.costs import USUAL_COSTS


def _feeding(value: Value, local: set[Op]) -> list[Op] | None:
    """The ops among ``local`` that ``value`` comes from, if they only move data and add none."""
    op = value.owner
    if op is None or op not in local:
        return []
    moves = is_repeatable(op) and (is_copy(op) or not isinstance(op.kind, Generic))
    if value.is_tensor and (not moves or isinstance(op.kind, AnyEncodingChange)):
        return None
    found = [_feeding(operand, local) for operand in op.inputs]
    return None if None in found else [*(inner for part in found for inner in part or ()), op]


def _fills_panels(dispatch: Op) -> bool:
    """Whether the dispatch can pack a factor block by block, each element about once."""
    reductions = list(filter(is_reduction, dispatch.regions[0].ops))
    is_product = len(reductions) == 1 and is_matrix_product(reductions[0])
    return is_product and not has_windows(reductions[0])


def _has_few_queries(dispatch: Op) -> bool:
    """Whether it is an attention that may read each key just once, as in decoding. A dynamic
    number of queries counts as few, unless it is that of the keys too."""
    products = list(filter(is_matrix_product, dispatch.regions[0].ops))
    if len(products) != 2 or any(map(has_windows, products)):
        return False
    roles = LoopRoles.of(generic_of(products[0]).maps)
    extents = loop_extents(products[0])
    rows = [extents[loop] for loop in roles.m]
    if isinstance(count := index.product(rows), int):
        return count <= USUAL_COSTS.blocks.rows_in_l1
    return index.product(extents[loop] for loop in roles.n) not in rows


def _stays_plain(value: Value, kept: set[Value]) -> bool:
    """Whether a dispatch's result is stored plain in any case, so that tiles would be a copy."""
    if not value.owner or not isinstance(value.kind, Dispatch):
        return False
    inner = value.owner.regions[0].results[value.owner.results.index(value)]
    return value in kept or isinstance(inner.kind, InsertSlice)


def plan_hoisting(block: Block, constants: frozenset[Value]) -> dict[Op, list[Op]]:
    """The ``set_encoding`` ops that leave the block's dispatches, each with the ops that feed it.

    One stays if nothing else could take it over or share it, since a panel costs no memory.
    """
    leaving: dict[Op, list[Op]] = {}
    optional: dict[Hashable, list[Op]] = defaultdict(list)
    defined = {*block.args, *(value for op in block.ops for value in op.results)}
    stores = (op.operands[0] for op in block.ops if isinstance(op.kind, GlobalStore))
    kept = {*block.results, *stores}
    for dispatch in (op for op in block.ops if isinstance(op.kind, Dispatch)):
        local = set(dispatch.regions[0].ops)
        for mark in dispatch.regions[0].ops:
            if not isinstance(mark.kind, SetEncoding):
                continue
            source, operand = mark.operands[0], mark.kind.encoding.operand
            feeding = _feeding(source, local)
            if feeding is None or (operand == 2 and source not in constants):
                continue  # What is added to the sums is read once, where it lies.
            inputs = (value for op in feeding for value in op.inputs if value.owner not in local)
            read = [value for value in inputs if value.is_tensor] if feeding else [source]
            # The LHS is read in place through any view, and a broadcast is not stored.
            grows = sum(volume(value.shape) for value in read) < volume(source.shape)
            if feeding and (operand != 1 or grows):
                continue
            leaving[mark] = feeding
            has_producer = isinstance(source.kind, Dispatch) or source in constants
            if not has_producer:
                may_stay = _fills_panels(dispatch) or _has_few_queries(dispatch)
            else:
                may_stay = _stays_plain(source, kept) and _has_few_queries(dispatch)
            if may_stay and defined.issuperset(read):
                optional[(*read, mark.kind)].append(mark)
    for mark, *others in optional.values():
        if not others:
            del leaving[mark]
    return leaving


def _outside_dispatches(block: Block) -> list[Op]:
    regions = (x for op in block.ops if not isinstance(op.kind, Dispatch) for x in op.regions)
    return [*block.ops, *(op for region in regions for op in _outside_dispatches(region))]


def _channel_loop(maps: Sequence[AffineMap], operand: int) -> int | None:
    """The loop along which a convolution's input, or any product's result, is best contiguous."""
    roles = LoopRoles.of(maps)
    own = (roles.k if operand == 0 else roles.n) if roles.m and roles.n else roles.batch
    return own[-1] if own and (maps[0].has_windows or (operand == 2 and roles.m)) else None


def _channel_axis(encoding: Encoding) -> int | None:
    """Which dim of a convolution's input its encoding puts last."""
    loop, positions = _channel_loop(encoding.maps, 0), encoding.tensor_map.positions
    is_there = encoding.operand == 0 and loop is not None and loop in positions
    return positions.index(loop) if is_there else None


def channels_last(value: Value, axis: int) -> Encoding:
    """That of a depthwise convolution's input, which has no tiles on any target."""
    rank = len(value.shape)
    *dims, tap = (affine.dim(loop) for loop in range(rank + 1))
    reads = ([*dims[:-1], dims[-1] + tap], [dims[axis], tap], dims)
    return Encoding(0, (value.element,) * 3, tuple(AffineMap(rank + 1, (*x,)) for x in reads))


def _computed_along(body: Block, product: Op, value: Value) -> int | None:
    """The dim of a dispatch's result that its product's vectors run along."""
    maps = generic_of(product).maps
    at = access.variables(product.result.shape)
    ops = tensor_ops(body.ops[body.ops.index(product) :])
    reached = access.follow_all(ops, [Piece(product.result, at)])
    loop = _channel_loop(maps, 2)
    if not reached or value not in reached or loop is None:
        return None
    channels = access.leaves_of([at[maps[2].positions.index(loop)]])
    first, second = (
        [index.substitute(i, dict.fromkeys(channels, n)) for i in reached[value].at] for n in (0, 1)
    )
    return next((axis for axis, i in enumerate(first) if second[axis] - i == 1), None)


def _same_axis(source: Value, axis: int, result: Value) -> int | None:
    """The dim of a dispatch's result that stands for one of a tensor that it reads."""
    extent, shape = source.shape[axis], result.shape
    others = [(*x[:axis], *x[axis + 1 :]) for x in (source.shape, shape)]
    if axis < len(shape) and (shape[axis] == extent or others[0] == others[1]):
        return axis
    return shape.index(extent) if shape.count(extent) == 1 else None


def _factors_of_matmuls(dispatch: Op) -> set[Value]:
    """What the factors of its products come from. Those without windows expect plain rows."""
    (body,) = dispatch.regions
    products = (op for op in body.ops if is_matrix_product(op) and not has_windows(op))
    return needed_values(body, [value for op in products for value in op.operands[:2]])


class Forms:
    """The encodings that a function wants of each tensor, once they are hoisted."""

    def __init__(self, function: Function) -> None:
        self.wanted: dict[Value, dict[Encoding, None]] = defaultdict(dict)
        self._read_by_dispatches: set[Value] = set()
        self._read_by_matmuls: set[Value] = set()
        #: For each tensor that is stored with its channels last, the dim that they are.
        self._channels: dict[Value, int] = {}
        self._needed_plain = set(function.body.results)
        for op in _outside_dispatches(function.body):
            if isinstance(op.kind, SetEncoding):
                self.wanted[op.operands[0]][op.kind.encoding] = None
            elif isinstance(op.kind, Dispatch):
                self._read_by_dispatches.update(op.captures)
                self._read_by_matmuls.update(_factors_of_matmuls(op))
            else:
                self._needed_plain.update(op.operands, *(block.results for block in op.regions))

    def _natural_axis(self, dispatch: Op, inner: Value) -> int | None:
        """Channels stay last from one convolution to the next, through all that lies between."""
        (body,) = dispatch.regions
        if products := list(filter(is_matrix_product, body.ops)):
            return _computed_along(body, products[-1], inner)
        sources = (value for value in dispatch.captures if value in self._channels)
        source = max(sources, key=lambda value: volume(value.shape), default=None)
        return _same_axis(source, self._channels[source], inner) if source else None

    def _unasked(self, dispatch: Op, inner: Value) -> Encoding | None:
        axis = self._natural_axis(dispatch, inner)
        if axis is None or volume(inner.shape[axis + 1 :]) == 1:
            return None
        is_wide = volume([inner.shape[axis]]) >= USUAL_COSTS.loops.fewest_channels_last
        return channels_last(inner, axis) if is_wide else None

    def _choose(self, dispatch: Op, outer: Value, inner: Value) -> list[Encoding | None]:
        if not inner.is_tensor or inner.tensor.encoding or isinstance(inner.kind, InsertSlice):
            return [None]
        wanted = self.wanted[outer]
        if outer in self._needed_plain:
            return [None, *wanted]
        if not wanted:
            return [None if outer in self._read_by_matmuls else self._unasked(dispatch, inner)]
        # Other dispatches read an LHS's layout as easily as the plain one.
        if outer in self._read_by_dispatches and all(e.operand != 0 for e in wanted):
            return [None, *wanted]
        return [*wanted]

    def stored(self, dispatch: Op, outer: Value, inner: Value) -> list[Encoding | None]:
        """The encodings in which a dispatch stores a result. None is the plain form. This is to
        be asked of the dispatches in their order."""
        forms = self._choose(dispatch, outer, inner)
        for form in filter(None, forms if None not in forms else ()):
            if fits(form, outer.shape) and (axis := _channel_axis(form)) is not None:
                self._channels[outer] = axis
        return forms
