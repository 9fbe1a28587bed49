"""The one list of passes, and the way from a module to generated code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ircomp.backend.emit.host import CompiledFunction, compile_function
from ircomp.backend.emit.unit import Unit
from ircomp.backend.generated import Generated, Options
from ircomp.errors import Error
from ircomp.ir import Module
from ircomp.passes.buffers import assign_buffers
from ircomp.passes.constants import evaluate_constants
from ircomp.passes.dispatches import clone_producers, form_dispatches, sink_packs
from ircomp.passes.encodings import propagate_encodings, set_encoding
from ircomp.passes.expose import expose_contractions
from ircomp.passes.fuse_elementwise import fuse_elementwise
from ircomp.passes.hoist import fuse_encodings, hoist_encodings
from ircomp.passes.materialize import materialize_encodings
from ircomp.passes.narrow import narrow_contractions
from ircomp.passes.normalize import normalize
from ircomp.passes.tile_and_fuse import apply_plans
from ircomp.plan.cost import Machine, choose_plans
from ircomp.targets import Target


@dataclass(frozen=True, slots=True)
class Pass:
    name: str
    summary: str
    run: Callable[[Module, Target], Module]


def _anywhere(run: Callable[[Module], Module]) -> Callable[[Module, Target], Module]:
    return lambda module, target: run(module)


#: The IR after these is the same for every target.
PORTABLE_PASSES = [
    Pass(
        "normalize", "inline calls, fold scalars and sizes, merge equal ops", _anywhere(normalize)
    ),
    Pass(
        "fuse-elementwise",
        "merge elementwise ops into their consumers",
        _anywhere(fuse_elementwise),
    ),
    Pass(
        "expose-contractions",
        "split off the factors that a sum computes",
        _anywhere(expose_contractions),
    ),
    Pass(
        "narrow-contractions",
        "multiply integers at the width of their ranges",
        _anywhere(narrow_contractions),
    ),
    Pass("form-dispatches", "group ops into flow.dispatch.region", _anywhere(form_dispatches)),
    Pass("clone-producers", "copy cheap producers into each dispatch", _anywhere(clone_producers)),
    Pass("set-encoding", "mark the operands of contractions", _anywhere(set_encoding)),
    Pass(
        "propagate-encodings",
        "move encodings through producers and consumers",
        _anywhere(propagate_encodings),
    ),
    Pass("hoist-encodings", "move encodings out of dispatches", _anywhere(hoist_encodings)),
    Pass(
        "fuse-encodings",
        "put each encoding into its producer's dispatch",
        _anywhere(fuse_encodings),
    ),
]
TARGET_PASSES = [
    Pass(
        "materialize-encodings",
        "resolve encodings to pack, mmt4d and unpack",
        materialize_encodings,
    ),
    Pass(
        "evaluate-constants",
        "pack weights, and fold all else that is constant",
        _anywhere(evaluate_constants),
    ),
    Pass("sink-packs", "move a pack that is read once into its reader", _anywhere(sink_packs)),
    Pass("plan-memory", "give each tensor a buffer, by liveness", _anywhere(assign_buffers)),
]
PASSES = [*PORTABLE_PASSES, *TARGET_PASSES]


def tile_and_fuse(tile: Sequence[int] | None = None) -> Pass:
    """Without ``tile``, the cost model chooses one for each group."""
    return Pass(
        "tile-and-fuse",
        "tile each group's last op with scf.for, and compute its producers in the loops",
        lambda module, target: apply_plans(module, choose_plans(module, Machine.of(target), tile)),
    )


#: Passes that the default pipeline does not run.
OTHER_PASSES = [tile_and_fuse()]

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


def stages(module: Module, passes: Sequence[Pass], target: Target) -> Iterator[tuple[Pass, Module]]:
    """Each pass with the module after it."""
    for entry in passes:
        module = entry.run(module, target)
        yield entry, module


def run_passes(
    module: Module, passes: Sequence[Pass], target: Target, progress: Progress | None = None
) -> Module:
    for entry in passes:
        if progress:
            progress(entry.name)
        module = entry.run(module, target)
    return module


def generate(
    module: Module,
    targets: Sequence[Target],
    options: Options | None = None,
    progress: Progress | None = None,
    skip: Sequence[str] = (),
) -> tuple[Generated, list[CompiledFunction]]:
    """Code with a variant for each target, and what was decided for the first.

    ``skip`` names passes to leave out, so that benchmarks can show what they are worth.
    """
    for target in targets:
        if target.arch == "gpu":
            raise Error(
                f"ircomp emits CPU code only: the layouts of {target.name} are for `ircomp opt`"
            )
    if len({target.arch for target in targets}) > 1:
        raise Error("the targets of one library must share an architecture")
    portable, specific = (
        [p for p in passes if p.name not in skip] for passes in (PORTABLE_PASSES, TARGET_PASSES)
    )
    encoded = run_passes(module, portable, targets[0], progress)
    generated, reports = Generated(options or Options()), []
    for target in targets:
        lowered, unit = run_passes(encoded, specific, target, progress), Unit(generated, target)
        if progress:
            progress("generate-code")
        reports.append([compile_function(function, unit) for function in lowered.functions])
    return generated, reports[0]
