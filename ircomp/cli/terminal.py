"""Colours and progress, which only a terminal sees."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 0.7


def uses_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


@contextmanager
def progress(steps: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with the name of each step as it starts."""
    if not sys.stderr.isatty():
        yield lambda name: None
        return
    from tqdm import tqdm

    shape = "{desc:22} {bar:24} {n}/{total} {elapsed}"
    done = threading.Event()
    with tqdm(total=steps, leave=False, delay=_QUIET_SECONDS, miniters=0, bar_format=shape) as bar:

        def start(name: str) -> None:
            bar.set_description_str(name, refresh=False)
            bar.total = max(steps, bar.n + 1)
            bar.update()

        def keep_clock_running() -> None:
            while not done.wait(0.2):
                bar.update(0)

        clock = threading.Thread(target=keep_clock_running, daemon=True)
        clock.start()
        try:
            yield start
        finally:
            done.set()
            clock.join()
