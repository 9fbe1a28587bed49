"""Tables, readable numbers, and progress that only a terminal sees."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

_QUIET_SECONDS = 0.7


def uses_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def printable(text: str) -> str:
    """Names from the user's files must not drive the terminal."""
    return "".join(c if c.isprintable() else "?" for c in text)


def table(rows: Sequence[Sequence[object]], alignments: str) -> list[str]:
    """``alignments`` has ``<`` or ``>`` for each column."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, alignments, widths)).rstrip()
        for row in cells
    ]


def quantity(number: float | None, unit: str) -> str:
    """Three digits and a metric prefix; ``?`` for what depends on sizes that are not known."""
    if number is None:
        return "?"
    prefixes = ["", *"kMGTPE"]
    while number >= 999.5 and len(prefixes) > 1:
        number, prefixes = number / 1000, prefixes[1:]
    return f"{number:.3g} {prefixes[0]}{unit}"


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
