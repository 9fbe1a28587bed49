"""The one list of passes, and the way from a module to generated code."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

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
from ircomp.plan.search import choose_plans
from ircomp.runtime.library import Compiled
from ircomp.targets import Options, Target, parse_target
from ircomp.targets.tuning import with_tuning


@dataclass(frozen=True, slots=True)
class Pass:
    name: str
    summary: str
    run: Callable[[Module, Options], Module]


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

#: Told the name of each step before it starts.
Progress = Callable[[str], None]
_OBJECTS_PER_COLLECTION = 4_000_000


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


def returned_module(result: object) -> Module:
    """What a user's pass has returned, if that is a module."""
    if not isinstance(result, Module):
        what = "None" if result is None else f"a {type(result).__name__}"
        hint = "; ircomp.parse makes one of text" if isinstance(result, str) else ""
        raise Error(f"the pass returned {what}, but it must return a Module{hint}")
    return result


def run_passes(
    module: Module, passes: Sequence[Pass], options: Options, progress: Progress | None = None
) -> Module:
    """A module that states its kernels skips the passes that would decide those again."""
    settled = passes_until("materialize-encodings") if states_kernels(module) else []
    for function in module.functions if settled and passes else ():
        check_materialized(function.body)
    for entry in passes:
        if progress:
            progress(entry.name)
        if entry not in settled:
            module = entry.run(module, options)
    return module


def in_precision(module: Module, options: Options) -> Module:
    """``module`` with the loss that the options permit, for what does not run the pipeline."""
    passes = [] if options.precision == "f32" else passes_until("lower-precision")
    return run_passes(module, passes, options)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Compiling makes many small objects and little garbage, which Python looks for often."""
    thresholds = gc.get_threshold()
    is_first = 0 < thresholds[0] < _OBJECTS_PER_COLLECTION  # Of the threads that are compiling.
    if is_first:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        if is_first:
            gc.set_threshold(*thresholds)


def options_of(
    target: str | Sequence[str], precision: str, tuning: str | os.PathLike[str] | None = None
) -> Options:
    """For one target or several, by name. ``tuning`` is a file from ``ircomp tune``."""
    targets = [parse_target(name) for name in ([target] if isinstance(target, str) else target)]
    if not targets:
        raise Error("name at least one target")
    if tuning is not None:
        targets = [with_tuning(each, os.fspath(tuning)) for each in targets]
    return Options(targets[0], tuple(targets[1:]), precision)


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
    specific = [entry for entry in passes if entry in TARGET_PASSES]
    module = run_passes(module, [p for p in passes if p not in specific], options, progress)
    generated, decided = (
        Generated(options, weights=weights or Weights(), metadata=module.metadata),
        [],
    )
    generated.on_definition = machine_code.catch_up if machine_code else None
    for variant in options.for_each_target():
        planned = run_passes(module, specific, variant, progress)
        if progress:
            progress("lower-and-emit")
        decided.append(lower_module(planned, variant))
        emit_variant(decided[-1], generated, variant, plan_branching(module, variant.target))
    return generated, [lowered for lowered in decided[0] if lowered.function.public]


def compile_in_process(module: Module, options: Options, threads: int | None = None) -> Compiled:
    with batches(_architecture(options)) as machine_code:
        return jit(generate(module, options, machine_code=machine_code)[0], threads, machine_code)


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
