"""What was decided for a function, as plain data, read off the plan that is really compiled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ircomp.analysis.bodies import as_contraction, is_copy, is_elementwise, is_reduction
from ircomp.analysis.uses import users_in
from ircomp.backend.emit.host import CompiledDispatch
from ircomp.cli.compiling import Build
from ircomp.errors import Location
from ircomp.ir import Array, Function, Module, Op, Size, Value, index
from ircomp.loops.strategies.gemm import MatrixLoops
from ircomp.ops.control import Dispatch
from ircomp.ops.movement import AnyReshape, ExtractSlice, InsertSlice, Movement, Pack
from ircomp.ops.scalar import Scalar
from ircomp.ops.structured import Generic, loop_extents
from ircomp.ops.tensor import Empty, Extract
from ircomp.plan.memory import storage
from ircomp.report import reasons
from ircomp.report.layouts import Tiling, shape_text
from ircomp.report.sizes import Sizes, total
from ircomp.targets.layouts import resolve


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
    lines: list[int]
    ops: list[str]
    results: list[str]
    #: The numbers of the dispatches whose results it reads.
    producers: list[int]
    #: Whether it is in a loop or branch, and so may not run exactly once.
    conditional: bool
    operations: int | None
    bytes: int | None
    matrices: list[MatrixReport]
    layouts: list[tuple[str, Tiling]] = field(default_factory=list)
    not_fused: list[str] = field(default_factory=list)
    not_tiled: list[str] = field(default_factory=list)


@dataclass
class FunctionReport:
    name: str
    workspace_bytes: int | None
    constant_bytes: int
    dispatches: list[DispatchReport]


def _work(dispatch: Op) -> list[Op]:
    ops = (op for op in dispatch.regions[0].ops if op.results and op.result.is_tensor)
    return [op for op in ops if op.operands and not isinstance(op.kind, Empty)]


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


def _operations(dispatch: Op) -> Size:
    """Scalar ops executed, as the IR states them. A multiply-add is two."""
    return index.total(
        index.product(loop_extents(op))
        * (2 if as_contraction(op) else sum(isinstance(x.kind, Scalar) for x in op.regions[0].ops))
        for op in dispatch.regions[0].ops
        if isinstance(op.kind, Generic)
    )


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


def _function(module: Module, name: str) -> Function:
    return next(function for function in module.functions if function.name == name)


class _Reporter:
    """Passes keep the order and the locations of dispatches, which is how a compiled one is
    matched with its earlier forms."""

    def __init__(self, build: Build, name: str, inputs: Sequence[Array] | None) -> None:
        self.target = build.target
        self.compiled = next(f for f in build.functions if f.function.name == name)
        self.sizes = Sizes(self.compiled.function, inputs)
        self.numbers = {d.op: n for n, d in enumerate(self.compiled.dispatches)}
        self.unconditional = set(self.compiled.function.body.ops)

        self.unfused: dict[object, list[list[str]]] = defaultdict(list)
        for group, notes in reasons.unfused(_function(build.before("form-dispatches"), name)):
            location = (group.contraction or group.ops[-1]).location
            self.unfused[location, _kind(group.ops)].append(notes)

        encoded = _function(build.before("materialize-encodings"), name)
        self.encoded_sizes = Sizes(encoded, inputs)
        self.encoded: dict[object, list[Op]] = defaultdict(list)
        for op in encoded.body.walk():
            if isinstance(op.kind, Dispatch):
                self.encoded[op.location, _kind(_work(op))].append(op)

    def bytes(self, dispatch: Op) -> int | None:
        (body,), memory = dispatch.regions, self.compiled.memory
        users, in_place = users_in(body), dispatch in memory.in_place
        counts = [(v, _elements_read(v, users, in_place)) for v in dispatch.captures if v.is_tensor]
        for value in body.results:
            written = value.owner.operands[0] if in_place and value.owner else value
            counts.append((value, index.product(written.shape)))
        bits = (
            count * (v.element.bits if storage(v) in memory.bit_packed else 8 * v.element.bytes)
            for v, count in counts
        )
        return self.sizes.number(index.total(bits) // 8)

    def matrix(self, matrix: MatrixLoops) -> MatrixReport:
        instruction, blocks, problem = matrix.form.instruction, matrix.blocks, matrix.problem
        return MatrixReport(
            instruction.mnemonic,
            instruction.lanes(self.target) * instruction.k,
            (problem.mr, problem.nr),
            tuple(map(self.sizes.number, (blocks.rows, blocks.columns, blocks.depth))),
            problem.fills_lhs + problem.fills_rhs,
        )

    def add_contractions(self, report: DispatchReport, encoded: Op) -> None:
        """Before materialization, the extents have no padding yet."""
        report.operations = self.encoded_sizes.number(_operations(encoded))
        contractions = list(filter(as_contraction, _work(encoded)))
        for op in contractions:
            for role, value in zip(("lhs", "rhs", "result"), op.operands):
                shape = tuple(map(self.encoded_sizes.number, value.shape))
                layout = resolve(value.tensor, self.target)
                report.layouts.append((role, Tiling(shape, value.element.name, layout)))
        if not report.matrices:
            report.not_tiled = [
                why for op in contractions if (why := reasons.untiled(op, self.target))
            ]

    def dispatch(self, compiled: CompiledDispatch) -> DispatchReport:
        op, work = compiled.op, _work(compiled.op)
        sources = (storage(value).owner for value in op.captures)
        # Packs take the place of whatever made their operand, which is not in this dispatch.
        places = [
            op.location,
            *(x.location for x in work if not isinstance(x.kind, Pack | AnyReshape)),
        ]
        report = DispatchReport(
            kind=_kind(work),
            location=op.location,
            lines=sorted({place.line for place in places if place}),
            ops=[_op_text(inner) for inner in work if not isinstance(inner.kind, AnyReshape)],
            results=[
                shape_text(tuple(map(self.sizes.number, v.shape))) + f"x{v.element}"[not v.shape :]
                for v in op.results
            ],
            producers=sorted({self.numbers[x] for x in sources if x and x in self.numbers}),
            conditional=op not in self.unconditional,
            operations=self.sizes.number(_operations(op)),
            bytes=self.bytes(op),
            matrices=[self.matrix(m) for kernel in compiled.kernels for m in kernel.matrices],
        )
        key = op.location, report.kind
        if self.unfused[key]:
            report.not_fused = self.unfused[key].pop(0)
        if self.encoded[key] and report.kind == "contraction":
            self.add_contractions(report, self.encoded[key].pop(0))
        return report

    def function(self) -> FunctionReport:
        compiled = self.compiled
        scratch = [kernel.scratch.bytes for d in compiled.dispatches for kernel in d.kernels]
        return FunctionReport(
            compiled.function.name,
            total(map(self.sizes.largest, [*compiled.memory.buffer_bytes(), scratch])),
            sum(compiled.constants.values()),
            list(map(self.dispatch, compiled.dispatches)),
        )


def report(build: Build, name: str, inputs: Sequence[Array] | None = None) -> FunctionReport:
    """Without ``inputs``, a figure that depends on dynamic sizes is None."""
    return _Reporter(build, name, inputs).function()
