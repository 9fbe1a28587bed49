"""``ircomp fuzz``: check the compiler against the interpreter on random programs."""

from __future__ import annotations

import itertools
import random
import time
from argparse import Namespace
from pathlib import Path

import numpy as np

from ircomp.cli.outputs import unused_name, write_text
from ircomp.errors import Error

_MOST_SHRINKING_SECONDS = 30


def run(args: Namespace) -> int:
    try:
        from ircomp.testing import campaign, checks, shrinking
    except ModuleNotFoundError as error:
        raise Error(f"fuzzing needs {error.name}: pip install 'ircomp[fuzz]'") from None

    first = random.randrange(10**9) if args.seed is None else args.seed
    seconds, folder = 60 * args.minutes, Path(args.output or ".")
    deadline, failures = time.monotonic() + seconds, 0
    symptoms: set[str] = set()
    print(f"seed {first}", flush=True)
    checks.warm_up()
    for seed in itertools.count(first):
        trial = campaign.random_trial(seed)
        fault = trial.fault()
        if fault:
            failures += 1
            print(f"seed {seed} fails: {shrinking.symptom(fault)}", flush=True)
            if shrinking.symptom(fault) not in symptoms:
                symptoms.add(shrinking.symptom(fault))
                trial, fault = campaign.shrunk(trial, fault, min(seconds, _MOST_SHRINKING_SECONDS))
            folder.mkdir(parents=True, exist_ok=True)
            path = unused_name(folder, f"fuzz-{seed}", ".ir")
            report = f"{fault}\n{trial.target}\nthreads: {trial.threads}\nalso for: {trial.foreign}"
            report += f"\nprecision: {trial.precision}\n{trial.case.calls_text()}"
            notes = "".join(f"// {line}\n" for line in report.splitlines())
            write_text(path, f"{notes}{trial.case.module}")
            for number, array in enumerate(trial.case.arguments):
                np.save(path.with_suffix(f".{number}.npy"), array)
            for call, (arguments, _) in enumerate(trial.case.later, 1):
                if arguments:
                    np.savez(path.with_suffix(f".call{call}.npz"), *arguments)
            print(f"wrote {path}", flush=True)
        if time.monotonic() >= deadline:
            break
    print(f"tried {seed - first + 1} programs, of which {failures} failed")
    return 1 if failures else 0
