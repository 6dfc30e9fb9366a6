"""Work whose crash, or death for lack of memory, the launcher must outlive."""

import os
import warnings
from collections.abc import Callable


def start_in_a_fork(work: Callable[[], None]) -> int:
    """Returns the pid of the fork, which exits with 0 unless the work raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the launcher's other thread holds no lock
        if pid := os.fork():
            return pid
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)
