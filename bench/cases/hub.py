"""Cases from ONNX files as the Hugging Face hub has them, with dynamic sizes and old opsets.

    python bench cases hub OUTDIR

Expected values come from ONNX Runtime with its graph optimizations off.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from cases import by_onnxruntime, write_model_case
from cases.models import bert_case, random_tokens

MINILM = "Xenova/all-MiniLM-L6-v2"
SPEECH = {
    "input": random_tokens(100, 1, 40),
    "input_lengths": np.int64([40]),
    "scales": np.float32([0, 1, 0]),  # No noise, so that its random ops do not matter.
}
# Name: repository, file, arguments, and the tolerance relative to the largest expected value.
CASES = {
    "minilm-short": (MINILM, "onnx/model.onnx", bert_case(1, 12), 1e-4),
    "minilm-quantized-short": (MINILM, "onnx/model_quantized.onnx", bert_case(1, 12), 6e-2),
    "minilm-quantized": (MINILM, "onnx/model_quantized.onnx", bert_case(1, 128), 6e-2),
    "piper": (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        SPEECH,
        2e-3,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outdir", type=Path)
    outdir = parser.parse_args().outdir
    for name, (repository, file, inputs, tolerance) in CASES.items():
        out = outdir / name
        out.mkdir(parents=True, exist_ok=True)
        (out / "model.onnx").unlink(missing_ok=True)
        (out / "model.onnx").symlink_to(hf_hub_download(repository, file))
        (expected,) = by_onnxruntime(out / "model.onnx", inputs)
        ports = onnx.load(out / "model.onnx").graph.input
        ordered = [inputs[port.name] for port in ports if port.name in inputs]
        write_model_case(out, ordered, expected, tolerance)


if __name__ == "__main__":
    main()
