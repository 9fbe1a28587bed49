"""From logits to the next token."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ircomp.errors import Error


class Sampling(NamedTuple):
    """The steps apply in this order, as in transformers."""

    repetition_penalty: float = 1.0
    #: With 0, the likeliest token is taken.
    temperature: float = 0.0
    #: 0 keeps all.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def choose(self, logits: NDArray[np.float32], earlier: Collection[int], draw: float) -> int:
        """``draw`` is uniform from 0 up to 1."""
        if self.repetition_penalty != 1:
            logits = logits.copy()
            seen = np.fromiter(earlier, int)
            logits[seen] /= self.repetition_penalty ** np.sign(logits[seen])
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise Error("the model's logits are not finite: its weights may be damaged")
        if self.temperature == 0:
            return best
        tokens, weights = self._candidates(logits)
        totals = weights.cumsum()
        return int(tokens[totals.searchsorted(draw * totals[-1])])

    def _candidates(
        self, logits: NDArray[np.float32]
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that may be drawn, and their odds against the likeliest."""
        tokens = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits.max()) / self.temperature)
        least = min(self.min_p, 1)
        if self.top_p < 1:
            falling = np.sort(weights)[::-1]
            totals = falling.cumsum()
            least = max(least, falling[totals.searchsorted(self.top_p * totals[-1])])
        kept = (weights >= least) & (weights > 0)
        return tokens[kept], weights[kept]
