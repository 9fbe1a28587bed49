"""How long the fuzzer takes to catch faults that are planted in a copy of the package."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

#: What goes wrong, the right text and the wrong one.
FAULTS = [
    ("padding along K is not masked",
     "result[number] = self._masked(stored, axes)", "pass"),
    ("a fused producer's permutation is not inverted",
     "generic_of(value.owner).maps[-1].inverse().after(map)",
     "generic_of(value.owner).maps[-1].after(map)"),
    ("a pad reads one element too far",
     "bounds += [n - 1 - i for", "bounds += [n - i for"),
    ("the last vector of a sum is not masked",
     "new = self.code.select(values.mask.operand, new, values.node(variable).operand)", "pass"),
    ("the last vector of a load is not masked",
     "self._active(load.guard, self.mask)", "self._active(load.guard, None)"),
    ("the kernel forgets earlier blocks of K",
     '"icmp ne", ARGS.accumulate, 0', '"icmp sgt", ARGS.accumulate, 1'),
    ("the last task is dropped",
     "derived(index.ceildiv(outer.high, chunk))", "derived(index.maximum(outer.high // chunk, 1))"),
    ("a buffer is freed before its last use",
     "last_use[v] == n", "last_use[v] <= n + 1"),
    ("an unsigned factor is sign-extended",
     'name == "arith.extui"', "False"),
    ("a gather's index is clamped one too high",
     "node, Position(node.type, extent - 1)", "node, Position(node.type, extent)"),
]  # fmt: skip

SEARCH = """
import itertools, sys
from ircomp.testing import campaign, checks, shrinking
checks.warm_up()
for seed in itertools.count(int(sys.argv[1])):
    if fault := campaign.random_trial(seed).fault():
        print(seed, shrinking.symptom(fault))
        break
"""


def search(right: str, wrong: str, seed: int, minutes: float) -> str:
    """The first seed that fails and its symptom, or the empty string."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(shutil.copytree(ROOT / "ircomp", Path(folder, "ircomp")))
        shutil.copytree(ROOT / "grammar", package / "grammar")
        files = [file for file in package.rglob("*.py") if right in file.read_text()]
        if len(files) != 1:
            sys.exit(f"the package no longer has this text in exactly one file: {right}")
        files[0].write_text(files[0].read_text().replace(right, wrong))
        command = [sys.executable, "-c", SEARCH, str(seed)]
        try:
            return subprocess.check_output(command, cwd=folder, text=True, timeout=60 * minutes)
        except subprocess.TimeoutExpired:
            return ""


def main() -> int:
    from ircomp.testing.campaign import random_trial

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, default=range(len(FAULTS)))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=5, help="the limit for each fault")
    args, survivors = parser.parse_args(), 0
    for number in args.numbers:
        name, *edit = FAULTS[number]
        start = time.monotonic()
        seed, _, symptom = search(*edit, args.seed, args.minutes).strip().partition(" ")
        seconds = time.monotonic() - start
        if seed and random_trial(int(seed)).fault():
            sys.exit(f"seed {seed} fails without a planted fault")
        outcome = f"program {int(seed) - args.seed + 1}: {symptom[:60]}" if seed else "SURVIVED"
        print(f"{number} {name:48} {seconds:4.0f} s  {outcome}", flush=True)
        survivors += not seed
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
