"""A copy of a model with all its methods and settings, but with no weights of its own."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from transformers import PreTrainedModel

from ircomp.errors import Error
from ircomp.transformers.picking import one_torch_thread, with_quick_processors
from ircomp.transformers.runner import Runner

Model = TypeVar("Model", bound=PreTrainedModel)


def _placeholder(weight: torch.Tensor) -> torch.nn.Parameter:
    """It has the type, the shape and the device, and takes no memory."""
    element = weight.new_full((), math.nan if weight.is_floating_point() else 0)
    return torch.nn.Parameter(element.expand(weight.shape), requires_grad=False)


def _refuse(message: str, /, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise Error(message)


def _replace_forward(module: torch.nn.Module, run: Callable[..., Any]) -> None:
    """``generate`` reads the signature to learn what a model takes."""
    signature = inspect.signature(module.forward)
    names = list(signature.parameters)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return run(**dict(zip(names, args)), **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    module.forward = forward


def is_shell(model: PreTrainedModel) -> bool:
    return bool(model.forward.__module__ == __name__)


def shell_of(model: Model, runner: Runner) -> Model:
    """Whatever would compute in PyTorch is refused."""
    shell = copy.deepcopy(model, {id(x): _placeholder(x) for x in model.parameters()})
    compiled: dict[int, Callable[..., Any]] = {id(shell): runner.forward}
    if model.config.is_encoder_decoder:
        compiled[id(shell.get_encoder())] = runner.encode
    for name, module in shell.named_modules():
        refusal = partial(_refuse, f"{name} cannot run on its own in a compiled model")
        _replace_forward(module, compiled.get(id(module), refusal))
    shell.generate = one_torch_thread(shell.generate)
    shell._get_logits_processor = with_quick_processors(shell._get_logits_processor)
    shell.state_dict = partial(_refuse, "a compiled model has no weights to save: use the original")
    shell.generation_config.cache_implementation = None
    return shell
