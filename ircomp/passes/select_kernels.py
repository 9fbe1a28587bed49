"""Write each contraction's plan into the IR. What its kernel states already is kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ircomp.analysis.bodies import as_contraction
from ircomp.analysis.overwrites import storage
from ircomp.errors import Error
from ircomp.ir import Module, Op, Value
from ircomp.loops.dispatch import contractions_of
from ircomp.loops.functions import shape_of
from ircomp.loops.strategies import plan_kernel, versions
from ircomp.loops.strategies.product import Product
from ircomp.loops.work import Plan, Work
from ircomp.ops.control import Call, Dispatch, For
from ircomp.ops.encoding import AnyEncodingChange
from ircomp.ops.kernel import BLOCKS, MEMORY, Attention, Kernel
from ircomp.ops.rewrite import TensorRewriter
from ircomp.ops.structured import generic_of
from ircomp.records import record
from ircomp.targets import Options


@record()
class _Selected:
    kernel: Kernel
    #: Whether it reads each element of its RHS once, where that lies.
    streams_rhs: bool = False


def _versions(work: Work, plan: Plan) -> tuple[Kernel, ...]:
    """A kernel that states its tasks has been planned before, and keeps the versions it has."""
    if not plan.matrix or plan.tasks != BLOCKS:
        return work.kernel.versions
    problem = plan.matrix.problem
    wanted = list(work.kernel.versions)
    if not wanted and not work.kernel.tasks:
        wanted = versions.worth_having(Product(work), plan.kernel, problem)
    return tuple(
        version
        if versions.condition(version, problem, work.target).known  # It gets loops of its own.
        else plan_kernel(replace(work, kernel=version)).kernel
        for version in wanted
    )


def _selected(work: Work, attention: Attention | None, is_alone: bool) -> _Selected:
    if work.kernel.attention and not attention:
        raise Error("this contraction is not the first of an attention")
    plan = plan_kernel(work)
    listed = _versions(work, plan) if is_alone else work.kernel.versions
    kernel = replace(plan.kernel, attention=attention, versions=listed)
    has_one_row = bool(plan.matrix and plan.matrix.problem.m == 1)
    return _Selected(kernel, has_one_row and plan.tasks == BLOCKS and plan.sources[1] == MEMORY)


def _select(dispatch: Op, contractions: Sequence[Op], options: Options) -> list[_Selected]:
    found: dict[Op, list[_Selected]] = defaultdict(list)
    is_alone = len(contractions) == 1 and not dispatch.has_effect
    for work, attention in contractions_of(dispatch, options):
        try:
            found[work.stage.op].append(_selected(work, attention, is_alone))
        except Error as error:
            raise Error(error.message, work.stage.op.location) from None

    def for_all_uses(op: Op) -> _Selected:
        """An op runs in no nest of loops if it is empty, and in several for unlike results."""
        if len(set(found[op])) == 1:
            return found[op][0]
        stated = generic_of(op).kernel or Kernel()
        return _Selected(replace(stated, strategy=stated.strategy or "vector-loops"))

    return list(map(for_all_uses, contractions))


def _to_plan(dispatch: Op) -> list[Op]:
    """Its contractions, unless an earlier pass still has work to do on it."""
    ops = dispatch.regions[0].ops
    contractions = list(filter(as_contraction, ops))
    is_early = any(isinstance(op.kind, AnyEncodingChange | Dispatch | Call) for op in ops)
    return [] if is_early or not all(x.is_tensor for x in dispatch.results) else contractions


class _Selector(TensorRewriter):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.known: dict[Hashable, list[_Selected]] = {}
        self.kernels: dict[Op, Kernel] = {}
        #: What the innermost ``scf.for`` around the present op reads in every round.
        self.invariant: tuple[Value, ...] = ()

    def _kernel(self, op: Op, selected: _Selected) -> Kernel:
        """Going back over an RHS, a loop's next round meets first what is still in cache."""
        stated = generic_of(op).kernel or Kernel()
        kernel = selected.kernel
        if selected.streams_rhs and not stated.tasks and self.invariant:
            rhs = storage(op.operands[kernel.rhs])
            kernel = replace(kernel, alternates=rhs in map(storage, self.invariant))
        if kernel.encoding is stated.encoding:
            return kernel
        return replace(kernel, encoding=stated.encoding, why_untiled=stated.why_untiled)

    def visit(self, op: Op) -> Sequence[Value]:
        if isinstance(op.kind, For):
            outer = self.invariant
            self.invariant = op.captures
            results = self.copy(op)
            self.invariant = outer
            return results
        if isinstance(op.kind, Dispatch) and (contractions := _to_plan(op)):
            if (key := shape_of(op).key) not in self.known:
                self.known[key] = _select(op, contractions, self.options)
            self.kernels |= zip(contractions, map(self._kernel, contractions, self.known[key]))
        if kernel := self.kernels.pop(op, None):
            op = replace(op, kind=replace(generic_of(op), kernel=kernel))
        return self.copy(op)


def select_kernels(module: Module, options: Options) -> Module:
    return module if options.target.arch == "gpu" else _Selector(options).module(module)
