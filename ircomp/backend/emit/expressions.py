"""Emitting the loop IR's expressions, loads and stores, for one lane or for a vector.

Inside a vector loop, its variable stands for ``block * lanes + lane``. The index algebra then
shows, for each access, whether it is the same in all lanes, contiguous, or scattered.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from ircomp.backend.emit.indices import Indices, Placed
from ircomp.backend.llvm import shuffles
from ircomp.backend.llvm.code import (
    Code,
    Operand,
    bits_of,
    constant,
    i64,
    literal,
    memory_type,
    register_type,
)
from ircomp.backend.llvm.masked_loads import masked_load
from ircomp.backend.llvm.scalars import emit_scalar
from ircomp.host import CACHE_LINE
from ircomp.ir import Leaf, Size, Value, index
from ircomp.loops import nodes
from ircomp.loops.nodes import Address, Bounds, Buffer, Load, Node, Store
from ircomp.loops.split_loads import from_planes
from ircomp.plan.bit_planes import SPLIT_WIDTHS
from ircomp.plan.shuffles import TRANSPOSED_STEPS, Runs, runs_of
from ircomp.plan.vectors import Axis


class _Active(NamedTuple):
    """Where memory may be touched. The two parts are never joined, since for AVX2 LLVM 22 enables
    the wrong lanes of an access whose mask is a broadcast bit and a constant."""

    uniform: Placed | None
    mask: Placed | None


def _is_inside(buffer: Buffer, offset: Size) -> bool:
    return index.nonnegative(offset) and index.at_most(offset + 1, buffer.size)


class Expressions(Indices):
    def __init__(self, code: Code, outer_value: Callable[[Leaf | Value], Operand]) -> None:
        """``outer_value`` emits, at the function's entry, what comes from its caller."""
        super().__init__(code, outer_value)
        self.lane: Leaf | None = None
        self.lanes = 1
        #: Which lanes are active, in the last step of a vector loop.
        self.mask: Placed | None = None
        #: How many steps the loop then has left. The active lanes are the first so many.
        self.steps_left: Placed | None = None
        #: Bounds that an enclosing branch has tested, and its depth, which loads must stay below.
        self.assumed: set[Size] = set()
        self.guarded_depth = 0
        #: The innermost loop, if its steps are written out, and which of them is being emitted.
        self.unrolled: tuple[Axis, int] | None = None

    def start_vector(self, lanes: int, steps_left: Size | None) -> Size:
        """Emit vectors from here to the end of the loop. Returns the variable for the lane."""
        self.lane = Leaf("lane", lanes)
        self.lanes = lanes
        code = self.code
        ramp = ", ".join(f"i64 {lane}" for lane in range(lanes))
        self.bind(self.lane, Operand("i64", f"<{ramp}>", lanes))

        def is_below(*sides: Operand) -> Operand:
            lane, count = (code.cast("trunc", side, "i32") for side in sides)
            return code.binary("icmp slt", lane, count)

        if steps_left is not None:
            self.steps_left = self.resolved(steps_left)
            self.mask = self.combine("mask", is_below, self.leaf(self.lane), self.steps_left)
        return self.lane.expr

    # Expressions

    def leaf(self, leaf: Leaf) -> Placed:
        return self.node(leaf.node) if isinstance(leaf, nodes.Computed) else super().leaf(leaf)

    def outer(self, value: Value) -> Placed:
        """A scalar from outside, or the address of a tensor."""
        return self.find(value) or self.place(value, 0, lambda: self.outer_value(value))

    def node(self, node: Node) -> Placed:
        pending = [node]  # Bodies may be deeper than Python's stack.
        while (found := self.find(node)) is None:
            missing = [child for child in pending[-1].children if not self.find(child)]
            if missing:
                pending.append(missing[0])
            else:
                ready = pending.pop()
                self.scopes[-1].values[ready] = self._evaluate(ready)
        return found

    def _evaluate(self, node: Node) -> Placed:
        match node:
            case nodes.Const():
                return Placed(constant(node.type, node.data), 0)
            case nodes.Position():
                return self.size(node.size)
            case nodes.Variable(value=Value() as value):
                return self.outer(value)
            case Load():
                return self._load(node)
            case nodes.Apply():
                types = [operand.type for operand in node.operands]
                emit = partial(emit_scalar, self.code, node.kind, types)
                return self.combine(node.kind, lambda *xs: emit(xs), *map(self.node, node.operands))
        assert isinstance(node, nodes.Guarded)
        condition = self.condition(node.bounds)
        if condition is None or self._reads_zero_outside(node):
            return self.node(node.inside)
        return self.combine("select", self.code.select, condition, *map(self.node, node.children))

    def _reads_zero_outside(self, node: nodes.Guarded) -> bool:
        """A load gives zero where its guard keeps it from memory."""
        load, outside = node.inside, node.outside
        guarded = isinstance(load, Load) and set(node.bounds) <= set(self._needed_guard(load) or ())
        return guarded and isinstance(outside, nodes.Const) and outside.is_zero

    def _needed_guard(self, load: Load) -> Bounds | None:
        """None if the load stays inside its buffer anyway."""
        offset = self.resolve(load.offset)
        inside = _is_inside(load.buffer, offset)
        # An index from data is within its extent only if that is not zero.
        clamped = (leaf.extent for leaf in nodes.from_data(offset))
        exists = all(extent is None or index.at_most(1, extent) for extent in clamped)
        return None if inside and exists else load.guard

    def condition(self, bounds: Bounds) -> Placed | None:
        resolved = [self.resolve(bound) for bound in bounds if bound not in self.assumed]
        # A bound that falls between vectors is the same for all lanes.
        coarse = [b // self.lanes if self.lane in index.leaves(b) else b for b in resolved]
        tests = [b if self.lane in index.leaves(c) else c for b, c in zip(resolved, coarse)]
        ramps = {
            test: step for test in tests if isinstance(step := self.stride(test), int) and step
        }
        ramps = {test: step for test, step in ramps.items() if abs(step) * self.lanes < 2**30}
        masks = (
            self._ramp_holds(*ramp) for ramp in ramps.items() if not index.nonnegative(ramp[0])
        )
        return self.both(self.all_hold([test for test in tests if test not in ramps]), *masks)

    def _ramp_holds(self, bound: Size, step: int) -> Placed:
        """In 32 bits, which take half the registers, and which every target can compare."""
        code = self.code
        reach = abs(step) * self.lanes
        first = self.resolved(index.clamp(self.in_lane(bound, 0) + reach, 2 * reach))
        lows = ", ".join(f"i32 {reach - step * lane}" for lane in range(self.lanes))

        def holds() -> Operand:
            narrow = code.splat(code.cast("trunc", first.operand, "i32"), self.lanes)
            return code.binary("icmp sge", narrow, Operand("i32", f"<{lows}>", self.lanes))

        return self.place(("ramp holds", first.operand, lows), first.depth, holds)

    def _active(self, bounds: Bounds, mask: Placed | None) -> _Active | None:
        tests = [test for bound in bounds if (test := self.condition((bound,)))]
        tests.sort(key=lambda test: test.depth)
        uniform = self.both(*(test for test in tests if test.operand.lanes == 1))
        mask = self.both(*(test for test in tests if test.operand.lanes > 1), mask)
        return _Active(uniform, mask) if uniform or mask else None

    # Memory

    def _base(self, buffer: Buffer) -> Placed:
        if buffer.value:
            return self.outer(buffer.value)
        start = self.size(buffer.start).operand
        scratch = Operand("ptr", "%scratch")
        return self.place(("scratch", start), 0, lambda: self.code.offset(scratch, "i8", start))

    def _pointer(self, buffer: Buffer, scalar: str, offset: Size) -> Placed:
        """The address at a resolved offset. What is constant stays apart, for addressing modes."""
        base = self._base(buffer)
        fixed = index.terms_of(offset).get((), 0)
        for part in (offset - fixed, fixed):
            if part != 0:
                count = self.resolved(part)
                key = "offset", base.operand, scalar, count.operand
                emit = partial(self.code.offset, base.operand, scalar, count.operand)
                base = self.place(key, max(base.depth, count.depth), emit)
        return base

    def address(self, address: Address) -> Operand:
        scalar = memory_type(address.buffer.element)
        return self._pointer(address.buffer, scalar, self.resolve(address.offset)).operand

    def stride(self, offset: Size) -> Size | None:
        """How a resolved offset changes from lane to lane, if that is uniform."""
        if any(self.leaf(leaf).operand.lanes > 1 for leaf in nodes.from_data(offset)):
            return None
        return index.stride_of(offset, self.lane) if self.lane else 0

    def in_lane(self, size: Size, lane: int) -> Size:
        return index.substitute(size, {self.lane: lane}) if self.lane else size

    def _load(self, load: Load) -> Placed:
        if load.buffer.bits in SPLIT_WIDTHS:
            return self.node(from_planes(load))
        buffer = load.buffer
        offset = self.resolve(load.offset)
        stride = self.stride(offset)
        active = None
        if self._needed_guard(load) is not None:
            active = self._active(load.guard, None)
            if stride != 0 or (active and active.mask):
                active = self._active(load.guard, self.mask)
        code = self.code
        bits = buffer.element_bits
        wanted = register_type(load.type)
        if isinstance(stride, int) and wanted[0] == "i" and self._in_words(buffer, offset, stride):
            words = self._read(buffer, f"i{bits * stride}", offset // stride, active)
            shift = self.resolved(offset % stride * bits)
        elif buffer.bits and stride == 1 and not active and self._fills_words(offset, bits):
            words = self._spread_words(buffer, self.in_lane(offset, 0) // (32 // bits), bits)
            shift = self.resolved(offset % (32 // bits) * bits)
        elif buffer.bits:
            words = self._read(buffer, "i8", offset // (8 // bits), active)
            shift = self.resolved(offset % (8 // bits) * bits)
        else:
            value = self._column(load, offset) if stride not in (0, 1) and not active else None
            value = value or self._read(buffer, memory_type(load.type), offset, active)
            return self.combine(("trunc", wanted), lambda x: code.cast("trunc", x, wanted), value)

        def element(word: Operand, amount: Operand) -> Operand:
            moved = code.binary("lshr", word, code.cast("trunc", amount, word.scalar))
            narrow = code.cast("trunc", moved, f"i{min(bits, int(wanted[1:]))}")
            return code.cast("zext", narrow, wanted)

        return self.combine(("element", wanted, bits), element, words, shift)

    def _column(self, load: Load, offset: Size) -> Placed | None:
        """If the steps of an unrolled loop read neighbours: each lane's elements for all steps are
        loaded at once and transposed, and this step takes its share."""
        if not self.unrolled or self.lanes < TRANSPOSED_STEPS or nodes.from_data(offset):
            return None
        axis, step = self.unrolled
        buffer = load.buffer
        code = self.code
        along = index.stride_of(index.substitute(load.offset, axis.aliases), axis.leaf)
        if axis.unroll != TRANSPOSED_STEPS or along != 1 or load.guard:
            return None
        first = offset - step
        scalar = memory_type(load.type)
        if self.mask and not all(_is_inside(buffer, first + n) for n in (0, axis.unroll - 1)):
            return None
        starts = (self.in_lane(first, lane) for lane in range(self.lanes))
        rows = [self._run(buffer, scalar, start, axis.unroll) for start in starts]
        tile = self.combine("transposed", lambda *xs: shuffles.transposed(code, xs), *rows)
        lanes = self.lanes
        return self.combine(("column", step), lambda x: code.lanes(x, step * lanes, lanes), tile)

    def _in_words(self, buffer: Buffer, offset: Size, stride: int) -> bool:
        """Whether each lane's element lies in a word of its own, and the words are contiguous."""
        is_word = stride > 1 and stride * buffer.element_bits in (8, 16, 32, 64)
        if not is_word or not (buffer.bits or buffer.size % stride == 0):
            return False
        return self.stride(offset // stride) == 1 and self.stride(offset % stride) == 0

    def _fills_words(self, offset: Size, bits: int) -> bool:
        """Whether a vector of contiguous narrow elements is a few whole 32-bit words."""
        aligned = self.in_lane(offset, 0) % (32 // bits) == 0
        return aligned and self.lanes * bits in (32, 64, 128)

    def _spread_words(self, buffer: Buffer, first: Size, bits: int) -> Placed:
        """For each lane of contiguous narrow elements, the 32-bit word that holds it."""
        per_word = 32 // bits
        code = self.code
        words = [self._read(buffer, "i32", first + n, None) for n in range(self.lanes // per_word)]
        order = [lane // per_word for lane in range(self.lanes)]
        return self.combine("spread", lambda *w: code.vector([w[n] for n in order]), *words)

    def _read(self, buffer: Buffer, scalar: str, offset: Size, active: _Active | None) -> Placed:
        code = self.code
        stride = self.stride(offset)
        uniform, mask = active or (None, None)
        lanes = 1 if stride == 0 and not mask else self.lanes
        is_scattered = stride != 1 and lanes > 1
        is_gather = is_scattered and self._is_gather(offset)
        runs = runs_of(offset, self.lane) if is_scattered and self.lane and not is_gather else None
        if runs and (not mask or bits_of(scalar) >= 32):
            return self._read_runs(buffer, scalar, self.in_lane(offset, 0), runs, uniform, mask)
        if is_scattered and not mask:
            return self._read_lanes(buffer, scalar, offset, uniform)
        pointer = self._pointer(buffer, scalar, self.in_lane(offset, 0) if stride == 1 else offset)
        mask = mask and self._hidden(mask)

        def read() -> Operand:
            address = pointer.operand
            if uniform:
                sides = (code.splat(x, address.lanes) for x in (uniform.operand, self._nowhere()))
                address = code.select(next(sides), address, next(sides))
            if lanes > 1 and (mask or stride != 1):
                enabled = mask.operand if mask else literal("i1", 1, lanes)
                address = address if stride == 1 else code.splat(address, lanes)
                return masked_load(code, scalar, address, enabled)
            return code.load(scalar, lanes, address)

        key = "read", buffer.value, pointer.operand, scalar, lanes, active
        return self.place(key, self._depth_of_load(buffer, pointer, uniform, mask), read)

    def _read_runs(
        self, buffer: Buffer, scalar: str, first: Size, runs: Runs, *active: Placed | None
    ) -> Placed:
        """With a mask, whatever lies in the buffer is read, and the other lanes are cleared."""
        code, (uniform, mask) = self.code, active
        parts = [
            self._run_in_buffer(buffer, scalar, first + start, runs.width)
            if mask
            else self._run(buffer, scalar, first + start, runs.width, uniform)
            for start in runs.starts
        ]
        key: Hashable = "picked", *runs.places
        depth = max(part.depth for part in parts)
        loaded = [part.operand for part in parts]
        picked = self.place((key, *loaded), depth, partial(shuffles.picked, code, runs, loaded))
        if mask and (wanted := self.both(uniform, mask)):
            return self.combine(
                "select", code.select, wanted, picked, Placed(literal(scalar, 0), 0)
            )
        return picked

    def _run_in_buffer(self, buffer: Buffer, scalar: str, start: Size, count: int) -> Placed:
        code = self.code
        pointer = self._pointer(buffer, scalar, start)
        ends = [self.resolved(index.clamp(end - start, count)) for end in (0, buffer.size)]

        def is_inside(*ends: Operand) -> Operand:
            low, high = (code.splat(code.cast("trunc", end, "i32"), count) for end in ends)
            lane = Operand("i32", f"<{', '.join(f'i32 {n}' for n in range(count))}>", count)
            return code.binary(
                "and", code.binary("icmp sge", lane, low), code.binary("icmp slt", lane, high)
            )

        mask = self._hidden(self.combine(("inside", count), is_inside, *ends))
        read = partial(masked_load, code, scalar, pointer.operand, mask.operand)
        key = "run in buffer", buffer.value, pointer.operand, scalar, count
        return self.place(key, self._depth_of_load(buffer, pointer, mask), read)

    def _read_lanes(
        self, buffer: Buffer, scalar: str, offset: Size, exists: Placed | None
    ) -> Placed:
        """Each lane on its own, which is as fast as a gather instruction, and needs no vector of
        addresses. What the lanes' offsets share is added once."""
        code = self.code
        if not self._is_gather(offset):
            starts = (self.in_lane(offset, lane) for lane in range(self.lanes))
            parts = [self._run(buffer, scalar, start, 1, exists) for start in starts]
            return self.combine("vector", lambda *xs: code.vector(xs), *parts)
        changing = (x for x in nodes.from_data(offset) if self.leaf(x).operand.lanes > 1)
        shared = index.substitute(self.in_lane(offset, 0), dict.fromkeys(changing, 0))
        base = self._pointer(buffer, scalar, shared)
        own = self.resolved(offset - shared)
        places = [
            self.combine(("lane", lane), partial(code.lane, number=lane), own).operand
            for lane in range(self.lanes)
        ]

        def read() -> Operand:
            addresses = [code.offset(base.operand, scalar, place) for place in places]
            if exists:
                addresses = [code.select(exists.operand, x, self._nowhere()) for x in addresses]
            return code.vector([code.load(scalar, 1, address) for address in addresses])

        key = "gather", buffer.value, base.operand, own.operand, scalar, exists
        return self.place(key, self._depth_of_load(buffer, base, own, exists), read)

    def _run(
        self, buffer: Buffer, scalar: str, start: Size, count: int, exists: Placed | None = None
    ) -> Placed:
        """Neighbouring elements, or zeros where they do not exist."""
        code = self.code
        pointer = self._pointer(buffer, scalar, start)

        def read() -> Operand:
            address = pointer.operand
            address = code.select(exists.operand, address, self._nowhere()) if exists else address
            return code.load(scalar, count, address)

        key = "run", buffer.value, pointer.operand, scalar, count, exists
        return self.place(key, self._depth_of_load(buffer, pointer, exists), read)

    def _depth_of_load(self, buffer: Buffer, *needed: Placed | None) -> int:
        """A load stays inside the loops that rewrite its buffer, and below its guards."""
        loops = [self.find(("in", leaf)) for leaf in buffer.rewritten_in]
        return max(self.guarded_depth, *(x.depth for x in (*needed, *loops) if x))

    def _is_gather(self, offset: Size) -> bool:
        return self.stride(self.in_lane(offset, 0)) is None

    def _nowhere(self) -> Operand:
        """Memory that may be read in place of an element that does not exist."""
        definition = "@nowhere = internal constant [1024 x i8] zeroinitializer"
        self.code.declarations["nowhere"] = definition
        return Operand("ptr", "@nowhere")

    def prefetch(self, address: Address) -> None:
        """The cache lines of a vector, if its lanes lie close together."""
        offset = self.resolve(address.offset)
        buffer = address.buffer
        bits = buffer.element_bits
        stride = self.stride(offset)
        if not isinstance(stride, int) or not 0 < stride * bits <= 64:
            return
        start = self.in_lane(offset, 0) * bits // 32 * 4
        for line in range(0, self.lanes * stride * bits // 8, CACHE_LINE):
            pointer, depth = self._pointer(buffer, "i8", start + line)
            self.place(("prefetch", pointer), depth, partial(self._ask_for, pointer))

    def _ask_for(self, pointer: Operand) -> Operand:
        self.code.prefetch(pointer, level=1)
        return pointer

    def stored_value(self, store: Store) -> Operand:
        value = self.widened(self.node(store.value), self.lanes).operand
        extension = "zext" if value.scalar == "i1" else "sext"
        return self.code.cast(extension, value, memory_type(store.buffer.element))

    def interleaves(self, store: Store, steps: Axis) -> bool:
        """Whether all steps of a loop inside the vector loop store one run between them."""
        if self.lanes == 1 or self.mask or store.guard or nodes.from_data(store.offset):
            return False
        offset = index.substitute(store.offset, steps.aliases)
        is_dense = index.stride_of(offset, steps.leaf) == 1 and store.buffer.value is not None
        return is_dense and self.stride(self.resolve(offset)) == steps.unroll

    def store_interleaved(self, buffer: Buffer, first: Size, values: Sequence[Operand]) -> None:
        pointer = self._pointer(buffer, values[0].scalar, self.in_lane(first, 0))
        self.code.store(shuffles.interleaved(self.code, values), pointer.operand)

    def store(self, store: Store) -> None:
        code = self.code
        buffer = store.buffer
        offset = self.resolve(store.offset)
        scalar = memory_type(buffer.element)
        stride = self.stride(offset)
        value = self.stored_value(store)
        uniform, mask = self._active(store.guard, self.mask) or (None, None)
        if stride != 1 and not mask:
            places = [self.in_lane(offset, lane) for lane in range(self.lanes)]
        else:
            places = [self.in_lane(offset, 0) if stride == 1 else offset]
        pointers = [self._pointer(buffer, scalar, place).operand for place in places]
        mask = mask and self._hidden(mask)
        with code.when(uniform.operand) if uniform else nullcontext():
            if mask and mask is self.mask and stride == 1:
                self._store_first_lanes(value, pointers[0])
            elif mask:
                pointer = pointers[0] if stride == 1 else code.splat(pointers[0], self.lanes)
                code.masked_store(value, pointer, mask.operand)
            else:
                for lane, pointer in enumerate(pointers):
                    code.store(value if stride == 1 else code.lane(value, lane), pointer)

    def _hidden(self, mask: Placed) -> Placed:
        """A mask that LLVM knows nothing about. For AVX-512, LLVM 22 drops the mask of a load that
        feeds a select with the same mask, and stores one truncated lane at its former width."""
        code = self.code

        def hide(lanes: Operand) -> Operand:
            word = f"i{lanes.lanes}"
            bits = code.opaque(code.cast("zext", code.cast("bitcast", lanes, word, 1), "i64"))
            return code.cast("bitcast", code.cast("trunc", bits, word), "i1", lanes.lanes)

        return self.combine("hide", hide, mask) if "avx512f" in code.target.features else mask

    def _store_first_lanes(self, value: Operand, pointer: Operand) -> None:
        """In pieces of halving size. A masked store takes 40 micro-ops on AMD's AVX2, and a branch
        for each lane where there is no such instruction."""
        assert self.steps_left
        code, scalar = self.code, value.scalar
        count = code.intrinsic("umin", self.steps_left.operand, i64(value.lanes))
        code.store(value, spilled := code.local(scalar, value.lanes))
        for piece in (value.lanes >> n for n in range(value.lanes.bit_length())):
            with code.when(code.binary("icmp ne", code.binary("and", count, piece), 0)):
                done = code.binary("and", count, -2 * piece)
                part = code.load(scalar, piece, code.offset(spilled, scalar, done))
                code.store(part, code.offset(pointer, scalar, done))
