"""Pretrained models from the Hugging Face hub, with the results of their own frameworks.

The ``hub-*`` names are ONNX files as the hub has them, with dynamic sizes and old opsets. The
others are exported to MLIR text through IREE, and most of them to ONNX as well. The ``*-params``
names keep their weights in model.irpa or model.safetensors, and the ``*-dynamic`` names get a
second case of another shape in ``case2/``.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cases import by_onnxruntime, write_model_case

if TYPE_CHECKING:
    import torch

Array: TypeAlias = NDArray[Any]
Case: TypeAlias = dict[str, Array]  # The arguments of one call by name, in order.

MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_VOCABULARY = 30522


def run_tool(module: str, *arguments: str | Path) -> None:
    """Run one of IREE's tools from this interpreter's environment."""
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True)


def lower_to_linalg(source: Path, out: Path) -> None:
    """Lower torch-dialect or StableHLO text to ``out/model.mlir``, without HAL wrappers."""
    run_tool(
        "iree.compiler.tools.scripts.iree_compile",
        source,
        "--compile-to=input",
        "--iree-torch-emit-async-entry-points=false",
        "--mlir-disable-threading",
        "-o",
        out / "model.mlir",
    )


def save_cases(
    out: Path, cases: Sequence[Case], reference: Callable[[Case], Array], tolerance: float = 1e-4
) -> None:
    """Write the first case into ``out`` and later ones into ``out/case2`` and so on.

    ``tolerance`` is relative to the largest expected value.
    """
    for number, inputs in enumerate(cases, start=1):
        folder = out if number == 1 else out / f"case{number}"
        write_model_case(folder, inputs.values(), reference(inputs), tolerance)
        if folder != out and not (folder / "model.mlir").is_symlink():
            (folder / "model.mlir").symlink_to("../model.mlir")


def random_floats(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def random_tokens(vocabulary: int, batch: int, length: int) -> Array:
    return np.random.default_rng(0).integers(vocabulary, size=(batch, length), dtype=np.int64)


def bert_case(batch: int, length: int) -> Case:
    """Random tokens; the last row ends in padding."""
    ids = random_tokens(MINILM_VOCABULARY, batch, length)
    mask = np.ones_like(ids)
    mask[-1, length * 3 // 4 :] = 0
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def bert_cases(dynamic: bool) -> list[Case]:
    return [bert_case(2, 37), bert_case(1, 128)] if dynamic else [bert_case(1, 128)]


def export_minilm_onnx(
    out: Path, scratch: Path, *, int8: bool = False, dynamic: bool = False, params: bool = False
) -> None:
    """ONNX -> iree-import-onnx -> linalg."""
    import onnx
    from huggingface_hub import hf_hub_download
    from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

    filename = "onnx/model_quantized.onnx" if int8 else "onnx/model.onnx"
    model = onnx.load(hf_hub_download(MINILM, filename))
    model.graph.name = "main"  # Becomes the function's name.
    if not dynamic:
        make_dim_param_fixed(model.graph, "batch_size", 1)
        make_dim_param_fixed(model.graph, "sequence_length", 128)
    onnx_path = out / "model.onnx"
    onnx.save(model, onnx_path)

    imported = scratch / "torch.mlir"
    # The file is opset 11, whose Unsqueeze IREE cannot lower.
    flags: list[str | Path] = ["--opset-version=17"]
    if params:
        flags += ["--externalize-params", "--save-params-to", out / "model.irpa"]
    run_tool("iree.compiler.tools.import_onnx", onnx_path, *flags, "-o", imported)
    lower_to_linalg(imported, out)

    # Dynamic quantization turns a rounding difference into a whole step.
    tolerance = 6e-2 if int8 else 1e-4
    save_cases(out, bert_cases(dynamic), lambda case: by_onnxruntime(onnx_path, case)[0], tolerance)


def rewrite_mask_conjunctions(program: torch.export.ExportedProgram) -> None:
    """Respell the ``&`` in transformers' attention masks, which IREE cannot lower.

    A mask starts as a scalar ``new_ones(())``, which also fails, so ``true & x`` becomes ``x``.
    """
    import torch

    aten = torch.ops.aten
    for node in program.graph.find_nodes(op="call_function", target=aten.__and__.Tensor):
        left, right = node.args
        if left.target == aten.new_ones.default and not left.args[1]:
            node.replace_all_uses_with(right)
        node.target = aten.bitwise_and.Tensor
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def save_named_parameters(out: Path, module: torch.nn.Module) -> None:
    """Write the weights under the names the text uses, which for tied weights is one of several."""
    from safetensors.torch import save_file

    names = re.findall(r'parameter\.named<"model"::"([^"]+)">', (out / "model.mlir").read_text())
    weights = module.state_dict()
    save_file({name: weights[name].contiguous() for name in names}, out / "model.safetensors")


def export_torch(
    out: Path,
    scratch: Path,
    model: torch.nn.Module,
    cases: Sequence[Case],
    *,
    dynamic: bool = False,
    params: bool = False,
) -> None:
    """PyTorch -> iree-turbine -> linalg. Keeps the first output of a transformers model."""
    import torch
    from iree.turbine import aot

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            result: torch.Tensor = self.model(**dict(zip(cases[0], inputs, strict=True)))[0]
            return result

    module = FirstOutput().eval().requires_grad_(False)
    save_cases(out, cases, lambda case: module(*map(torch.from_numpy, case.values())).numpy())

    example = tuple(map(torch.from_numpy, cases[0].values()))
    if not (dynamic or params):
        torch.onnx.export(module, example, out / "model.onnx", verbose=False)
    shapes = None
    if dynamic:
        axes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)}
        shapes = {"inputs": tuple(axes for _ in example)}
    if params:
        aot.externalize_module_parameters(module)
    program = torch.export.export(module, example, dynamic_shapes=shapes, strict=False)
    rewrite_mask_conjunctions(program)
    program = program.run_decompositions(aot.current_aot_decompositions())
    imported = scratch / "torch.mlir"
    aot.export(program, import_symbolic_shape_expressions=dynamic).save_mlir(imported)
    lower_to_linalg(imported, out)
    if params:
        save_named_parameters(out, module)


def load_pretrained(auto_class: str, repository: str, **options: object) -> Any:
    import transformers

    loader = getattr(transformers, auto_class)
    return loader.from_pretrained(repository, dtype="float32", **options)


def export_minilm_torch_dynamic(out: Path, scratch: Path) -> None:
    model = load_pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    export_torch(out, scratch, model, bert_cases(dynamic=True), dynamic=True)


def export_language_model(
    out: Path, scratch: Path, *, repository: str, length: int, params: bool = False
) -> None:
    model = load_pretrained("AutoModelForCausalLM", repository, use_cache=False)
    tokens = random_tokens(model.config.vocab_size, 1, length)
    # Without a mask, transformers looks for packed sequences with aten.diff, which IREE lacks.
    case = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    export_torch(out, scratch, model, [case], params=params)


def export_image_classifier(out: Path, scratch: Path, *, repository: str) -> None:
    model = load_pretrained("AutoModelForImageClassification", repository)
    export_torch(out, scratch, model, [{"pixel_values": random_floats(1, 3, 224, 224)}])


def export_speech_encoder(out: Path, scratch: Path) -> None:
    model = load_pretrained("AutoModel", "openai/whisper-tiny").encoder
    export_torch(out, scratch, model, [{"input_features": random_floats(1, 80, 3000)}])


def export_wav2vec2(out: Path, scratch: Path) -> None:
    """Two seconds of sound. The weight norm is folded first, since IREE cannot lower it."""
    from torch.nn.utils.parametrize import remove_parametrizations

    model = load_pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h")
    remove_parametrizations(model.wav2vec2.encoder.pos_conv_embed.conv, "weight")
    export_torch(out, scratch, model, [{"input_values": random_floats(1, 32000)}])


def export_jax_block(out: Path, scratch: Path) -> None:
    """JAX -> StableHLO -> linalg: one causal transformer block with random weights."""
    import jax
    import jax.numpy as jnp

    batch, length, heads, width = 2, 32, 4, 64
    rng = np.random.default_rng(1)
    w_qkv, w_out, w_up, w_down = (
        rng.standard_normal(shape, dtype=np.float32) / np.float32(shape[0] ** 0.5)
        for shape in [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    )

    def block(x: jax.Array) -> jax.Array:
        qkv = (jax.nn.standardize(x) @ w_qkv).reshape(batch, length, 3 * heads, -1)
        q, k, v = jnp.split(qkv, 3, axis=2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w_out
        return x + jax.nn.gelu(jax.nn.standardize(x) @ w_up) @ w_down

    example = random_floats(batch, length, width)
    imported = scratch / "stablehlo.mlir"
    imported.write_text(jax.jit(block).lower(example).as_text())
    lower_to_linalg(imported, out)
    save_cases(out, [{"x": example}], lambda case: np.asarray(jax.jit(block)(**case)))


def link_hub_file(
    repository: str, file: str, inputs: Case, tolerance: float, out: Path, scratch: Path
) -> None:
    import onnx
    from huggingface_hub import hf_hub_download

    model = out / "model.onnx"
    model.unlink(missing_ok=True)
    model.symlink_to(hf_hub_download(repository, file))
    ordered = {x.name: inputs[x.name] for x in onnx.load(model).graph.input if x.name in inputs}
    save_cases(out, [ordered], lambda case: by_onnxruntime(model, case)[0], tolerance)


PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = {
    "input": random_tokens(100, 1, 40),
    "input_lengths": np.int64([40]),
    "scales": np.float32([0, 1, 0]),  # No noise, so that its random ops do not matter.
}
quantized_minilm = partial(link_hub_file, MINILM, "onnx/model_quantized.onnx")
distilgpt2 = partial(export_language_model, repository="distilbert/distilgpt2", length=64)

NAMES: dict[str, Callable[[Path, Path], None]] = {
    "hub-minilm-short": partial(link_hub_file, MINILM, "onnx/model.onnx", bert_case(1, 12), 1e-4),
    "hub-minilm-quantized-short": partial(quantized_minilm, bert_case(1, 12), 6e-2),
    "hub-minilm-quantized": partial(quantized_minilm, bert_case(1, 128), 6e-2),
    "hub-piper": partial(link_hub_file, *PIPER, PHONEMES, 2e-3),
    "minilm": export_minilm_onnx,
    "minilm-dynamic": partial(export_minilm_onnx, dynamic=True),
    "minilm-int8": partial(export_minilm_onnx, int8=True),
    "minilm-params": partial(export_minilm_onnx, params=True),
    "minilm-torch-dynamic": export_minilm_torch_dynamic,
    "distilgpt2": distilgpt2,
    "distilgpt2-params": partial(distilgpt2, params=True),
    "resnet50": partial(export_image_classifier, repository="microsoft/resnet-50"),
    "smollm2": partial(
        export_language_model, repository="HuggingFaceTB/SmolLM2-135M-Instruct", length=32
    ),
    "vit": partial(export_image_classifier, repository="google/vit-base-patch16-224"),
    "whisper-encoder": export_speech_encoder,
    "wav2vec2": export_wav2vec2,
    "jax-block": export_jax_block,
}


def write(name: str, folder: Path, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        NAMES[name](folder, Path(scratch))
