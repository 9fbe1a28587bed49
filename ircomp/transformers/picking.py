"""Between two steps, transformers picks the next tokens in PyTorch. This keeps that short."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

import torch
from transformers import LogitsProcessorList, SuppressTokensLogitsProcessor


class _OneTorchThread(ContextDecorator):
    """After an op, PyTorch's other threads would spin on the cores that the next step needs."""

    def __init__(self) -> None:
        self._lock, self._callers, self._usual = threading.Lock(), 0, 1

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._usual = torch.get_num_threads()
            self._callers += 1
            torch.set_num_threads(1)

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            self._callers -= 1
            torch.set_num_threads(self._usual)


one_torch_thread = _OneTorchThread()


class _SuppressByIndex(SuppressTokensLogitsProcessor):
    """The original sorts the whole vocabulary in each step to find the tokens in it."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = self.suppress_tokens
        known = tokens[(tokens >= 0) & (tokens < scores.shape[-1])]
        return scores.index_fill(-1, known.long(), -math.inf)


def with_quick_processors(make: Callable[..., Any]) -> Callable[..., Any]:
    """``make`` gives a list of logits processors. The new ones give the same scores."""

    def processors(*args: Any, **kwargs: Any) -> Any:
        return LogitsProcessorList(
            _SuppressByIndex(x.suppress_tokens.tolist())
            if type(x) is SuppressTokensLogitsProcessor
            else x
            for x in make(*args, **kwargs)
        )

    return processors
