"""``--timings``: how long each stage of a compile took."""

from __future__ import annotations

import time
from collections import defaultdict


class Timings:
    """Told of each stage as it starts. With several targets, a stage's times are added up."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._stage, self._since = "", time.perf_counter()

    def start(self, stage: str) -> None:
        now = time.perf_counter()
        if self._stage:
            self._seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now

    def table(self) -> str:
        self.start("")
        total = sum(self._seconds.values())
        rows = [*self._seconds.items(), ("total", total)]
        return "\n".join(f"{name:22} {took:7.3f} s {took / total:5.0%}" for name, took in rows)
