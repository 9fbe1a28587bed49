"""The tokens in a decoder's cache, and those that follow from them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ircomp.errors import Error
from ircomp.runtime.signature import Program

if TYPE_CHECKING:
    from ircomp.frontends.checkpoint.text_settings import TextSettings

#: From logits and the tokens so far to the next one.
Choose = Callable[[NDArray[np.float32], Collection[int]], int]


class Tally:
    """The tokens that went through the decoder, and the seconds that they took."""

    def __init__(self) -> None:
        self.tokens = 0
        self.seconds = 0.0


class Continuer:
    def __init__(self, decoder: Program, settings: TextSettings, stops: Collection[int]) -> None:
        self._decoder = decoder
        self._stops = stops
        self._context = settings["context"]
        self._turning_points = settings["turning_points"]
        self._cached: list[int] = []
        #: Of the last continuation.
        self.prompt = Tally()
        self.steps = Tally()
        self.generated = 0

    def forget(self) -> None:
        self._decoder.reset()
        self._cached = []

    def _keep(self, count: int) -> None:
        if count == 0:
            self.forget()
        elif count < len(self._cached):
            self._decoder.truncate(count)
            del self._cached[count:]

    def _logits(self, tokens: list[int], known: int) -> tuple[NDArray[np.float32], int]:
        """The logits after ``tokens``, and how many were fed. The cache has the first ``known``."""
        if any((len(self._cached) > n) != (len(tokens) > n) for n in self._turning_points):
            known = 0
        self._keep(known)
        logits = self._decoder["main"](np.array([tokens[known:]], np.int64))
        self._cached += tokens[known:]
        return logits[0, 0], len(tokens) - known

    def continuation(
        self, prompt: Sequence[int], choose: Choose, limit: int | None
    ) -> Iterator[int]:
        """Up to a stop token, which is left out. What the cache has of the prompt is used again."""
        tokens = list(prompt)
        seen = set(prompt)
        differing = (n for n, (old, new) in enumerate(zip(self._cached, tokens)) if old != new)
        known = next(differing, min(len(self._cached), len(tokens) - 1))
        self.prompt = Tally()
        self.steps = Tally()
        self.generated = 0
        while self.generated != limit:
            if len(tokens) >= self._context:
                raise Error(f"the text has filled the model's context of {self._context} tokens")
            tally = self.steps if self.generated else self.prompt
            began = time.perf_counter()
            logits, fed = self._logits(tokens, known)
            token = choose(logits, seen)
            known = len(tokens)
            tally.tokens += 1 if self.generated else fed
            tally.seconds += time.perf_counter() - began
            if token in self._stops:
                return
            tokens.append(token)
            seen.add(token)
            self.generated += 1
            yield token
