"""Time a language model in ircomp, llama.cpp and ONNX Runtime, and measure its error.

CASE comes from `cases decoders`, or is a Llama from `cases large`. An ENGINE is one of these:

  SOURCE:PRECISION   ircomp. SOURCE is `onnx`, `checkpoint`, or a GGUF type such as Q4_K_M
  onnx:P+calibration, onnx:max-error=E
                     ircomp, calibrated on 2,048 tokens of other prose than is scored
  llama.cpp:TYPE     llama.cpp, on the GGUF file of that type, which it quantizes from f32.gguf
  ort                ONNX Runtime, in f32

Speeds are tokens a second: for a prompt, for single tokens after it, and for single tokens late in
the text. `kl` is the mean Kullback-Leibler divergence from PyTorch over 128 positions.

--first-token gives instead the seconds from the start of a process to the first byte that it
prints, for `ircomp generate` and for llama-cpp-python. Both get the same text, to which ircomp adds
the chat template. A first run of each, which fills ircomp's cache and the system's, does not count.
"""

import argparse
import ctypes
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ircomp
from cases.decoders import SCORED, STATE, UNSCORED, arguments, calibration_samples
from common import IRCOMP, PAUSE, hardware, ort_session, print_head, print_row, race_parser

QUESTION = (
    "You are a helpful assistant who answers in plain words, and briefly.\n"
    "Question: Why is the sky blue by day, and red in the evening?\nAnswer:"
)
LLAMA_FIRST_TOKEN = """
import sys
from llama_cpp import Llama

file, prompt, threads = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = Llama(file, n_ctx=2048, n_threads=threads, n_threads_batch=threads, verbose=False)
token = next(model.generate(model.tokenize(prompt.encode()), temp=0))
print(model.detokenize([token]), flush=True)
"""


@dataclass
class Engine:
    #: From new tokens and how many came before, to the last logits.
    step: Callable[[np.ndarray, int], np.ndarray]
    reset: Callable[[], Any]
    file: Path


def gguf_file(case: Path, kind: str) -> Path:
    file = case / f"{kind}.gguf"
    if not file.exists():
        import llama_cpp as llama

        options = llama.llama_model_quantize_default_params()
        options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        llama.llama_model_quantize(bytes(case / "f32.gguf"), bytes(file), ctypes.byref(options))
    return file


def source_named(name: str, case: Path) -> Path | str:
    if name == "onnx":
        return case / "model.onnx"
    if name != "checkpoint":
        return gguf_file(case, name)
    return (
        case if (case / "config.json").exists() else f"hf:{(case / 'repository.txt').read_text()}"
    )


def build_library(source: Path | str, library: Path, precision: str = "f32") -> None:
    options: dict[str, Any] = {"precision": precision.removesuffix("+calibration")}
    if precision.startswith("max-error="):
        options = {"precision": "int4", "max_error": float(precision.partition("=")[2])}
    if options["precision"] != precision:
        options["calibration"] = calibration_samples(Path(source).parent)
    if Path(source).suffix == ".onnx":
        options["state"] = dict([STATE.split("=")])
    ircomp.build(source, library, **options)


def load_library(library: Path, threads: int) -> Engine:
    context = ircomp.load(library, threads=threads)
    takes_only_tokens = len(context.signatures["main"].arguments) == 1

    def step(tokens: np.ndarray, before: int) -> np.ndarray:
        given = {"input_ids": tokens[None]} if takes_only_tokens else arguments(tokens, before)
        return context["main"](**given)[0, -1]

    return Engine(step, context.reset, library)


def load_ort(case: Path, threads: int) -> Engine:
    runner = ort_session(case / "model.onnx", threads)
    empty = {
        arg.name: np.zeros((1, arg.shape[1], 0, arg.shape[3]), np.float32)
        for arg in runner.get_inputs()[3:]
    }
    past = dict(empty)

    def step(tokens: np.ndarray, before: int) -> np.ndarray:
        logits, *present = runner.run(None, arguments(tokens, before) | past)
        past.update(zip(empty, present, strict=True))
        return logits[0, -1]

    return Engine(step, lambda: past.update(empty), case / "model.onnx.data")


def load_llama(file: Path, threads: int) -> Engine:
    import llama_cpp as llama

    model = llama.Llama(
        str(file), n_ctx=2048, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def step(tokens: np.ndarray, before: int) -> np.ndarray:
        model.eval(tokens.tolist())
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))

    return Engine(step, model.reset, file)


def engine_named(name: str, args: argparse.Namespace) -> Engine:
    kind, _, variant = name.partition(":")
    if kind == "ort":
        return load_ort(args.case, args.threads)
    if kind == "llama.cpp":
        return load_llama(gguf_file(args.case, variant), args.threads)
    library = args.case / f"{kind}-{variant}.so"
    if not (args.reuse and library.exists()):
        build_library(source_named(kind, args.case), library, variant)
    return load_library(library, args.threads)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype("f8") - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def divergence(engine: Engine, tokens: np.ndarray, expected: np.ndarray) -> float:
    engine.reset()
    found = [log_softmax(engine.step(tokens[:UNSCORED], 0))]
    for at in range(UNSCORED, UNSCORED + SCORED - 1):
        found.append(log_softmax(engine.step(tokens[at : at + 1], at)))
    pairs = zip(map(log_softmax, expected), found, strict=True)
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))


def rates(engine: Engine, tokens: np.ndarray, args: argparse.Namespace) -> list[float]:
    """Of the prompt, of the steps after it, and of the late steps, if any."""

    def rate(start: int, count: int) -> float:
        began = time.perf_counter()
        logits = engine.step(tokens[start : start + count], start)
        seconds = time.perf_counter() - began
        if not np.isfinite(logits).all():
            sys.exit(f"{engine.file}: the logits are not finite")
        return count / seconds

    def singly(start: int) -> float:
        return float(np.median([rate(at, 1) for at in range(start, start + args.steps)]))

    time.sleep(PAUSE)
    engine.reset()
    found = [rate(0, args.prompt), singly(args.prompt)]
    if args.late:
        seen = args.prompt + args.steps
        rate(seen, args.late - seen)
        found.append(singly(args.late))
    return found


def race_tokens(tokens: np.ndarray, args: argparse.Namespace) -> None:
    engines = {name: engine_named(name, args) for name in args.engines}
    rounds = [[rates(each, tokens, args) for each in engines.values()] for _ in range(args.rounds)]
    logits = args.case / "logits.npy"
    late = [f"after {args.late:,}"] if args.late else []
    print_head("engine", "kl", "MiB", "prompt", "decode", *late)
    for (name, engine), best in zip(engines.items(), np.max(rounds, axis=0)):
        kl = f"{divergence(engine, tokens, np.load(logits)):.4f}" if logits.exists() else ""
        size = f"{engine.file.stat().st_size / 2**20:.1f}"
        print_row(name, kl, size, *(f"{rate:.1f}" for rate in best))


def seconds_to_first_byte(name: str, args: argparse.Namespace) -> float:
    kind, _, variant = name.partition(":")
    if kind == "llama.cpp":
        command = [sys.executable, "-c", LLAMA_FIRST_TOKEN, gguf_file(args.case, variant), QUESTION]
    else:
        flags = ["--precision", variant, "--max-tokens", "1", "--threads"]
        command = [*IRCOMP, "generate", source_named(kind, args.case), QUESTION, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    began = time.perf_counter()
    with subprocess.Popen([*command, str(args.threads)], **pipes) as child:
        first = child.stdout.read(1)
        seconds = time.perf_counter() - began
        complaint = child.communicate()[1]
    if child.returncode or not first:
        sys.exit(complaint.decode())
    return seconds


def race_first_token(args: argparse.Namespace) -> None:
    _, *rounds = (
        [seconds_to_first_byte(name, args) for name in args.engines] for _ in range(1 + args.rounds)
    )
    print_head("engine", "first token, s")
    for name, seconds in zip(args.engines, np.min(rounds, axis=0)):
        print_row(name, f"{seconds:.3f}")


def main() -> None:
    parser = race_parser(__doc__, rounds=3)
    parser.add_argument("case", type=Path, metavar="CASE")
    parser.add_argument("engines", nargs="+", metavar="ENGINE")
    parser.add_argument("--prompt", type=int, default=128, help="its tokens")
    parser.add_argument("--steps", type=int, default=32, help="the single tokens that are timed")
    parser.add_argument("--late", type=int, default=1024, help="where late steps start; 0 for none")
    parser.add_argument("--reuse", action="store_true", help="keep the libraries of an earlier run")
    parser.add_argument("--first-token", action="store_true")
    args = parser.parse_args()
    if any(":" not in name and name != "ort" for name in args.engines):
        parser.error("an engine is SOURCE:PRECISION, llama.cpp:TYPE or ort")
    tokens = np.load(args.case / "tokens.npy")
    args.late = min(args.late, len(tokens) - args.steps)
    if args.late and args.late <= args.prompt + args.steps:
        parser.error("--late has to come after the prompt and the steps")
    print(f"{hardware()}; {args.threads} threads\n", flush=True)
    if args.first_token:
        race_first_token(args)
    else:
        race_tokens(tokens, args)
