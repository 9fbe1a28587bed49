"""Resolve encodings for a target: into ``linalg.pack``, ``linalg.mmt4d`` and ``linalg.unpack``.

Padding along K must not change a sum. A pack pads it with zeros; after other ops it may hold
anything, so it is masked unless an analysis shows it to be zero still. Other padding is poison.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import field, replace
from typing import NamedTuple

import numpy as np

from ircomp.analysis import access
from ircomp.analysis.bodies import as_contraction, is_elementwise, uses_position
from ircomp.analysis.padding import needs_mask, padding_after
from ircomp.analysis.uses import form_of, outer_values
from ircomp.analysis.views import tail_of
from ircomp.interp import scalars
from ircomp.ir import INDEX, AffineMap, Block, LoopRoles, Module, Op, Size, Value, affine, index
from ircomp.ir.types import Array, Encoding, TensorType, Type, unencoded
from ircomp.ops import build
from ircomp.ops.builder import sizes_of
from ircomp.ops.control import Call, Dispatch, GlobalLoad, GlobalStore
from ircomp.ops.encoding import SetEncoding, SizeOf, UnsetEncoding
from ircomp.ops.kernel import Kernel
from ircomp.ops.movement import AnyReshape, ExtractSlice, Pack, Reshape
from ircomp.ops.scalar import Constant, Poison, constant_of
from ircomp.ops.structured import Generic, LoopIndex, Spelling, generic_of
from ircomp.ops.tensor import Dim, Empty, FromElements, Parameter
from ircomp.passes.common import Deduplicating, Unencoding
from ircomp.passes.repeats import Rewritten
from ircomp.plan.branching import extent_global
from ircomp.plan.kernels import choose_tiles
from ircomp.plan.layouts import (
    Layout,
    Level,
    digits_of,
    fits_instruction,
    packed_shape,
    resolve,
    storage_bytes,
)
from ircomp.plan.tiled_loops import tiled_loops
from ircomp.records import record
from ircomp.targets import Target


@record()
class _Stored:
    """``value`` holds a tensor of ``shape`` in ``layout``."""

    value: Value
    layout: Layout
    shape: tuple[Size, ...]
    #: For each axis where that is known, what lies beyond the tensor's extent.
    padding: Mapping[int, Array] = field(default_factory=dict)

    def padding_along(self, loop: int | None, map: AffineMap) -> Array | None:
        """What an op that reads through ``map`` finds beyond the end of one of its loops."""
        if not self.value.is_tensor:
            return constant_of(self.value)
        return self.padding.get(map.positions.index(loop)) if loop in map.positions else None


class _State(NamedTuple):
    """A global. If it is packed, further globals hold its dynamic ``extents``, by axis."""

    type: Type
    encoding: Encoding | None
    layout: Layout
    extents: dict[int, str]

    @staticmethod
    def of(name: str, type: Type, target: Target) -> _State:
        if not isinstance(type, TensorType) or not (layout := resolve(type, target)):
            return _State(type, None, (), {})
        dynamic = (axis for axis, n in enumerate(type.shape) if not isinstance(n, int))
        return _State(type, type.encoding, layout, {n: extent_global(name, n) for n in dynamic})

    @property
    def packed(self) -> Type:
        if not isinstance(self.type, TensorType):
            return self.type
        return TensorType(packed_shape(self.layout, self.type.shape), self.type.element)


def _keeps_order(level: Level, shape: Sequence[Size]) -> bool:
    """Whether packing is only a reshape."""
    if level.padded_axes(shape):
        return False
    if list(level.outer) == sorted(level.outer) and all(size == 1 for _, size in level.tiles):
        return True
    at = access.variables(shape)
    tiles = dict(level.tiles)
    packed = [at[a] // tiles.get(a, 1) for a in level.outer] + [at[a] % t for a, t in tiles.items()]
    return index.linearize(packed, level.packed_shape(shape)) == index.linearize(at, shape)


def _mmt4d_maps(batch: int) -> tuple[AffineMap, ...]:
    picks = ((0, 2, 3, 5), (1, 2, 4, 5), (0, 1, 3, 4))
    loops = ([*range(batch), *(batch + n for n in pick)] for pick in picks)
    return tuple(AffineMap.select(6 + batch, used) for used in loops)


_MMT4D = {_mmt4d_maps(0): Spelling("linalg.mmt4d"), _mmt4d_maps(1): Spelling("linalg.batch_mmt4d")}


def _summed_axes(encoding: Encoding) -> set[int]:
    summed = set(LoopRoles.of(encoding.maps).k)
    return {a for a, r in enumerate(encoding.tensor_map.results) if summed & set(affine.dims_in(r))}


def _padding_of_result(op: Op, operands: Sequence[_Stored]) -> dict[int, Array]:
    """What is known of the padding of an elementwise op that runs on tiles, by axis."""
    maps = generic_of(op).maps
    out = operands[-1]
    found = {}
    for axis in out.layout[0].padded_axes(out.shape) if out.layout else ():
        given = [s.padding_along(maps[-1].positions[axis], m) for s, m in zip(operands, maps)]
        if (padding := padding_after(op, given, scalars.evaluate)) is not None:
            found[axis] = padding
    return found


class _Materializer(Deduplicating, Unencoding):
    visits_bodies = False

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.stored: dict[Value, _Stored] = {}
        #: For the result of an unpack, what it unpacked.
        self.origin: dict[Value, _Stored] = {}
        #: For the dispatches of the present block, whose scalars are in scope for later ones.
        self.repeats: dict[Hashable, tuple[Rewritten, list[_Stored]]] = {}

    def body(self, block: Block, args: Sequence[Value]) -> list[Value]:
        outer = self.repeats
        self.repeats = {}
        super().body(block, args)
        self.repeats = outer
        return [self.plain(value) for value in block.results]

    # Between layouts

    def get(self, old: Value) -> _Stored:
        return self.stored.get(old) or _Stored(self[old], (), self[old].shape)

    def plain(self, old: Value) -> Value:
        stored = self.get(old)
        value = stored.value
        for count in reversed(range(len(stored.layout))):
            level = stored.layout[count]
            shape = packed_shape(stored.layout[:count], stored.shape)
            whole = level.in_multiples(shape)
            value = build.unpack(self, value, dict(level.tiles), level.outer, whole)
            if whole != shape:
                value = build.extract_slice(self, value, [0] * len(shape), shape)
        if stored.layout:
            self.origin[value] = stored
        return value

    def packed(self, old: Value, layout: Layout, encoding: Encoding | None) -> _Stored:
        for stored in (self.get(old), self.origin.get(self[old])):
            if stored and stored.layout == layout:
                return stored
        value = self.plain(old)
        shape = self.get(old).shape
        padding = {}
        for number, level in enumerate(layout):
            padded = level.padded_axes(value.shape)
            fill = None
            if number == 0 and encoding and _summed_axes(encoding).intersection(padded):
                fill = build.constant(self, value.element, 0)
                padding = dict.fromkeys(padded, np.zeros((), value.element.dtype))
            elif padded:
                fill = self.value(Poison(value.element))
            out_shape = level.packed_shape(value.shape)
            if _keeps_order(level, value.shape):
                value = build.reshape(self, value, out_shape)
                continue
            if fill and (whole := level.in_multiples(value.shape)) != value.shape:
                high = [new - old for new, old in zip(whole, value.shape)]
                value = build.pad(self, value, fill, [0] * len(high), high)
            tiles = dict(level.tiles)
            out = build.empty(self, out_shape, value.element)
            operands = [value, out, *build.sizes(self, list(tiles.values())), *filter(None, [fill])]
            value = self.value(Pack(tuple(tiles), level.outer), *operands)
        return _Stored(value, layout, shape, padding)

    def keep(self, old: Value, stored: _Stored) -> Value:
        self.stored[old] = stored
        return stored.value

    # State

    def _shaped(self, value: Value, layout: Layout, shape: Sequence[Size]) -> _Stored:
        return _Stored(build.reshape(self, value, packed_shape(layout, shape)), layout, (*shape,))

    def _load(self, name: str) -> _Stored:
        state = self.state[name]
        shape = list(state.type.shape)
        for axis, extent in state.extents.items():
            loaded = self.value(GlobalLoad(extent, INDEX))
            # The algebra knows that a magnitude is not negative.
            shape[axis] = build.scalar(self, "math.absi", loaded).size
        return self._shaped(self.value(GlobalLoad(name, state.packed)), state.layout, shape)

    def _store(self, name: str, old: Value) -> Sequence[Value]:
        state = self.state[name]
        stored = self.packed(old, state.layout, state.encoding)
        for axis, extent in state.extents.items():
            self.add(GlobalStore(extent), [build.index_value(self, stored.shape[axis])])
        return self.add(GlobalStore(name), [stored.value])

    def _last_tiles(self, old: Value) -> _Stored | None:
        """A window on the end of a packed tensor, if it starts with a tile."""
        if not (tail := tail_of(old)) or not (whole := self.origin.get(self[tail[0]])):
            return None
        level, *others = whole.layout
        axis = tail[1]
        assert old.owner
        shape = sizes_of(ExtractSlice().lists(self.mapped(old.owner.operands))[1])
        start = whole.shape[axis] - shape[axis]
        tile = dict(level.tiles).get(axis, 1)
        if others or level.multiples or start % tile != 0:
            return None
        offsets: list[Size] = [0] * len(whole.value.shape)
        offsets[level.outer.index(axis)] = start // tile
        tiles = build.extract_slice(self, whole.value, offsets, level.packed_shape(shape))
        return replace(whole, value=tiles, shape=tuple(shape))

    def module(self, module: Module) -> Module:
        self.state = {n: _State.of(n, type, self.target) for n, type in module.globals.items()}
        types = {name: state.packed for name, state in self.state.items()}
        types |= {name: INDEX for state in self.state.values() for name in state.extents.values()}
        return replace(super().module(module), globals=types)

    # Ops

    def visit(self, op: Op) -> Sequence[Value]:
        match kind := op.kind:
            case SetEncoding():
                layout = resolve(op.result.tensor, self.target)
                return [self.keep(op.result, self.packed(op.operands[0], layout, kind.encoding))]
            case UnsetEncoding():
                return [self.plain(op.operands[0])]
            case Empty():
                shape = tuple(value.size for value in self.mapped(op.operands))
                layout = resolve(op.result.tensor, self.target)
                empty = build.empty(self, packed_shape(layout, shape), kind.element)
                return [self.keep(op.result, _Stored(empty, layout, shape))]
            case SizeOf():
                size = storage_bytes(kind.measured(self.mapped(op.operands)), self.target)
                return [build.index_value(self, size)]
            case Dim():
                axis = access.as_int(op.operands[1].size)
                return [build.index_value(self, self.get(op.operands[0]).shape[axis])]
            case Constant(type=TensorType() as type) | FromElements(type) | Parameter(type=type):
                return self.add(replace(kind, type=type.encoded(None)), self.mapped(op.operands))
            case Call():
                types = (tuple(map(unencoded, part)) for part in (kind.arguments, kind.results))
                return self.add(Call(kind.callee, *types), list(map(self.plain, op.operands)))
            case GlobalLoad() if self.state[kind.symbol].layout:
                return [self.keep(op.result, self._load(kind.symbol))]
            case GlobalStore() if self.state[kind.symbol].layout:
                return self._store(kind.symbol, op.operands[0])
            case GlobalLoad():
                return self.add(replace(kind, type=unencoded(kind.type)))
            case Reshape() if isinstance(op.operands[0].kind, GlobalLoad):
                if (state := self.get(op.operands[0])).layout:  # It only renames the extents.
                    shape = sizes_of(self.mapped(op.operands[1:]))
                    return [self.keep(op.result, self._shaped(state.value, state.layout, shape))]
            case ExtractSlice() if window := self._last_tiles(op.result):
                self.origin[(plain := self._on_plain(op))[0]] = window
                return plain
            case Dispatch():
                return self._dispatch(op)
            case Generic() if len(op.results) == 1 and (tiled := self._on_tiles(op)):
                return [self.keep(op.result, tiled)]
            case Generic() if kernel := self._kernel(op, is_tiled=False):
                return self._on_plain(replace(op, kind=replace(kind, kernel=kernel)))
        return self._on_plain(op)

    def _kernel(self, op: Op, is_tiled: bool) -> Kernel | None:
        """Its register tile. ``select-kernels`` decides the rest."""
        encoding = op.result.tensor.encoding if as_contraction(op) else None
        if encoding is None or self.target.arch == "gpu":
            return None
        tiles = choose_tiles(encoding, self.target)
        if not tiles.instruction:
            why = tiles.why_untiled
        elif not fits_instruction(encoding, self.target):
            why = "round_dims_to is smaller than the kernel's tiles"
        elif not is_tiled:
            why = "its maps cannot be split into tiles"
        else:
            return Kernel("", tiles.instruction.name, tiles.vectors, tiles.rhs, encoding=encoding)
        return Kernel(encoding=encoding, why_untiled=why)

    def _on_plain(self, op: Op) -> Sequence[Value]:
        """The op as it is, with its inputs unpacked for it alone."""
        read = op.inputs if isinstance(op.kind, Generic) else op.operands
        packed = {value: self.stored[value] for value in read if value in self.stored}
        plain = {value: self.plain(value) for value in packed}
        self.mapping.update(plain)
        self.stored.update({old: _Stored(new, (), new.shape) for old, new in plain.items()})
        results = self.copy(op)
        self.mapping.update({old: stored.value for old, stored in packed.items()})
        self.stored.update(packed)
        return results

    def _situation(self, body: Block) -> Hashable:
        """All that the new body of a dispatch depends on. None if that is more than its inputs."""
        facts: list[Hashable] = [form_of(body)]
        for old in outer_values(body):
            stored = self.get(old)
            if stored.value in self.origin:
                return None
            padding = [(axis, data.tobytes()) for axis, data in stored.padding.items()]
            what = (old.type, stored.value.type, stored.layout, stored.shape, *padding)
            facts.append(what if old.is_tensor else stored.value)
        return tuple(facts)

    def _contents(self, body: Block) -> list[_Stored]:
        """Add the ops of a dispatch, and return its results. Repeated ones are worked out once."""
        key = self._situation(body)
        inputs = self.mapped(x for x in outer_values(body) if x.is_tensor)
        if key in self.repeats and len(set(inputs)) == len(inputs):
            first, results = self.repeats[key]
            values = first.repeat(self, body, inputs)
            return [replace(stored, value=values[stored.value]) for stored in results]
        Deduplicating.body(self, body, [])
        results = list(map(self.get, body.results))
        rewritten = Rewritten(body, inputs, [*self.ops])
        if key and rewritten.can_repeat([stored.value for stored in results]):
            self.repeats[key] = rewritten, results
        return results

    def _dispatch(self, op: Op) -> list[Value]:
        """Layouts that turn out equal are stored once, and a mere reshape becomes a view."""
        contents: list[_Stored] = []
        sources: list[Value] = []
        returned: list[Value] = []

        def inside() -> list[Value]:
            contents.extend(self._contents(op.regions[0]))
            local = set(self.ops)
            for value in (stored.value for stored in contents):
                while value.owner and value.owner in local and isinstance(value.kind, AnyReshape):
                    if build.sized_by(value.owner.operands[0], local):
                        break
                    value = value.owner.operands[0]
                sources.append(value)
            returned.extend(dict.fromkeys(value for value in sources if value.owner in local))
            return returned

        results = build.dispatch(self, inside, op.kind)
        outside = dict(zip(returned, results))
        views = []
        for outer, stored, source in zip(op.results, contents, sources):
            value = outside.get(source, source)
            view = build.reshape(self, value, stored.value.shape) if value.is_tensor else value
            views.append(self.keep(outer, replace(stored, value=view)))
        return views

    def _layouts(self, op: Op) -> tuple[Layout, ...]:
        return tuple(resolve(v.tensor, self.target) if v.is_tensor else () for v in op.operands)

    def _on_tiles(self, op: Op) -> _Stored | None:
        """The op on its operands as they are stored, if they all agree on the tiles."""
        kind = generic_of(op)
        contraction = as_contraction(op)
        layouts = self._layouts(op)
        if not any(layouts) or op.has_effect or uses_position(op):
            return None
        if contraction:
            roles = contraction.roles
            tiled = tiled_loops(kind.maps, layouts, (*roles.batch, *roles.m, *roles.n, *roles.k))
        elif is_elementwise(op):
            tiled = tiled_loops(kind.maps, layouts, range(kind.rank))
        else:
            return None
        if tiled is None:
            return None
        stored = [
            self.packed(v, layout or (Level(tuple(range(len(v.shape)))),), v.tensor.encoding)
            if v.is_tensor
            else self.get(v)
            for v, layout in zip(op.operands, layouts)
        ]
        if contraction:
            stored[:2] = self._masked_factors(op, stored[:2])
            padding = {}
            spelling = None if any(contraction.unsigned) else _MMT4D.get(tiled.maps)
        else:
            padding = _padding_of_result(op, stored)
            spelling = kind.spelling if kind.name == "linalg.fill" else None
        shapes = (tiled.shape(n, s.layout, s.shape) for n, s in enumerate(stored))
        *ins, out = (build.reshape(self, s.value, shape) for s, shape in zip(stored, shapes))
        body = op.regions[0]
        kernel = self._kernel(op, is_tiled=True)
        (result,) = build.generic(
            self, ins, [out], tiled.maps, lambda *args: self.body(body, args), spelling, kernel
        )
        result = build.reshape(self, result, stored[-1].value.shape)
        return replace(stored[-1], value=result, padding=padding)

    def _masked_factors(self, op: Op, factors: Sequence[_Stored]) -> list[_Stored]:
        """The factors, masked so that padding adds nothing to the sums."""
        kind = generic_of(op)
        result = list(factors)
        for number, (stored, map) in enumerate(zip(factors, kind.maps)):
            axes = []
            for axis in stored.layout[0].padded_axes(stored.shape):
                loop = map.positions[axis] or 0
                own = stored.padding.get(axis)
                other = result[1 - number].padding_along(loop, kind.maps[1 - number])
                if kind.reductions[loop] and needs_mask(own, other, stored.value.element):
                    axes.append(axis)
            if axes:
                result[number] = self._masked(stored, axes)
        return result

    def _masked(self, stored: _Stored, axes: Sequence[int]) -> _Stored:
        digits = digits_of(stored.layout, len(stored.shape))
        element = stored.value.element

        def body(value: Value) -> Value:
            for axis in axes:
                own = [(n, digit.weight) for n, digit in enumerate(digits) if digit.axis == axis]
                at = sum(self.value(LoopIndex(n)).size * weight for n, weight in own)
                real = build.compare(self, "slt", build.index_value(self, at), limits[axis])
                value = build.select(self, real, value, build.constant(self, element, 0))
            return value

        limits = {axis: build.index_value(self, stored.shape[axis]) for axis in axes}
        masked = build.elementwise(self, [stored.value], element, body)
        zeros = dict.fromkeys(axes, np.zeros((), element.dtype))
        return replace(stored, value=masked, padding=zeros)


def materialize_encodings(module: Module, target: Target) -> Module:
    return _Materializer(target).module(module)
