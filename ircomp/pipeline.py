"""The one list of passes, and the way from a module to generated code."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from ircomp.analysis.planned import check_materialized, states_kernels
from ircomp.backend.batches import Batches, batches
from ircomp.backend.emit.host import emit_variant
from ircomp.backend.generated import Generated
from ircomp.backend.library import jit, write_library
from ircomp.backend.outputs import draft_of, is_static
from ircomp.backend.weights import Weights
from ircomp.errors import Error
from ircomp.ir import Module
from ircomp.loops.functions import LoweredFunction, lower_module
from ircomp.passes import own
from ircomp.passes.buffers import assign_buffers
from ircomp.passes.constants import evaluate_constants
from ircomp.passes.dispatches import clone_producers, form_dispatches
from ircomp.passes.divisions import defer_divisions
from ircomp.passes.encodings import propagate_encodings, set_encoding
from ircomp.passes.expose import expose_contractions
from ircomp.passes.fuse_elementwise import fuse_elementwise
from ircomp.passes.fuse_quantization import fuse_quantization
from ircomp.passes.hoist import fuse_encodings, hoist_encodings
from ircomp.passes.materialize import materialize_encodings
from ircomp.passes.narrow import narrow_contractions
from ircomp.passes.normalize import normalize
from ircomp.passes.precision import lower_precision
from ircomp.passes.scales import factor_scales
from ircomp.passes.select_kernels import select_kernels
from ircomp.passes.state_encodings import encode_state
from ircomp.passes.tables import tabulate_loops
from ircomp.passes.tile_and_fuse import apply_plans
from ircomp.passes.trim import trim_unread
from ircomp.passes.upsampling import contract_before_upsampling
from ircomp.passes.views import fold_views
from ircomp.plan.branching import plan_branching
from ircomp.plan.clashes import check_planned
from ircomp.plan.search import choose_plans
from ircomp.runtime.library import Compiled
from ircomp.targets import Options, Target, parse_target
from ircomp.targets.options import OwnPass
from ircomp.targets.tuning import with_calibration, with_tuning


@dataclass(frozen=True, slots=True)
class Pass:
    name: str
    summary: str
    run: Callable[[Module, Options], Module]
    #: What it runs, if that is a user's.
    own: OwnPass | None = None

    @property
    def title(self) -> str:
        return f"{self.name} (after {self.own.place})" if self.own else self.name


def _plain(name: str, summary: str, run: Callable[[Module], Module]) -> Pass:
    return Pass(name, summary, lambda module, options: run(module))


def _for_target(name: str, summary: str, run: Callable[[Module, Target], Module]) -> Pass:
    return Pass(name, summary, lambda module, options: run(module, options.target))


#: These run once for all targets. Only a lower precision makes the IR after them depend on one.
PORTABLE_PASSES = [
    _plain("normalize", "inline calls, fold scalars and sizes, merge equal ops", normalize),
    _plain("trim-unread", "move slices and gathers up through their producers", trim_unread),
    _plain("shrink-products", "mix channels before they are upsampled", contract_before_upsampling),
    _plain("factor-scales", "multiply dequantized factors as integers", factor_scales),
    _plain("fuse-elementwise", "merge elementwise ops into their consumers", fuse_elementwise),
    _plain("fold-views", "read tensors through maps, not reshapes and broadcasts", fold_views),
    _plain("defer-divisions", "divide a softmax after its contraction", defer_divisions),
    _plain("expose-contractions", "split off the factors that a sum computes", expose_contractions),
    Pass("lower-precision", "round or quantize factors, as --precision permits", lower_precision),
    _plain("narrow-contractions", "multiply integers at their ranges' width", narrow_contractions),
    _plain("encode-state", "store growing state as its contraction reads it", encode_state),
    _plain("form-dispatches", "group ops into flow.dispatch.region", form_dispatches),
    _plain("clone-producers", "copy cheap producers into each dispatch", clone_producers),
    _plain("fuse-quantization", "quantize a tensor in its producer's dispatch", fuse_quantization),
    _plain("set-encoding", "mark the operands of contractions", set_encoding),
    _plain("propagate-encodings", "move encodings to their dispatch's edges", propagate_encodings),
    _plain("hoist-encodings", "move encodings out of dispatches", hoist_encodings),
    _plain("fuse-encodings", "put each encoding into its producer's dispatch", fuse_encodings),
]
TARGET_PASSES = [
    _for_target("materialize-encodings", "choose register tiles, and pack", materialize_encodings),
    _plain("evaluate-constants", "pack weights, and fold all that is constant", evaluate_constants),
    _plain("tabulate-loops", "pack a stack of weights for all rounds of a loop", tabulate_loops),
    Pass("select-kernels", "record each contraction's whole plan", select_kernels),
    _plain("plan-memory", "give each tensor a buffer, by liveness", assign_buffers),
]
PASSES = [*PORTABLE_PASSES, *TARGET_PASSES]


def tile_and_fuse(tile: Sequence[int] | None = None) -> Pass:
    """Without ``tile``, the cost model chooses one for each group."""
    return _for_target(
        "tile-and-fuse",
        "tile each group's last op with scf.for, and compute its producers in the loops",
        lambda module, target: apply_plans(module, choose_plans(module, target, tile)),
    )


#: Passes that the default pipeline does not run.
OTHER_PASSES = [tile_and_fuse()]

_CODE = "code generation"
#: The passes that cannot be skipped, each with the first step that needs its work.
_NEEDED_BY = {
    "normalize": "form-dispatches",
    "form-dispatches": "plan-memory",
    "materialize-encodings": "plan-memory",
    "plan-memory": _CODE,
}

#: The second puts into dispatches what the first takes out of them.
_HOISTING = ("hoist-encodings", "fuse-encodings")
#: Either gives each dispatch its own empty tensors.
_CLONING = ("clone-producers", "fuse-encodings")

#: A function from a module to a module, or ``FILE.py:FUNCTION``.
GivenPass: TypeAlias = Callable[[Module], Module] | str
#: By the name of the pass that they follow.
After: TypeAlias = Mapping[str, GivenPass | Sequence[GivenPass]]
#: Told the name of each step before it starts.
Progress = Callable[[str], None]


def find_pass(name: str, tile: Sequence[int] | None = None) -> Pass:
    """``tile`` is for ``tile-and-fuse``."""
    known = {entry.name: entry for entry in (*PASSES, *OTHER_PASSES, tile_and_fuse(tile))}
    if name not in known:
        raise Error(f"unknown pass '{name}': the passes are {', '.join(known)}")
    return known[name]


def passes_until(name: str) -> list[Pass]:
    """The default pipeline, up to and including ``name``."""
    if find_pass(name) not in PASSES:
        raise Error(f"{name} is not in the default pipeline: name it in a list of passes")
    return PASSES[: PASSES.index(find_pass(name)) + 1]


def as_pass(mine: OwnPass) -> Pass:
    """What it returns is verified, also for what the passes up to its place have established."""
    done = [entry.name for entry in passes_until(mine.place)] if mine.place else []

    def run(module: Module, options: Options) -> Module:
        result = own.run_verified(mine, module)
        with own.blaming(mine.name):
            for function in result.functions:
                if "materialize-encodings" in done:
                    check_materialized(function.body, "after materialize-encodings")
                if "plan-memory" in done and "plan-memory" not in options.skip:
                    check_planned(function, list(result.globals))
        return result

    return Pass(mine.name, "", run, mine)


def _check_skipped(options: Options, steps: Sequence[str]) -> None:
    for name, user in _NEEDED_BY.items():
        if name in options.skip and user in steps:
            raise Error(f"{name} cannot be skipped: {user} needs it")
    if options.skip & set(_HOISTING) == {_HOISTING[1]} and "materialize-encodings" in steps:
        raise Error("{1} can be skipped only with {0}, which needs it".format(*_HOISTING))
    if options.skip.issuperset(_CLONING) and _CODE in steps:
        raise Error(f"{' and '.join(_CLONING)} cannot both be skipped: {_CODE} needs one")


def arranged(passes: Sequence[Pass], options: Options) -> list[Pass]:
    """With the user's passes in their places. One that is skipped keeps its place, and is idle."""
    _check_skipped(options, [entry.name for entry in passes])
    steps = []
    for entry in passes:
        is_skipped = entry.name in options.skip
        steps.append(replace(entry, run=lambda module, _: module) if is_skipped else entry)
        steps += [as_pass(mine) for mine in options.after if mine.place == entry.name]
    return steps


@contextmanager
def _unusual_pipeline(step: str, options: Options) -> Iterator[None]:
    """A step may be given IR that the default pipeline never makes, and fail in any way."""
    changes = [f"with the pass {mine.name}" for mine in options.after]
    changes += [f"without {name}" for name in sorted(options.skip)]
    try:
        yield
    except Exception as error:
        if not changes or isinstance(error, MemoryError | OSError):
            raise
        why, where = (
            (error.message, error.location) if isinstance(error, Error) else (repr(error), None)
        )
        raise Error(f"{step} fails {' and '.join(changes)}: {why}", where) from error


def stages(
    module: Module, passes: Sequence[Pass], options: Options, progress: Progress | None = None
) -> Iterator[tuple[Pass, Module]]:
    """Each pass that runs, with its result. A module that states its kernels skips the passes that
    would decide those again."""
    settled = passes_until("materialize-encodings") if states_kernels(module) else []
    for function in module.functions if settled and passes else ():
        check_materialized(function.body)
    for entry in arranged(passes, options):
        if progress and not entry.own:
            progress(entry.name)
        if entry.own:
            module = entry.run(module, options)
        elif entry.name in options.skip:
            continue
        elif entry not in settled:
            with _unusual_pipeline(entry.name, options):
                module = entry.run(module, options)
        yield entry, module


def run_passes(
    module: Module, passes: Sequence[Pass], options: Options, progress: Progress | None = None
) -> Module:
    for _, result in stages(module, passes, options, progress):
        module = result
    return module


def passes_until_own(options: Options) -> list[Pass]:
    """The default pipeline, as far as the last of the user's passes."""
    return max((passes_until(mine.place) for mine in options.after), key=len, default=[])


def in_precision(module: Module, options: Options) -> Module:
    """``module`` after the passes that may change its meaning, for what does not run the pipeline:
    the loss that the options permit, and the user's own."""
    lossy = [] if options.precision == "f32" else passes_until("lower-precision")
    return run_passes(module, max(lossy, passes_until_own(options), key=len), options)


def _own_passes(after: After) -> Iterator[OwnPass]:
    if not isinstance(after, Mapping):
        raise Error('`after` maps the names of passes to functions, as in {"normalize": mine}')
    for place, given in after.items():
        passes_until(place)
        listed = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        yield from (own.own_pass(place, each) for each in listed)


def options_of(
    target: str | Sequence[str],
    precision: str,
    tuning: str | os.PathLike[str] | None = None,
    after: After | None = None,
    skip: str | Iterable[str] = (),
) -> Options:
    """For one target or several, by name. ``tuning`` is a file from ``ircomp tune``."""
    targets = [parse_target(name) for name in ([target] if isinstance(target, str) else target)]
    if not targets:
        raise Error("name at least one target")
    if tuning is not None:
        targets = [with_tuning(each, os.fspath(tuning)) for each in targets]
    skipped = [skip] if isinstance(skip, str) else list(skip)
    for name in skipped:
        passes_until(name)
    own_passes = tuple(_own_passes(after or {}))
    options = Options(targets[0], tuple(targets[1:]), precision, own_passes, frozenset(skipped))
    return options if tuning is None else with_calibration(options, tuning)


def _architecture(options: Options) -> str:
    for target in (variant.target for variant in options.for_each_target()):
        if target.arch == "gpu":
            layouts = f"the layouts of {target.name} are for `ircomp opt`"
            raise Error(f"ircomp emits CPU code only: {layouts}")
        if target.arch != options.target.arch:
            raise Error("the targets of one library must share an architecture")
    return options.target.arch


def generate(
    module: Module,
    options: Options,
    progress: Progress | None = None,
    passes: Sequence[Pass] = PASSES,
    machine_code: Batches | None = None,
    weights: Weights | None = None,
) -> tuple[Generated, list[LoweredFunction]]:
    """Code with a variant for each target, and what was decided for the first.

    ``passes`` are those of the pipeline that ``module`` has not been through. ``machine_code`` is
    handed each function as soon as it is generated, and ``weights`` each constant.
    """
    _architecture(options)
    _check_skipped(options, [*(entry.name for entry in passes), _CODE])
    specific = [entry for entry in passes if entry in TARGET_PASSES]
    module = run_passes(module, [p for p in passes if p not in specific], options, progress)
    generated = Generated(options, weights=weights or Weights(), metadata=module.metadata)
    decided = []
    generated.on_definition = machine_code.catch_up if machine_code else None
    for variant in options.for_each_target():
        planned = run_passes(module, specific, variant, progress)
        if progress:
            progress("lower-and-emit")
        with _unusual_pipeline(_CODE, options):
            decided.append(lower_module(planned, variant))
            emit_variant(decided[-1], generated, variant, plan_branching(module, variant.target))
    return generated, [lowered for lowered in decided[0] if lowered.function.public]


def compile_in_process(
    module: Module, options: Options, threads: int | None = None, passes: Sequence[Pass] = PASSES
) -> Compiled:
    with batches(_architecture(options)) as machine_code:
        generated, _ = generate(module, options, None, passes, machine_code)
        return jit(generated, threads, machine_code)


def compile_to_file(
    module: Module,
    options: Options,
    output: Path,
    progress: Progress | None = None,
    os_name: str | None = None,
) -> None:
    """What the suffix names. ``os_name`` is the system of a ``.o`` or a ``.a``, which is one module
    to LLVM."""
    arch = _architecture(options)
    with batches(arch, output, os_name) as machine_code, draft_of(output, os_name) as draft:
        ahead = None if is_static(output) else machine_code
        generated, _ = generate(
            module, options, progress, machine_code=ahead, weights=draft.weights
        )
        if progress:
            progress("machine-code")
        write_library(generated, output, ahead, draft, os_name)
