"""Signals, while a command runs."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

#: Those that ask a process to end. Windows has no SIGHUP.
ENDING = [signal.Signals[x] for x in ("SIGTERM", "SIGHUP") if x in signal.Signals.__members__]


@contextmanager
def handling(handler: Any, *signals: signal.Signals) -> Iterator[None]:
    """A signal that the caller ignores, as ``nohup`` does, stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    wanted = [s for s in signals if is_main and signal.getsignal(s) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, handler) for number in wanted}
    try:
        yield
    finally:
        for number, old in earlier.items():
            signal.signal(number, old)


def stoppable() -> AbstractContextManager[None]:
    """For calls of compiled code, during which Python cannot run a handler."""
    return handling(signal.SIG_DFL, signal.SIGINT, *ENDING)
