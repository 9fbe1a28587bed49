"""Cases from ONNX files as the Hugging Face hub has them, with dynamic sizes and old opsets.

    python bench/hub_cases.py OUTDIR

Expected values come from ONNX Runtime with its graph optimizations off.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from export_models import bert_case, random_tokens
from huggingface_hub import hf_hub_download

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
    for name, (repository, file, inputs, tolerance) in CASES.items():
        out = Path(sys.argv[1], name)
        out.mkdir(parents=True, exist_ok=True)
        (out / "model.onnx").unlink(missing_ok=True)
        (out / "model.onnx").symlink_to(hf_hub_download(repository, file))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        runner = onnxruntime.InferenceSession(out / "model.onnx", options)
        for index, argument in enumerate(runner.get_inputs()):
            np.save(out / f"input_{index}.npy", inputs[argument.name])
        (expected,) = runner.run(None, inputs)
        np.save(out / "expected_0.npy", expected)
        settings = {"function": "main", "rtol": 0.0, "atol": tolerance * float(abs(expected).max())}
        (out / "case.json").write_text(json.dumps(settings) + "\n")


if __name__ == "__main__":
    main()
