"""Compiling makes many small objects and little garbage, which Python would look for too often."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_PER_COLLECTION = 4_000_000


def collect_seldom() -> None:
    """For the rest of a process that is ircomp's own."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """For a while, in a process that is the user's."""
    thresholds = gc.get_threshold()
    is_first = 0 < thresholds[0] < _OBJECTS_PER_COLLECTION  # Of the threads that are compiling.
    if is_first:
        collect_seldom()
    try:
        yield
    finally:
        if is_first:
            gc.set_threshold(*thresholds)
