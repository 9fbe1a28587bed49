"""What was decided for a function, as plain data, read off the plan that is really compiled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ircomp.analysis.bodies import (
    as_contraction,
    is_copy,
    is_elementwise,
    is_matrix_product,
    is_reduction,
    tensor_ops,
)
from ircomp.analysis.overwrites import appended_to, storage
from ircomp.analysis.uses import users_in
from ircomp.backend.generated import Generated
from ircomp.errors import Location
from ircomp.ir import Array, Block, Encoding, LoopRoles, Op, Size, TensorType, Value, index
from ircomp.loops.functions import LoweredFunction
from ircomp.ops.control import Dispatch
from ircomp.ops.movement import AnyReshape, ExtractSlice, InsertSlice, Movement, Pack, Unpack
from ircomp.ops.scalar import Scalar
from ircomp.ops.structured import Generic, generic_of, loop_extents
from ircomp.ops.tensor import Empty, Extract
from ircomp.plan.blocking import Blocks, MatrixProblem
from ircomp.plan.layouts import resolve
from ircomp.plan.memory import (
    CALLERS_MEMORY,
    byte_size,
    element_bits,
    is_appended_in_place,
    is_in_place,
)
from ircomp.report.layouts import Tiling
from ircomp.report.sizes import Sizes, total
from ircomp.report.text import type_text
from ircomp.targets import Target


@dataclass
class MatrixReport:
    instruction: str
    #: The multiply-adds of one instruction.
    products: int
    #: The register tile's rows and columns, and the cache block's rows, columns and depth.
    tile: tuple[int, int]
    block: tuple[int | None, ...]
    #: How many factors are computed or packed into panels as the kernel runs.
    panels: int


@dataclass
class DispatchReport:
    kind: str
    location: Location | None
    #: The lines of the text, or else the nodes of the model, that it computes.
    lines: list[int]
    nodes: list[str]
    ops: list[str]
    results: list[str]
    #: The numbers of the dispatches whose results it reads.
    producers: list[int]
    #: Whether it is in a loop or branch, and so may not run exactly once.
    conditional: bool
    operations: int | None
    bytes: int | None
    matrices: list[MatrixReport]
    #: Whether it extends state where that lies.
    appends: bool
    layouts: list[tuple[str, Tiling]] = field(default_factory=list)
    not_fused: list[str] = field(default_factory=list)
    not_tiled: list[str] = field(default_factory=list)
    #: For each contraction: the types that it multiplies and sums in.
    precisions: list[str] = field(default_factory=list)
    #: For each contraction: its entry in the table of strategies.
    strategies: list[str] = field(default_factory=list)


@dataclass
class FunctionReport:
    name: str
    workspace_bytes: int | None
    constant_bytes: int
    dispatches: list[DispatchReport]


def _work(dispatch: Op) -> list[Op]:
    ops = tensor_ops(dispatch.regions[0].ops)
    return [op for op in ops if op.operands and not isinstance(op.kind, Empty)]


def _root(work: Sequence[Op], dispatch: Op) -> Op:
    """The op that a dispatch goes by."""
    return next(filter(as_contraction, work), dispatch)


def _kind(ops: Sequence[Op]) -> str:
    if any(map(as_contraction, ops)):
        return "contraction"
    if any(map(is_reduction, ops)):
        return "reduction"
    computing = [op for op in ops if not isinstance(op.kind, Movement) and not is_copy(op)]
    if not computing:
        return "relayout"
    return "elementwise" if all(map(is_elementwise, computing)) else "other"


def _op_text(op: Op) -> str:
    """A generic op goes by what its body does."""
    if op.kind.name != "linalg.generic":
        return op.kind.name.rpartition(".")[2]
    if as_contraction(op) or is_copy(op):
        return "copy" if is_copy(op) else "contract"
    inner = (x.kind.name for x in op.regions[0].walk() if isinstance(x.kind, Scalar | Extract))
    names = " ".join(dict.fromkeys(name.rpartition(".")[2] for name in inner))
    return f"{'reduce' if is_reduction(op) else 'map'}({names})"


def _elements_read(value: Value, users: dict[Value, list[Op | None]], in_place: bool) -> Size:
    """A slice or a gather reads only as much as it gives."""
    whole = index.product(value.shape)

    def read_by(user: Op | None) -> Size:
        if user and isinstance(user.kind, AnyReshape):
            return _elements_read(user.result, users, in_place)
        if user and isinstance(user.kind, InsertSlice) and user.operands[1] is value and in_place:
            return 0
        if user and isinstance(user.kind, ExtractSlice):
            return index.product(user.result.shape)
        if user and isinstance(user.kind, Generic) and value not in user.operands:
            return index.product(loop_extents(user))
        return whole

    return index.minimum(whole, index.total(map(read_by, users[value])))


def _plain_shapes(op: Op, encoding: Encoding, body: Block) -> list[tuple[Size, ...]]:
    """A contraction's loop extents and then its operands' shapes, all as before tiling. A dynamic
    K is taken with its padding."""
    plain, unpacks = op.result, (x for x in body.ops if isinstance(x.kind, Unpack))
    if len(op.result.shape) > len(encoding.maps[2].results):
        plain = next((x.result for x in unpacks if x.operands[0].shape == plain.shape), plain)
    extents: dict[int | None, Size] = dict(zip(encoding.maps[2].positions, plain.shape))
    kind, tiled, summed = generic_of(op), loop_extents(op), LoopRoles.of(encoding.maps).k
    counts = [tiled[loop] for loop in LoopRoles.of(kind.maps).k]
    innermost = len(summed) - 1  # Only that loop was split into tiles.
    extents |= zip(summed, [*counts[:innermost], index.product(counts[innermost:])])
    static = encoding.iteration_sizes or ()
    extents |= {loop: n for loop, n in enumerate(static) if n is not None}
    last = [extents[loop] - 1 for loop in range(encoding.maps[0].dims)]
    corners = [last, *(map(last) for map in encoding.maps)]
    return [tuple(i + 1 for i in corner) for corner in corners]


def _precision(op: Op, encoding: Encoding, strategy: str) -> str:
    signs = ("u" if unsigned else "" for unsigned in encoding.unsigned)
    stored = " × ".join(sign + type.name for sign, type in zip(signs, encoding.element_types))
    if strategy == "scaled":
        return f"{stored}, summed in i32 for each group, and then in f32 with its scales"
    multiplied = [value.element for value in op.operands[:2]]
    is_widened = multiplied != list(encoding.element_types[:2])
    return f"{stored}, {'dequantized and ' if is_widened else ''}summed in {op.result.element}"


class _Reporter:
    def __init__(
        self, lowered: LoweredFunction, target: Target, inputs: Sequence[Array] | None
    ) -> None:
        self.lowered, self.target = lowered, target
        self.sizes = Sizes(lowered.module, lowered.function, inputs)
        self.numbers = {op: n for n, op in enumerate(lowered.dispatches)}
        self.unconditional = set(lowered.function.body.ops)

    def bytes(self, dispatch: Op) -> int | None:
        (body,), in_place = dispatch.regions, is_in_place(dispatch, self.lowered.buffers)
        users = users_in(body)
        counts = [(v, _elements_read(v, users, in_place)) for v in dispatch.captures if v.is_tensor]
        for value in body.results:
            written = value.owner.operands[0] if in_place and value.owner else value
            counts.append((value, index.product(written.shape)))
        appends = is_appended_in_place(dispatch, self.lowered.buffers)
        if appends and (found := appended_to(dispatch)):
            old, concat = found
            counts = [(v, count) for v, count in counts[:-1] if storage(v) is not old]
            counts += [(piece, index.product(piece.shape)) for piece in concat.operands[1:]]
        bits = (count * element_bits(v) for v, count in counts)
        return self.sizes.number(index.total(bits) // 8)

    def matrix(self, op: Op, problem: MatrixProblem, blocks: Blocks) -> MatrixReport:
        sizes = map(self.lowered.repeats[op].own, (blocks.rows, blocks.columns, blocks.depth))
        instruction, lanes = problem.instruction, problem.instruction.lanes(self.target)
        return MatrixReport(
            instruction.mnemonic,
            lanes * instruction.k,
            (instruction.rows(problem.vectors, self.target), problem.vectors * lanes),
            self.sizes.numbers(sizes),
            [problem.fills_lhs, problem.fills_rhs].count(True),
        )

    def add_work(self, report: DispatchReport, body: Block) -> None:
        """The scalar ops that the IR states, of which a multiply-add is two; and the layouts."""
        counts, unpadded = [], dict[tuple[Size, ...], tuple[Size, ...]]()
        for op in (op for op in body.ops if isinstance(op.kind, Generic)):
            kernel, extents = generic_of(op).kernel, loop_extents(op)
            report.strategies += [kernel.strategy] if kernel else []
            if kernel and kernel.encoding:
                extents, *shapes = _plain_shapes(op, kernel.encoding, body)
                for number, role in enumerate(("lhs", "rhs", "result")):
                    element = kernel.encoding.element_types[number]
                    encoding = replace(kernel.encoding, operand=number)
                    layout = resolve(TensorType(shapes[number], element, encoding), self.target)
                    shape = self.sizes.numbers(shapes[number])
                    report.layouts.append((role, Tiling(shape, element.name, layout)))
                unpadded[op.result.shape] = shapes[2]
                report.precisions.append(_precision(op, kernel.encoding, kernel.strategy))
                report.not_tiled += filter(None, [kernel.why_untiled])
            elif as_contraction(op) and not is_matrix_product(op):
                report.not_tiled.append("it uses each element once, so packing would gain nothing")
            else:
                extents = unpadded.get(extents, extents)
            each = sum(isinstance(inner.kind, Scalar) for inner in op.regions[0].ops)
            counts.append(index.product(extents) * (2 if as_contraction(op) else each))
        report.operations = self.sizes.number(index.total(counts))

    def dispatch(self, op: Op) -> DispatchReport:
        assert isinstance(op.kind, Dispatch)
        work, general = _work(op), self.lowered.dispatches[op][-1]
        sources = (storage(value).owner for value in op.captures)
        # Packs take the place of whatever made their operand, which is not in this dispatch.
        own = (x for x in (op, *work) if not isinstance(x.kind, Pack | AnyReshape))
        places = sorted({x.location for x in own if x.location}, key=lambda place: place.line)
        report = DispatchReport(
            kind=_kind(work),
            location=_root(work, op).location,
            lines=sorted({place.line for place in places if not place.node}),
            nodes=[place.node for place in places if place.node],
            ops=[_op_text(inner) for inner in work if not isinstance(inner.kind, AnyReshape)],
            results=[type_text(self.sizes.numbers(v.shape), v.element.name) for v in op.results],
            producers=sorted({self.numbers[x] for x in sources if x and x in self.numbers}),
            conditional=op not in self.unconditional,
            operations=None,
            bytes=self.bytes(op),
            matrices=[self.matrix(op, *m) for launch in general.launches for m in launch.matrices],
            appends=is_appended_in_place(op, self.lowered.buffers),
            not_fused=list(op.kind.notes),
        )
        self.add_work(report, op.regions[0])
        return report

    def function(self, constant_bytes: int) -> FunctionReport:
        lowered, held = self.lowered, defaultdict[int, list[Size]](list)
        for value, buffer in lowered.buffers.items():
            held[max(buffer, CALLERS_MEMORY)].append(byte_size(value))
        # The caller's memory is no part of the workspace, and scratch memory is.
        held[CALLERS_MEMORY] = [
            lowered.repeats[op].own(launch.scratch.bytes)
            for op, versions in lowered.dispatches.items()
            for launch in versions[-1].launches
        ]
        workspace = total(map(self.sizes.largest, held.values()))
        dispatches = list(map(self.dispatch, lowered.dispatches))
        return FunctionReport(lowered.function.name, workspace, constant_bytes, dispatches)


def report(
    lowered: LoweredFunction, generated: Generated, inputs: Sequence[Array] | None = None
) -> FunctionReport:
    """Without ``inputs``, a figure that depends on dynamic sizes is None."""
    constant_bytes = generated.constant_bytes_of(lowered.function.name)
    return _Reporter(lowered, generated.options.target, inputs).function(constant_bytes)


def dispatch_reports(
    lowered: LoweredFunction, target: Target, inputs: Sequence[Array]
) -> list[DispatchReport]:
    return list(map(_Reporter(lowered, target, inputs).dispatch, lowered.dispatches))
