"""Waiting for what another thread or process does."""

import time


def soon(condition, seconds=10):
    """Whether ``condition()`` comes to hold in that time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True
