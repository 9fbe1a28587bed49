"""Between two steps, transformers picks the next tokens in PyTorch. This keeps that short."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ContextDecorator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import LogitsProcessorList

#: Asked to sort for fewer than this, NumPy compares with each in turn, which beats its table.
_FEW_TOKENS = 10


class _OneTorchThread(ContextDecorator):
    """After an op, PyTorch's other threads would spin on the cores that the next step needs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._usual = 1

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


class _QuickMembership(TorchFunctionMode):  # type: ignore[misc]
    """Logits processors look for their tokens in the whole vocabulary in each step. For Whisper,
    ``torch.isin`` then takes as long as the decoder, and NumPy far less."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is torch.isin and not kwargs and all(map(_is_tokens, args)):
            elements, wanted = (x.numpy() for x in args)
            found = np.isin(elements, wanted, kind="sort" if wanted.size < _FEW_TOKENS else None)
            return torch.from_numpy(np.asarray(found))
        return function(*args, **kwargs or {})


def _is_tokens(x: Any) -> bool:
    return type(x) is torch.Tensor and x.dtype == torch.int64 and x.is_cpu


class _QuickProcessors(LogitsProcessorList):  # type: ignore[misc]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _QuickMembership():
            return super().__call__(*args, **kwargs)


def with_quick_processors(make: Callable[..., Any]) -> Callable[..., Any]:
    """``make`` gives a list of logits processors."""
    return lambda *args, **kwargs: _QuickProcessors(make(*args, **kwargs))
