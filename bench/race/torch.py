"""Time torch.compile's backend "ircomp" beside eager PyTorch and Inductor with freezing.

The models have their published widths and random weights, so nothing is downloaded. It needs
transformers, and a C++ compiler for Inductor. All caches start empty, and each compiler is warmed
up on a small model first, so a first call pays for its own model only.
"""

import os
import resource
import tempfile
import time
from statistics import geometric_mean

import torch
import torch._inductor.config
from torch import nn

from cases.zoo import built
from common import best_times, hardware, print_head, print_row, race_parser

TOKENS = 32


def tokens(*names: str) -> dict:
    return {name: torch.randint(3, 2000, (1, TOKENS)) for name in names}


def bert():
    """MiniLM-L6."""
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    return built("bert", num_hidden_layers=6, **sizes), tokens("input_ids")


def smollm2():
    """SmolLM2-135M, a Llama, with 6 of its 30 layers."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    rest = {"num_hidden_layers": 6, "tie_word_embeddings": True, "use_cache": False}
    return built("llama", "AutoModelForCausalLM", **sizes, **heads, **rest), tokens("input_ids")


def t5():
    """T5-small, with 3 of the 6 layers on each side."""
    return built("t5", num_layers=3, use_cache=False), tokens("input_ids", "decoder_input_ids")


def dinov2():
    """DINOv2-small, with 6 of its 12 layers."""
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14, "image_size": 518}
    model = built("dinov2", num_hidden_layers=6, **sizes)
    return model, {"pixel_values": torch.randn(1, 3, 112, 112)}


def lstm():
    return nn.LSTM(128, 256, 2, bidirectional=True), {"input": torch.randn(TOKENS, 1, 128)}


MODELS = {make.__name__: make for make in (bert, smollm2, t5, dinov2, lstm)}


def cpu_seconds() -> float:
    """With that of the C++ compiler."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(model: nn.Module, inputs: dict, rounds: int) -> tuple[dict, dict]:
    """Each engine's best time, and the wall and CPU time of each compiler's first call."""
    torch.compiler.reset()
    calls, first = {"eager": lambda: model(**inputs)[0]}, {}
    expected = calls["eager"]()
    # Dynamo remembers for each function that it gave up, so each compiler has one of its own.
    functions = {"inductor": lambda: model(**inputs)[0], "ircomp": lambda: model(**inputs)[0]}
    for backend, function in functions.items():
        # Each is traced as its users would have it: for Inductor, Dynamo leaves an LSTM to eager.
        with (
            torch._inductor.config.patch(freezing=backend == "inductor"),
            torch._dynamo.config.patch(allow_rnn=backend == "ircomp"),
        ):
            calls[backend] = torch.compile(function, backend=backend, fullgraph=backend == "ircomp")
            wall, cpu = time.perf_counter(), cpu_seconds()
            found = calls[backend]()
            first[backend] = time.perf_counter() - wall, cpu_seconds() - cpu
        torch.testing.assert_close(found, expected, rtol=0, atol=3e-4 * expected.abs().max())
    with torch.compiler.set_stance("fail_on_recompile"):
        return best_times(calls, rounds, seconds=0.3), first


def main() -> None:
    parser = race_parser(__doc__, rounds=8)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(f"{hardware()}; {args.threads} threads, PyTorch {torch.__version__}\n")
    print_head("model", "eager, ms", "Inductor", "ircomp", "first call, s: Inductor", "ircomp")
    speedups = {"eager": [], "inductor": []}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["XDG_CACHE_HOME"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        small = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
        measure(small.eval(), {"input": torch.randn(2, 8)}, rounds=0)
        for name in args.models or MODELS:
            torch.manual_seed(0)
            model, inputs = MODELS[name]()
            best, first = measure(model.eval(), inputs, args.rounds)
            cells = [f"{seconds * 1e3:.2f}" for seconds in best.values()]
            cells += [f"{wall:.1f} ({cpu:.1f} of CPU)" for wall, cpu in first.values()]
            print_row(name, *cells)
            for peer, ratios in speedups.items():
                ratios.append(best[peer] / best["ircomp"])
    for peer, ratios in speedups.items():
        print(f"\nIn geometric mean, {geometric_mean(ratios):.2f} times as fast as {peer}.")
