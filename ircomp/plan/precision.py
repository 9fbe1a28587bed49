"""What ``--precision`` does to each contraction, and which tables of embeddings it shrinks."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ircomp.analysis import access
from ircomp.analysis.access import volume
from ircomp.analysis.bodies import as_contraction, has_windows, is_matrix_product
from ircomp.analysis.quantized import grouped_factor
from ircomp.analysis.state import values_that_meet_state
from ircomp.analysis.uses import constant_values
from ircomp.analysis.views import as_map, stack_of, views
from ircomp.ir import (
    BF16,
    F32,
    I8,
    I16,
    I32,
    AffineMap,
    Function,
    LoopRoles,
    Op,
    ScalarType,
    Size,
    Value,
    affine,
    index,
)
from ircomp.ops.movement import Piece
from ircomp.ops.scalar import Constant
from ircomp.ops.structured import Generic, LoopIndex, generic_of, loop_extents
from ircomp.ops.tensor import Extract
from ircomp.plan import winograd
from ircomp.targets import Options
from ircomp.targets.calibration import WIDTHS
from ircomp.targets.instructions import Instruction, select_instruction

#: The weights along K that share a scale, where the activations are in groups too.
GROUP = 32
#: What the levels of 4 bits stand for. Weights are denser near zero, and so are these. A finer
#: table has 2% less error, but its groups overflow 16 bits, and AVX2 then takes 35% longer.
UNEVEN = (-11, -8, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 7, 9)
#: A longer sum of products of bytes could overflow 32 bits.
_LONGEST_SUM = 1 << 16
#: A table that is a smaller part of all weights, such as one of positions, is left as it is.
_SMALLEST_TABLE = 0.02
#: Up to this part, a table has a second byte under int8. Its error would pass through every layer.
_LARGEST_FINE_TABLE = 1 / 6
#: Weights of under this part of the mean size get 6 bits for 4. Their errors count as much as the
#: others'. In SmolLM2-135M they are the keys' and values', and 2% more bytes save 20% of the kl.
_SMALL_WEIGHTS = 1 / 4


class Activations(enum.Enum):
    """How the factor that is not constant is converted."""

    EXACT = enum.auto()
    ROUNDED = enum.auto()
    #: Unsigned bytes, with a scale and a zero point for each row.
    BYTES = enum.auto()
    #: Up to 16 bits, with a scale for each row.
    WORDS = enum.auto()
    #: Signed bytes, with a scale for each group.
    GROUPS = enum.auto()


class Weights(NamedTuple):
    """A constant factor: which operand it is, and the tensor and map that it is read through."""

    operand: int
    value: Value
    map: AffineMap
    #: If the tensor is a stack of factors along its first axis, the index of the one that is read.
    entry: Value | None = None


class Scheme(NamedTuple):
    activations: Activations
    #: None if no factor is constant, or if it comes quantized.
    weights: Weights | None = None
    bits: int = 0


def _is_fixed(value: Value, constants: frozenset[Value]) -> bool:
    """A slice of a constant is not, if only the run knows where it starts."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if not value.is_literal and value not in constants:
            return False
        sources = set(value.owner.inputs) - seen if value.owner and not value.is_literal else set()
        pending += sources
        seen |= sources
    return True


def _reads_whole(map: AffineMap, extents: Sequence[Size], value: Value) -> bool:
    reached = tuple(1 if loop is None else extents[loop] for loop in map.positions)
    return map.is_projection and reached == value.shape


def has_own_axis(map: AffineMap, loop: int) -> bool:
    """Whether a loop is the index of one axis, and part of no other's."""
    return [i for i in map.results if loop in affine.dims_in(i)] == [affine.dim(loop)]


def _weights(op: Op, constants: frozenset[Value]) -> Weights | None:
    """A constant is taken where it is defined, so that all its uses share one converted copy."""
    numbers = [number for number in (1, 0) if op.operands[number] in constants]
    if len(numbers) != 1:
        return None
    (number,) = numbers
    extents = loop_extents(op)
    point = access.variables(extents)
    value, map = op.operands[number], generic_of(op).maps[number]
    *_, last = views(Piece(value, map(point)))
    direct = as_map(last.at, point)
    if direct and _reads_whole(direct, extents, last.value) and direct.used == map.used:
        value, map = last.value, direct
    is_static = all(isinstance(n, int) for n in value.shape)
    if not is_static or not map.covers(value.shape):
        return None
    if _is_fixed(value, constants):
        return Weights(number, value, map)
    stack, entry = stack_of(value) or (value, None)
    is_stack = _is_fixed(stack, constants) and map.results[0] == 0
    return Weights(number, stack, map, entry) if is_stack else None


def _comes_quantized(value: Value, depth: int = 8) -> bool:
    """Whether a tensor is computed from about as many numbers of at most 8 bits, not by a
    product."""
    if value.element.bits <= 8:
        return True
    op = value.owner
    sources = op.operands if op and depth and not is_matrix_product(op) else ()
    large = (x for x in sources if x.is_tensor and 2 * volume(x.shape) >= volume(value.shape))
    return any(_comes_quantized(x, depth - 1) for x in large)


def row_lookups(op: Op) -> Iterator[Op]:
    """The ``tensor.extract`` ops with which a gather reads rows of a constant matrix."""
    for inner in op.regions[0].ops if isinstance(op.kind, Generic) else ():
        if isinstance(inner.kind, Extract) and len(inner.operands) == 3:
            table, _, column = inner.operands
            if isinstance(table.kind, Constant) and isinstance(column.kind, LoopIndex):
                yield inner


class PrecisionPlan:
    """``chosen_bits`` says which width has been chosen for a constant, if any has."""

    def __init__(
        self, function: Function, options: Options, chosen_bits: Callable[[Value], int | None]
    ) -> None:
        self.chosen_bits = chosen_bits
        self.precision, self.target = options.precision, options.target
        self.constants = constant_values(function.body)
        ops = list(function.body.walk())
        self.limits = self.target.costs.conversions
        #: Errors in these pass into later calls, or are added to those of earlier calls. A step
        #: has few rows and waits for its weights, so finer activations cost it little.
        self.stateful = values_that_meet_state(function.body)
        sizes = Counter(
            {op.result: volume(op.result.shape) for op in ops if isinstance(op.kind, Constant)}
        )
        looked_up = (inner.operands[0] for op in ops for inner in row_lookups(op))
        least = _SMALLEST_TABLE * sizes.total()
        narrowest = 32 if self.precision == "bf16" else 16
        self.tables = {
            table
            for table in looked_up
            if table.element.kind == "float"
            and narrowest <= table.element.bits <= 32
            and sizes[table] >= least
            and volume(table.shape[1:]) >= self.limits.shortest_sum
        }
        most = _LARGEST_FINE_TABLE * sizes.total() if self.precision == "int8" else 0
        self.fine_tables = {table for table in self.tables if sizes[table] <= most}
        targets = (each.target for each in options.for_each_target())
        chosen = (select_instruction(t, (I8, I8, I32), (True, False), small=True) for t in targets)
        self._saturates = any(x and x.saturates for x in chosen)
        self.schemes = {op: s for op in ops if is_matrix_product(op) and (s := self._scheme(op))}
        self._widen_small_weights()

    def table_bits(self, table: Value) -> int:
        return max(self.chosen_bits(table) or 8, 16 if self.precision == "bf16" else 8)

    def _widen_small_weights(self) -> None:
        sizes = {
            op: volume(weights.value.shape[weights.entry is not None :])
            for op, (_, weights, bits) in self.schemes.items()
            if weights and bits == 4 and not self.chosen_bits(weights.value)
        }
        least = _SMALL_WEIGHTS * sum(sizes.values()) / max(len(sizes), 1)
        self.schemes |= {op: self.schemes[op]._replace(bits=6) for op in sizes if sizes[op] < least}

    def in_small_pairs(self, weights: Value) -> bool:
        """Whether a constant's levels give up 0.4 bits to suit an instruction that saturates."""
        return self._saturates and weights not in self.stateful

    def reach(self, scheme: Scheme) -> int:
        """The largest level of activations in groups. Where pairs of products are added up in 16
        bits, it lets a whole group of ``UNEVEN`` levels fit."""
        if not (self._saturates and scheme.weights and scheme.bits < 8):
            return 127
        return (2**15 - 1) // (GROUP // 2 * (UNEVEN[-1] - UNEVEN[0]))

    def _instruction(self, *types: ScalarType) -> Instruction | None:
        """The target's best, if it does more than one product in each lane."""
        found = select_instruction(self.target, types, (types[0] is I8, False), small=True)
        return found if found and found.k > 1 else None

    def _winograd_is_faster(self, op: Op, instruction: Instruction | None) -> bool:
        columns = [loop_extents(op)[loop] for loop in LoopRoles.of(generic_of(op).maps).n]
        if op.operands[1].element is not F32 or not columns or index.product(columns[:-1]) != 1:
            return False
        costs = (winograd.cost(size, op, columns[-1], self.target) for size in winograd.SIZES)
        narrow = self.target.costs.kernels.gemm
        if instruction:
            narrow *= (1 + instruction.temporaries) / instruction.k
        return min(costs) < narrow

    def _scheme(self, op: Op) -> Scheme | None:
        contraction = as_contraction(op)
        extents = loop_extents(op)
        assert contraction
        if any(type.kind != "float" or not 16 <= type.bits <= 32 for type in contraction.types):
            return None
        weights, roles = _weights(op, self.constants), contraction.roles
        is_grouped = len(roles.k) > 1 and grouped_factor(op, 1)
        if is_grouped or (weights and _comes_quantized(weights.value)):
            is_wanted = self.precision != "bf16" and not _comes_quantized(op.operands[0])
            return Scheme(Activations.GROUPS) if is_grouped and is_wanted else None
        columns = roles.n if not weights or weights.operand else roles.m
        depth, width = (volume([extents[n] for n in loops]) for loops in (roles.k, columns))
        channels = volume([extents[roles.k[-1]]])
        if width < self.limits.fewest_columns or depth < self.limits.shortest_sum:
            return None
        chosen = self.chosen_bits(weights.value) if weights else None
        precision = WIDTHS[chosen] if chosen else self.precision
        if precision == "f32":
            return None
        if precision == "bf16":
            is_wide = channels >= self.limits.fewest_rounded_channels
            return self._rounded(op, weights) if is_wide else None
        if channels < self.limits.fewest_channels:
            return None
        if (
            not weights
            or depth > _LONGEST_SUM
            or _comes_quantized(op.operands[1 - weights.operand])
        ):
            return None
        if has_windows(op):
            is_slower = self._winograd_is_faster(op, self._instruction(I8, I8, I32))
            return None if is_slower else Scheme(Activations.BYTES, weights, 8)
        if not has_own_axis(generic_of(op).maps[1 - weights.operand], roles.k[-1]):
            return Scheme(Activations.BYTES, weights, 8)  # Only a plain loop splits into groups.
        # A table's errors reach the logits directly, and its rows are looked up in the same copy.
        is_table = weights.value in self.tables
        if precision == "int4" and not is_table:
            return Scheme(Activations.GROUPS, weights, chosen or 4)
        if op.result not in self.stateful:
            return Scheme(Activations.BYTES, weights, 8)
        has_words = self._instruction(I16, I8, I32)
        return Scheme(Activations.WORDS if has_words else Activations.GROUPS, weights, 8)

    def _rounded(self, op: Op, weights: Weights | None) -> Scheme | None:
        instruction = self._instruction(BF16, BF16, F32)
        if any(value.element is not F32 for value in op.operands):
            return None
        if not weights:  # Rounding a cache anew for each token would cost more than it saves.
            pays = instruction and op.result not in self.stateful
            return Scheme(Activations.ROUNDED) if pays else None
        if has_windows(op) and self._winograd_is_faster(op, instruction):
            return None
        return Scheme(Activations.ROUNDED if instruction else Activations.EXACT, weights, 16)
