"""Round or quantize the factors of contractions, as ``plan/precision.py`` says, in ordinary ops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from ircomp import lib
from ircomp.analysis.bodies import has_windows
from ircomp.analysis.views import unshaped
from ircomp.errors import Error
from ircomp.interp.deferred import Constants
from ircomp.ir import (
    BF16,
    F32,
    I8,
    I16,
    I32,
    SCALAR_TYPES,
    AffineMap,
    Function,
    LoopRoles,
    Module,
    Op,
    ScalarType,
    Value,
    affine,
    index,
)
from ircomp.ir.data import Data, load
from ircomp.lib.formula import Term, compute, multiply_add
from ircomp.lib.quantization import level_value
from ircomp.lib.reductions import reduce_axes
from ircomp.lib.tensor import Tensor, structured
from ircomp.ops import build
from ircomp.ops.rewrite import Rewriter
from ircomp.ops.scalar import constant_of
from ircomp.ops.structured import generic_of
from ircomp.passes.canonical import uniform_value
from ircomp.passes.group_levels import Groups
from ircomp.passes.half_caches import halve_caches
from ircomp.passes.weight_levels import (
    SECOND_BYTE,
    Channels,
    FittedChannels,
    as_bf16,
    is_finite,
    stretched,
    times_centre,
)
from ircomp.plan.precision import (
    GROUP,
    UNEVEN,
    Activations,
    PrecisionPlan,
    Scheme,
    Weights,
    has_own_axis,
    row_lookups,
)
from ircomp.targets import Options
from ircomp.targets.calibration import Calibration, InputFit, input_key, weights_key

#: The least step between two levels, so that a row of zeros is not divided by zero.
_TINY = 1e-36
#: The levels that a row's range is spread over. Rounding both of its ends may take one more.
_BYTE_STEPS = 254
_LARGEST_BYTE, _LARGEST_WORD, _LARGEST_SUM = 127, 2**15 - 1, 2**31 - 1

_Read = tuple[Value, AffineMap]


def _step(extent: Term, levels: int) -> Term:
    return (extent * (1 / levels)).max(_TINY)


def _level(x: Term, step: Term) -> Term:
    return (x * (1 / step)).math("roundeven")


def _without(map: AffineMap, axes: Sequence[int]) -> AffineMap:
    return AffineMap(map.dims, tuple(i for axis, i in enumerate(map.results) if axis not in axes))


def _summed_axes(map: AffineMap, summed: Sequence[int]) -> list[int]:
    """In the order of their loops."""
    axes = (n for loop in summed for n, i in enumerate(map.results) if loop in affine.dims_in(i))
    return list(dict.fromkeys(axes))


def _grouped(map: AffineMap, loop: int) -> AffineMap:
    """``loop`` now counts groups, and a new last loop runs within them."""
    parts = ((i, affine.dim(map.dims)) if i == affine.dim(loop) else (i,) for i in map.results)
    return AffineMap(map.dims + 1, tuple(i for part in parts for i in part))


def _summed_axes_of(maps: Sequence[AffineMap]) -> list[list[int]]:
    """Of each factor."""
    return [_summed_axes(map, LoopRoles.of(maps).k) for map in maps[:2]]


class Lowerer(Rewriter):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.constants = Constants()
        #: Quantized weights, which all functions and blocks share.
        self.channels: dict[Hashable, Channels] = {}
        self.groups: dict[Hashable, Groups] = {}
        self.calibration = options.calibration or Calibration({}, {})
        self.knows_some_weights = False

    def module(self, module: Module) -> Module:
        module = super().module(module)
        if (self.calibration.fits or self.calibration.widths) and not self.knows_some_weights:
            raise Error("the calibration was made for other weights than this model's")
        searches = [x.search for x in self.channels.values()]
        load([*searches, *(x.scales for x in self.groups.values())])
        load(x.levels for x in self.channels.values() if isinstance(x, FittedChannels))
        return module

    def function(self, function: Function) -> Function:
        self.plan = PrecisionPlan(function, self.options, self._chosen_bits)
        self.lookups: set[Op] = set()
        self.tables: dict[Value, tuple[Value, ...]] = {}
        return super().function(function)

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.lookups:
            return [self._looked_up(op)]
        if scheme := self.scheme_of(op):
            if scheme.activations in (Activations.EXACT, Activations.ROUNDED):
                return [self._rounded_product(op, scheme)]
            if scheme.activations is Activations.GROUPS:
                return [self._grouped_product(op, scheme)]
            return [self._integer_product(op, scheme)]
        self.lookups.update(x for x in row_lookups(op) if x.operands[0] in self.tables)
        if op.results and self._is_narrowed_table(op.result):
            self.tables[op.result] = self._table(op.result)
        return self.copy(op)

    def _is_narrowed_table(self, value: Value) -> bool:
        is_planned = value in self.plan.tables and self.plan.table_bits(value) < 32
        return is_planned and is_finite(self.constants[value])

    def scheme_of(self, op: Op) -> Scheme | None:
        """Weights with a NaN or an infinity have no scale, and stay as they are."""
        scheme = self.plan.schemes.get(op)
        weights = scheme.weights if scheme else None
        return scheme if not weights or is_finite(self.constants[weights.value]) else None

    # Calibration

    def _chosen_bits(self, value: Value) -> int | None:
        """Where widths were chosen, weights that were not measured stay exact."""
        if not (widths := self.calibration.widths):
            return None
        width = widths.get(weights_key(self.constants[value]))
        self.knows_some_weights |= bool(width)
        return width.bits if width else 32

    def input_of(self, op: Op, weights: Weights) -> tuple[Value, list[int], list[int]] | None:
        """The input, its axes of K and the weights', if it can have a fit. A table is also looked
        up, and a fit pairs each place of K with that place of the input, as a window does not."""
        x, maps = self._sides(op, weights)
        is_read_plainly = all(has_own_axis(maps[0], loop) for loop in LoopRoles.of(maps).k)
        if weights.value in self.plan.tables or has_windows(op) or not is_read_plainly:
            return None
        x_axes, w_axes = _summed_axes_of(maps)
        return x, x_axes, w_axes

    def _fitted(self, op: Op, weights: Weights) -> tuple[Value, Data, InputFit | None, list[_Read]]:
        """The two factors as ``InputFit`` has them, and what is to be added to their product."""
        x, maps = self._sides(op, weights)
        data = self.constants[weights.value]
        found = self.input_of(op, weights) if self.calibration.fits else None
        if not found or not (fit := self.calibration.fits.get(input_key(data, found[2]))):
            return x, data, None, []
        self.knows_some_weights = True
        _, x_axes, w_axes = found

        def standardized() -> Value:
            whole = AffineMap.identity(len(x.shape))
            along = AffineMap.select(len(x.shape), x_axes)
            reads = [(lib.constant(self, v, F32), along) for v in (fit.centre, 1 / fit.spread)]
            reads.append((Tensor(self, x), whole))
            return structured(self, reads, x.shape, lambda c, r, v: (v.to(F32) - c) * r)[0].value

        lacking = self._entry(self._constant(times_centre(data, w_axes, fit), F32), weights)
        columns = _without(maps[1], w_axes).after(maps[2].inverse())
        x = build.once(self, ("standardized", x, id(fit), *x_axes), standardized)
        return x, stretched(data, w_axes, fit), fit, [(lacking, columns)]

    # Weights

    def _constant(self, data: Data, element: ScalarType, name: str = "") -> Value:
        value = build.once(self, (data, element), lambda: lib.constant(self, data, element).value)
        value.name = value.name or name
        return value

    def _entry(self, stored: Value, weights: Weights) -> Value:
        """Of a tensor that stands for a stack of weights, the part that is read."""
        if weights.entry is None:
            return stored
        return Tensor(self, stored).slice(0, self[weights.entry].size, 1).value

    def _rounded_weights(self, value: Value) -> Value:
        return self._constant(as_bf16(self.constants[value]), BF16, value.name)

    def _channels(
        self, value: Value, data: Data, axes: list[int], fit: InputFit | None = None
    ) -> Channels:
        in_pairs = self.plan.in_small_pairs(value)
        found = FittedChannels(data, axes, in_pairs, fit) if fit else Channels(data, axes, in_pairs)
        return self.channels.setdefault((data, in_pairs, bool(fit), *axes), found)

    def _table(self, table: Value) -> tuple[Value, ...]:
        if self.plan.table_bits(table) == 16:
            return (self._rounded_weights(table),)
        found = self._channels(table, self.constants[table], [1])
        stored = self._constant(found.levels, I8, table.name), self._constant(found.scales, F32)
        if table not in self.plan.fine_tables:
            return stored
        return *stored, self._constant(found.second_bytes, I8)

    def _looked_up(self, extract: Op) -> Value:
        row, column = self.mapped(extract.operands[1:])
        element, *others = (
            Term(self, build.extract(self, part, [row, column][: len(part.shape)])).to(F32)
            for part in self.tables[extract.operands[0]]
        )
        if others:
            scale, *second_byte = others
            if second_byte:
                element += second_byte[0] * SECOND_BYTE
            element *= scale
        return element.to(extract.result.element).value

    def _group_weights(
        self, weights: Weights, data: Data, axes: list[int], bits: int, fit: InputFit | None
    ) -> Value:
        def formula(level: Term, scale: Term) -> Term:
            zero, table = 0 if bits == 8 else 1 << bits - 1, UNEVEN if bits == 4 else ()
            return level_value(level, bits < 8, zero, table) * scale.to(F32)

        element = SCALAR_TYPES[f"i{bits}"]
        found = self.groups.setdefault((data, bits, *axes), Groups(data, axes, bits, fit))
        levels, scales = found.levels, found.scales
        stored = self._constant(levels, element, weights.value.name), self._constant(scales, BF16)
        own_levels, own_scales = (self._entry(x, weights) for x in stored)
        return self._with_rows(formula, own_levels, [axes[-1] + 1], own_scales)

    # Activations

    def _with_rows(
        self, formula: Callable[..., Term], x: Value, axes: Sequence[int], *per_row: Value
    ) -> Value:
        """``formula`` of each element of ``x``, and of those of tensors that lack some ``axes``."""
        whole = AffineMap.identity(len(x.shape))
        reads = [(x, whole), *((value, _without(whole, axes)) for value in per_row)]
        return structured(self, [(Tensor(self, v), m) for v, m in reads], x.shape, formula)[0].value

    def _extreme(self, x: Value, axes: Sequence[int], combine: Callable[..., Term]) -> Value:
        return reduce_axes(Tensor(self, x).to(F32), axes, combine, 0, keep=False).value

    def _quantized(self, x: Value, axes: Sequence[int], largest: int) -> tuple[Value, ...]:
        """The levels, and then what their scales follow from. Levels of up to ``largest`` are
        signed. If that is 0, they are unsigned bytes with a zero point."""

        def signed(value: Term, magnitude: Term) -> Term:
            level = _level(value.to(F32), _step(magnitude, largest))
            return level.to(I8 if largest <= _LARGEST_BYTE else I16)

        def unsigned(value: Term, low: Term, high: Term) -> Term:
            step = _step(high - low, _BYTE_STEPS)
            return (_level(value.to(F32), step) - _level(low, step)).to(I8, unsigned=True)

        if (key := ("quantized", x, *axes, largest)) not in self.available:
            if largest:
                extremes = [self._extreme(x, axes, lambda total, term: total.max(abs(term)))]
            else:
                extremes = [self._extreme(x, axes, combine) for combine in (Term.min, Term.max)]
            levels = self._with_rows(signed if largest else unsigned, x, axes, *extremes)
            self.available[key] = levels, *extremes
        return self.available[key]

    def _in_groups(self, x: Value, axis: int) -> Value:
        def split() -> Value:
            padded = lib.pad_axis(Tensor(self, x), axis, 0, -x.shape[axis] % GROUP)
            return padded.reshape(padded.resized(axis, padded.shape[axis] // GROUP, GROUP)).value

        return build.once(self, ("in groups", x, axis), split)

    def _group_activations(self, x: Value, axis: int, reach: int) -> Value:
        def formula(level: Term, magnitude: Term) -> Term:
            if reach < _LARGEST_BYTE:  # This changes no level, but the kernel can rely on it.
                level = level.min(reach).max(-reach)
            return level.to(F32) * _step(magnitude, reach)

        levels, magnitudes = self._quantized(x, [axis], reach)
        return self._with_rows(formula, levels, [axis], magnitudes)

    def _in_usual_groups(self, x: Value, summed: Sequence[int], reach: int) -> Value:
        """Weights of any format share one quantization of ``x``, unless their groups are larger."""
        depth = index.product(x.shape[axis] for axis in summed)
        first = summed[0]
        are_last = [*summed] == [*range(first, len(x.shape))]
        if not are_last or depth % GROUP != 0 or GROUP % x.shape[-1] != 0:
            return self._group_activations(x, summed[-1], reach)
        source = unshaped(x)
        shape = (*x.shape[:first], depth // GROUP, GROUP)
        key = "usual groups", source, shape
        grouped = build.once(self, key, lambda: build.reshape(self, source, shape))
        return build.reshape(self, self._group_activations(grouped, first + 1, reach), x.shape)

    # Contractions

    def _rounded_product(self, op: Op, scheme: Scheme) -> Value:
        def rounded(x: Value) -> Value:
            return build.once(self, ("bf16", x), lambda: Tensor(self, x).to(BF16).value)

        *factors, initial = self.mapped(op.operands)
        maps = list(generic_of(op).maps)
        weights = scheme.weights
        if scheme.activations is Activations.ROUNDED:
            factors = list(map(rounded, factors))
        if weights:
            factors[weights.operand] = self._entry(self._rounded_weights(weights.value), weights)
            maps[weights.operand] = weights.map
        return compute(self, factors, initial, maps, multiply_add())

    def _sides(self, op: Op, weights: Weights) -> tuple[Value, list[AffineMap]]:
        """The activations, and the maps with those first and the weights second."""
        maps = generic_of(op).maps
        other = 1 - weights.operand
        return self[op.operands[other]], [maps[other], weights.map, maps[2]]

    def _grouped_product(self, op: Op, scheme: Scheme) -> Value:
        """Both factors are dequantized. The scaled kernel sums each group in integers."""
        x, w, initial = self.mapped(op.operands)
        maps = list(generic_of(op).maps)
        weights = scheme.weights
        loop = LoopRoles.of(maps).k[-1]
        lacking: list[_Read] = []
        if weights:
            x, data, fit, lacking = self._fitted(op, weights)
            maps = self._sides(op, weights)[1]
            x_axes, w_axes = _summed_axes_of(maps)
            w = self._group_weights(weights, data, w_axes, scheme.bits, fit)
            x = self._in_groups(x, x_axes[-1])
            maps = [_grouped(map, loop) for map in maps]
        x = self._in_usual_groups(x, _summed_axes_of(maps)[0], self.plan.reach(scheme))
        if initial.element is F32 and not lacking:
            return compute(self, [x, w], initial, maps, multiply_add())
        sums = compute(self, [x, w], build.full(self, initial.shape, F32, 0), maps, multiply_add())
        reads = [(sums, AffineMap.identity(len(sums.shape)))]
        return self._added(initial, reads, lambda y: y, lacking)

    def _integer_product(self, op: Op, scheme: Scheme) -> Value:
        """An integer contraction, and then the scales of its rows and columns."""
        weights = scheme.weights
        assert weights
        x, data, fit, lacking = self._fitted(op, weights)
        maps = self._sides(op, weights)[1]
        initial = self[op.operands[2]]
        x_axes, w_axes = _summed_axes_of(maps)
        is_bytes = scheme.activations is Activations.BYTES
        # Feedback would gain little next to words, and a decoder's levels would have to be held.
        found = self._channels(weights.value, data, w_axes, fit if is_bytes else None)
        levels, scales = found.levels, found.scales
        depth = levels.size // scales.size
        largest = 0 if is_bytes else min(_LARGEST_WORD, _LARGEST_SUM // (_LARGEST_BYTE * depth) - 1)
        x, *extremes = self._quantized(x, x_axes, largest)

        def product(a: Term, b: Term, total: Term) -> Term:
            return total + a.to(I32, is_bytes) * b.to(I32)

        def of_words(total: Term, magnitude: Term, scale: Term) -> Term:
            return total.to(F32) * _step(magnitude, largest) * scale

        def of_bytes(total: Term, low: Term, high: Term, scale: Term, column: Term) -> Term:
            step = _step(high - low, _BYTE_STEPS)
            return (total.to(F32) + _level(low, step) * column) * step * scale

        zeros = build.full(self, initial.shape, I32, 0)
        back = maps[2].inverse()
        stored = self._entry(self._constant(levels, I8, weights.value.name), weights)
        sums = compute(self, [x, stored], zeros, maps, product)
        rows, columns = _without(maps[0], x_axes).after(back), _without(maps[1], w_axes).after(back)
        reads = [(sums, AffineMap.identity(len(sums.shape))), *((v, rows) for v in extremes)]
        reads.append((self._entry(self._constant(scales, F32), weights), columns))
        if is_bytes:
            reads.append((self._entry(self._constant(found.totals, F32), weights), columns))
        return self._added(initial, reads, of_bytes if is_bytes else of_words, lacking)

    def _added(
        self, initial: Value, reads: list[_Read], formula: Callable[..., Term], more: list[_Read]
    ) -> Value:
        """``formula`` of the ``reads``, plus some ``more`` and a contraction's initial value."""
        start = uniform_value(initial)
        is_zero = isinstance(start, Value) and constant_of(start) == 0
        addends = more if is_zero else [*more, (initial, reads[0][1])]

        def total(*terms: Term) -> Term:
            y = formula(*terms[: len(reads)])
            for term in terms[len(reads) :]:
                y += term.to(F32)
            return y.to(initial.element)

        inputs = [(Tensor(self, value), map) for value, map in (*reads, *addends)]
        return structured(self, inputs, initial.shape, total)[0].value


def lower_precision(module: Module, options: Options) -> Module:
    if options.precision == "f32":
        return module
    module = Lowerer(options).module(module)
    return module if options.precision == "bf16" else halve_caches(module)
