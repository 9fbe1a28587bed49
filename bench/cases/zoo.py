"""Architectures of the transformers package, shortened and with random weights.

Each case holds model.onnx from torch.onnx.export and model.pt2 from torch.export.save, with eager
PyTorch's result. Widths are those of the published models, so that the cases also serve for timing.
Text models have a dynamic batch and length.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from cases import write_model_case

Example = tuple[nn.Module, dict[str, torch.Tensor]]


def built(kind: str, auto: str = "AutoModel", **options: Any) -> nn.Module:
    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, auto).from_config(config, dtype=torch.float32)


def text(kind: str, auto: str = "AutoModel", **options: Any) -> Callable[[], Example]:
    def make() -> Example:
        mask = torch.ones(2, 45, dtype=torch.long)
        mask[1, 38:] = 0
        shortened = {
            "vocab_size": 2000,
            "num_hidden_layers": 2,
            "use_cache": False,
            "pad_token_id": 0,
        }
        inputs = {"input_ids": torch.randint(3, 2000, (2, 45)), "attention_mask": mask}
        return built(kind, auto, **shortened | options), inputs

    return make


def image(
    kind: str, size: int = 224, auto: str = "AutoModel", **options: Any
) -> Callable[[], Example]:
    return lambda: (built(kind, auto, **options), {"pixel_values": torch.randn(1, 3, size, size)})


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(into: int, out: int) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(into, out, 3, padding=1), nn.GroupNorm(8, out), nn.SiLU(),
                nn.Conv2d(out, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU(),
            )  # fmt: skip

        self.top, self.middle, self.bottom = block(3, 32), block(32, 64), block(64, 128)
        self.grow, self.middle_up = nn.ConvTranspose2d(128, 64, 4, 2, 1), block(128, 64)
        self.top_up, self.head = block(96, 32), nn.Conv2d(32, 4, 1)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        top = self.top(x)
        middle = self.middle(nn.functional.max_pool2d(top, 2))
        y = self.bottom(nn.functional.avg_pool2d(middle, 2))
        y = self.middle_up(torch.cat([self.grow(y), middle], 1))
        y = nn.functional.interpolate(y, scale_factor=2, mode="bilinear")
        return (self.head(self.top_up(torch.cat([y, top], 1))).softmax(1),)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = (
            nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True),
            nn.Linear(512, 40),
        )

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.head(self.lstm(x)[0]).log_softmax(-1),)


def vocoder() -> Example:
    config = transformers.SpeechT5HifiGanConfig(
        upsample_initial_channel=256, initializer_range=0.03
    )
    return transformers.SpeechT5HifiGan(config), {"spectrogram": torch.randn(2, 16, 80)}


def t5() -> Example:
    model, inputs = text("t5", num_decoder_layers=2)()
    return model, inputs | {"decoder_input_ids": inputs["input_ids"].flip(1)}


SMALL_DECODER = {
    "hidden_size": 896,
    "intermediate_size": 2432,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}

NAMES: dict[str, Callable[[], Example]] = {
    "deberta-v2": text(
        "deberta-v2",
        hidden_size=768,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=256,
    ),
    "modernbert": text("modernbert"),
    "t5": t5,
    "qwen2": text("qwen2", "AutoModelForCausalLM", **SMALL_DECODER),
    "bloom": text("bloom", "AutoModelForCausalLM", hidden_size=1024, n_head=16),
    "mobilenet-v2": image("mobilenet_v2"),
    "convnext": image("convnext", depths=[1, 1, 2, 1], layer_scale_init_value=0.5),
    "swin": image("swin", depths=[2, 2, 2, 1]),
    "segformer": image("segformer", 256, "AutoModelForSemanticSegmentation", num_labels=19),
    "unet": lambda: (UNet(), {"x": torch.randn(1, 3, 128, 128)}),
    "lstm": lambda: (Tagger(), {"x": torch.randn(1, 60, 128)}),
    "hifigan": vocoder,
}


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]


def as_if_trained(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """Zero biases hide faults, and default batch statistics let the signal vanish."""
    module.eval().requires_grad_(False)
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter += 0.05 * torch.randn_like(parameter)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.train().momentum = 1.0
    module(*inputs)
    module.eval()


def write(name: str, out: Path, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model, named = NAMES[name]()
    module, inputs = FirstOutput(model, list(named)), tuple(named.values())
    as_if_trained(module, inputs)
    axes = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    shapes = {"inputs": tuple(axes for _ in inputs)} if "input_ids" in named else None
    program = torch.export.export(module, inputs, dynamic_shapes=shapes)
    torch.export.save(program, out / "model.pt2")
    torch.onnx.export(program, (), out / "model.onnx", input_names=list(named), verbose=False)
    write_model_case(out, [x.numpy() for x in inputs], module(*inputs).numpy(), 3e-4)
