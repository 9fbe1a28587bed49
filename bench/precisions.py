"""A decoder's error, size and speed at each precision, beside llama.cpp's formats.

    python bench precisions FOLDER [VARIANT ...] [--threads N] [--rounds N] [--reuse]

FOLDER is from `decode export`. A variant is a precision, that with +calibration, max-error=E, or
one of llama.cpp's types. The samples are 2,048 tokens of other prose than is scored.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import decode
import numpy as np

import ircomp

VARIANTS = "int8 int4 int4+calibration max-error=0.12 IQ4_NL Q4_K_M".split()
PHASES = ("prompt", "decode", "decode_late")


def samples(folder: Path) -> list[dict[str, np.ndarray]]:
    from transformers import AutoTokenizer

    others = (text for name, text in topics.items() if name not in ("execmodel", "naming"))
    prose = " ".join(" ".join(text.split())[:700] for text in others)
    tokenizer = AutoTokenizer.from_pretrained((folder / "repository.txt").read_text())
    rows = np.reshape(tokenizer(prose).input_ids[:2048], (8, 256))
    return [decode.arguments(tokens, 0) for tokens in rows]


def engine(variant: str, args: argparse.Namespace) -> decode.Engine:
    if variant.isupper():
        return decode.build_llama(argparse.Namespace(**vars(args), format=variant))
    library = args.folder / f"ircomp-{variant}.so"
    if not (args.reuse and library.exists()):
        bound = variant.partition("=")[2]
        ircomp.build(
            args.folder / "model.onnx",
            library,
            state={"past_key_values.*": "present.*"},
            precision="int4" if bound else variant.removesuffix("+calibration"),
            calibration=samples(args.folder) if bound or "+" in variant else None,
            max_error=float(bound) if bound else None,
        )
    return decode.loaded(library, args.threads)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--reuse", action="store_true", help="keep the libraries of an earlier run")
    args = parser.parse_args()
    tokens, expected = (np.load(args.folder / f"{name}.npy") for name in ("tokens", "logits"))
    engines = {variant: engine(variant, args) for variant in args.variants}
    rounds = [{x: decode.rates(engines[x], tokens) for x in engines} for _ in range(args.rounds)]
    print("| | kl | MiB | prompt | decode | decode after 1,024 |\n| --- |" + " --: |" * 5)
    for variant, one in engines.items():
        kl, size = decode.divergence(one, tokens, expected), one.file.stat().st_size / 2**20
        rates = (f"{max(each[variant][phase] for each in rounds):.0f}" for phase in PHASES)
        print(f"| {variant} | {kl:.4f} | {size:.1f} | {' | '.join(rates)} |")


if __name__ == "__main__":
    main()
