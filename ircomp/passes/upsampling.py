"""Multiply channels before they are upsampled, not after.

Upsampling is linear and treats all channels alike, so it commutes with a pointwise convolution,
which then has a quarter of the pixels or fewer. The decoders of detection and segmentation models
upsample some features, concatenate them with others, and mix their channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

from ircomp.analysis import access, bodies
from ircomp.analysis.uses import constant_values, users_in
from ircomp.ir import F32, AffineMap, Block, Function, Module, Op, Size, Value, affine, index
from ircomp.ops import build
from ircomp.ops.movement import UNEQUAL_PIECES, AnyReshape, Concat
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.scalar import Scalar
from ircomp.ops.structured import LoopIndex, generic_of, loop_extents
from ircomp.ops.tensor import Dim, Extract

#: Upsampling by less does not pay for another product and another sum.
_LEAST_GROWTH = 1.9


def _is_weighted_sum(body: Block, channels: int) -> bool:
    """Of elements of one channel, with the same weights for all channels."""
    linear: set[Value] = set()
    for op in body.ops:
        given = sum(x in linear for x in op.operands)
        name = op.kind.op if isinstance(op.kind, Scalar) else ""
        along = [n for n, x in enumerate(op.operands) if x.kind == LoopIndex(channels)]
        is_read = isinstance(op.kind, Extract) and along == [channels + 1]
        if is_read or (name, given) in (("arith.addf", 2), ("arith.mulf", 1)):
            linear.add(op.result)
        elif given or along or op.regions or isinstance(op.kind, Extract):
            return False
        elif isinstance(op.kind, Dim) and op.operands[1].size == channels:
            return False  # Mixing changes how many there are.
    return body.results[0] in linear


def _resampled(value: Value, channels: int) -> Value | None:
    """The tensor that each channel of ``value`` is made of, by the same linear function."""
    op = value.owner
    kept = slice(channels + 1)
    if op and isinstance(op.kind, AnyReshape):
        return op.operands[0] if op.operands[0].shape[kept] == value.shape[kept] else None
    if not op or not bodies.is_map(op):
        return None
    (body,) = op.regions
    *maps, written = generic_of(op).maps
    if written != AffineMap.identity(written.dims):
        return None
    if bodies.is_copy(op):
        is_alike = len(maps) == 1 and maps[0].results[kept] == written.results[kept]
        is_alike = is_alike and channels not in affine.dims_in(*maps[0].results[channels + 1 :])
        return op.operands[0] if is_alike and body.results[0] is body.args[0] else None
    sources = [x for x in op.captures if x.is_tensor]
    if len(sources) != 1 or sources[0] in op.operands[:-1]:
        return None
    if any(channels in map.used for map in maps):
        return None
    is_alike = sources[0].shape[kept] == value.shape[kept]
    return sources[0] if is_alike and _is_weighted_sum(body, channels) else None


def _can_stand_for(small: Value, large: Value) -> bool:
    """Along an axis of extent 1, the product's maps may be anything that gives 0."""
    pairs = zip(small.shape, large.shape)
    return len(small.shape) == len(large.shape) and all(m == 1 for m, n in pairs if n == 1)


class _Commuter(TensorRewriter):
    def function(self, function: Function) -> Function:
        self.constants = constant_values(function.body)
        self.users = users_in(function.body)
        return super().function(function)

    def _is_private(self, value: Value) -> bool:
        return len(self.users[value]) == 1

    def _channels(self, op: Op) -> int | None:
        """If ``op`` mixes the channels of each pixel by constant weights: their axis."""
        if not bodies.is_matrix_product(op) or any(x.element is not F32 for x in op.operands):
            return None
        pixels, weights, sums = op.operands
        maps = generic_of(op).maps
        point = access.variables(loop_extents(op))
        read, weighted, written = (map(point) for map in maps)
        if weights not in self.constants or len(read) != len(written):
            return None
        ends = zip(zip(read, pixels.shape), zip(written, sums.shape))
        differing = [axis for axis, (before, after) in enumerate(ends) if before != after]
        if len(differing) != 1 or not self._is_private(pixels):
            return None
        (axis,) = differing
        mixed = [read[axis], written[axis]]
        is_plain = len(access.leaves_of(mixed)) == 2
        is_one_matrix = [i for i in weighted if i != 0] in (mixed, mixed[::-1])
        summed = maps[0].positions[axis]
        is_loop = summed is not None and summed in maps[1].positions
        return axis if is_plain and is_one_matrix and is_loop else None

    def _upsampling(self, value: Value, axis: int) -> list[Value]:
        """The tensors from a much smaller one up to ``value``, or else ``value`` alone."""
        chain = [value]
        while self._is_private(chain[-1]) and (source := _resampled(chain[-1], axis)):
            chain.append(source)
        alike = (link for link in chain if _can_stand_for(link, value))
        smallest = min(alike, key=lambda link: access.volume(link.shape))
        if access.volume(value.shape) < _LEAST_GROWTH * access.volume(smallest.shape):
            return [value]
        return chain[chain.index(smallest) :: -1]

    def _product(self, op: Op, chain: Sequence[Value], axis: int, first: Size) -> Value:
        """The share of ``op``'s sums that some channels have, which start at ``first``."""
        features = self[op.operands[2]].shape[axis]

        def mixed(old: Value) -> list[Size]:
            return [features if n == axis else extent for n, extent in enumerate(self[old].shape)]

        zeros = build.full(self, mixed(chain[0]), F32, 0)
        sums = self._multiplied(op, self[chain[0]], axis, first, zeros)
        for source, larger in pairwise(chain):
            assert larger.owner
            if isinstance(larger.kind, AnyReshape):
                sums = build.reshape(self, sums, mixed(larger))
                continue
            whole = self[source]
            self.mapping[source] = sums
            inputs = self.mapped(larger.owner.operands[:-1])
            (sums,) = self.copy(larger.owner, [*inputs, build.empty(self, mixed(larger), F32)])
            self.mapping[source] = whole
        return sums

    def _multiplied(self, op: Op, pixels: Value, axis: int, first: Size, initial: Value) -> Value:
        weights = self[op.operands[1]]
        read, filters, _ = generic_of(op).maps
        along = filters.positions.index(read.positions[axis])
        offsets = [first if n == along else 0 for n in range(len(weights.shape))]
        shape = [pixels.shape[axis] if n == along else x for n, x in enumerate(weights.shape)]
        own_weights = build.extract_slice(self, weights, offsets, shape)
        return self.copy(op, [pixels, own_weights, initial])[0]

    def visit(self, op: Op) -> Sequence[Value]:
        if (axis := self._channels(op)) is None:
            return self.copy(op)
        joined = op.operands[0].owner
        is_joined = joined and joined.kind == Concat(axis)
        pieces = joined.operands if joined and is_joined else op.operands[:1]
        chains = [self._upsampling(piece, axis) for piece in pieces]
        if all(len(chain) == 1 for chain in chains):
            return self.copy(op)
        widths = [self[piece].shape[axis] for piece in pieces]
        firsts = [index.total(widths[:n]) for n in range(len(pieces))]
        shares = [self._product(op, chain, axis, first) for chain, first in zip(chains, firsts)]
        terms = [initial := self[op.operands[2]]]
        for share in shares:
            build.assert_shape(self, share.shape, initial.shape, UNEQUAL_PIECES)
            origin = [0] * len(share.shape)
            is_alike = share.shape == initial.shape
            terms.append(
                share if is_alike else build.extract_slice(self, share, origin, initial.shape)
            )

        def total(*values: Value) -> Value:
            return reduce(lambda a, b: build.scalar(self, "arith.addf", a, b), values)

        return [build.elementwise(self, terms, F32, total)]


def contract_before_upsampling(module: Module) -> Module:
    return _Commuter().module(module)
