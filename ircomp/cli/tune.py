"""``ircomp tune``: measure other tiles for each contraction, and keep those that are faster."""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from ircomp.backend.library import jit
from ircomp.cli import files, outputs
from ircomp.cli.compiling import calibrated, options_from
from ircomp.cli.random_inputs import first_call
from ircomp.cli.signals import stoppable
from ircomp.ir import Array, Module
from ircomp.pipeline import generate
from ircomp.plan import blocking
from ircomp.targets import Choice, Options
from ircomp.targets.target import tuning_key
from ircomp.targets.tuning import fits_path, store_calibration, tuning_text

#: A choice has to beat the cost model's by this factor, so that noise is not stored.
_MARGIN = 0.98
_SECONDS, _LEAST_RUNS = 0.3, 5
#: Candidates are several times a block, and must stay within the limits of a tuning file.
_LARGEST_BLOCK = 4096


class _Build:
    """One compilation, whose dispatches are timed."""

    def __init__(
        self,
        module: Module,
        options: Options,
        choices: Mapping[str, Choice],
        args: argparse.Namespace,
    ) -> None:
        target = replace(options.target, tuning=tuple(choices.items()))
        options = replace(options, target=target, profile=True)
        generated, (lowered,) = generate(module, options)
        self.program = jit(generated, args.threads)
        self.key_of: dict[int, str] = {}
        self.blocks: dict[str, Choice] = {}
        for counter, versions in enumerate(lowered.dispatches.values()):
            for problem, blocks in (m for launch in versions[-1].launches for m in launch.matrices):
                if problem.parallel:
                    key = self.key_of[counter] = tuning_key(problem.n, problem.k)
                    sizes = (min(size, _LARGEST_BLOCK) for size in blocks.estimates())
                    self.blocks[key] = Choice(0, *sizes)


def _compare(builds: Sequence[_Build], name: str, inputs: Sequence[Array]) -> list[Counter[str]]:
    """The best nanoseconds for each key in each build. They take turns, to see the same machine."""
    runs: list[list[list[int]]] = [[] for _ in builds]
    until = time.perf_counter() + _SECONDS
    while time.perf_counter() < until or len(runs[0]) < _LEAST_RUNS:
        for build, counters in zip(builds, runs):
            build.program.reset()
            with stoppable():
                build.program.numeric[name](*inputs)
            counters.append(build.program.counters())
    times: list[Counter[str]] = [Counter() for _ in builds]
    for build, counters, total in zip(builds, runs, times):
        for counter, key in build.key_of.items():
            total[key] += int(np.min(counters, axis=0)[counter])
    return times


def run(args: argparse.Namespace) -> int:
    fits = [fits_path(args.output)] if args.calibration and args.output.name else []
    outputs.refuse_overwriting(args, args.output, *fits)
    module = files.load_module(args)
    signature = files.choose_function(files.signatures_of(module), args.function)
    inputs = files.load_inputs(signature, args.input)
    options = calibrated(args, module, options_from(args))
    module = files.only(module, signature.name)
    usual = _Build(module, options, {}, args)
    with stoppable():
        inputs, _ = first_call(usual.program, signature.name, inputs)
    usual.program.counters()  # That call's are not to be counted.
    # Each round tries one candidate for every contraction at once.
    rounds = list(zip(*(blocking.candidate_choices(blocks) for blocks in usual.blocks.values())))
    best: dict[str, tuple[float, Choice]] = {}
    for candidates in tqdm(rounds, "tuning", unit="candidate", disable=None, leave=False):
        choices = dict(zip(usual.blocks, candidates))
        builds = [usual, _Build(module, options, choices, args)]
        before, after = _compare(builds, signature.name, inputs)
        for key, choice in choices.items():
            if 0 < after[key] < before[key] * best.get(key, (_MARGIN,))[0]:
                best[key] = after[key] / before[key], choice
    chosen = {key: choice for key, (_, choice) in best.items()}
    stored = None
    for path in fits:
        with outputs.replacing(path) as partial:
            stored = store_calibration(options, partial)
    outputs.write_text(args.output, tuning_text(options.target, chosen, stored))
    for key in usual.blocks:
        gain = f"{1 - best[key][0]:.0%} faster" if key in best else None
        print(f"N×K = {key.replace('x', '×')}:", gain or "the cost model's tiles are best")
    return 0
