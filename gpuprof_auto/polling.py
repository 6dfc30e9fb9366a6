"""Waiting for something that another process does."""

import time
from collections.abc import Callable


def wait_until(is_so: Callable[[], bool], most_s: float, every_s: float) -> bool:
    """False if the time ran out."""
    deadline = time.monotonic() + most_s
    while not is_so():
        if time.monotonic() > deadline:
            return False
        time.sleep(every_s)
    return True
