"""``torch.compile(model, backend="ircomp")``. PyTorch finds it through an entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._functorch.aot_autograd import aot_module_simplified

from ircomp.cache.folder import users_folder
from ircomp.frontends.torch.composites import opening_composites
from ircomp.frontends.torch.decompositions import decomposing
from ircomp.ops.builder import require
from ircomp.pipeline import options_of
from ircomp.torch_backend.aliases import Aliases
from ircomp.torch_backend.floats import core_ops_for_floats
from ircomp.torch_backend.gradients import without_gradients, writing_in_inference_mode
from ircomp.torch_backend.runner import Runner

_OPTIONS = ("precision", "target", "cache", "frozen")

# PyTorch would otherwise run recurrent layers itself, and never show them to a backend.
torch._dynamo.config.allow_rnn = True


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """``options`` are in docs/pytorch.md. ``mode`` concerns Inductor only."""
    folder = users_folder()
    chosen: dict[str, Any] = {"cache": folder / "compiled" if folder else None}
    chosen |= options or {}
    for name in chosen:
        require(name in _OPTIONS, f"unknown option {name!r}: the options are {', '.join(_OPTIONS)}")
    cache = Path(chosen["cache"]) if chosen["cache"] else None
    frozen = bool(chosen.get("frozen"))
    compiling = options_of(chosen.get("target", "host"), chosen.get("precision", "f32"))
    # Dynamo makes a graph for each new shape, and all of them read the same weights.
    compiling = replace(compiling, shares_weights=True)

    def compiled() -> Any:
        aliases = Aliases(module, examples)
        runners = []

        def runner(graph: fx.GraphModule, _examples: Sequence[Any]) -> Runner:
            runners.append(Runner(graph, compiling, cache, frozen))
            return runners[-1]

        inputs = aliases.with_whole_storages(examples)
        with core_ops_for_floats(), opening_composites(module), decomposing() as table:
            run = aot_module_simplified(module, inputs, runner, decompositions=table)
        writes_inputs = any(made.written for made in runners)
        aliases.guard(writes_inputs)
        return writing_in_inference_mode(module, run) if writes_inputs else run

    return without_gradients(module, compiled)
