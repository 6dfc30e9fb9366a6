"""Work whose crash, or death for lack of memory, the launcher must outlive."""

import json
import os
import warnings
from collections.abc import Callable
from typing import Any


def start_in_a_fork(work: Callable[[], None]) -> int:
    """Returns the pid of the fork, which exits with 0 unless the work raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the launcher's other threads hold no lock
        if pid := os.fork():
            return pid
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def ask_a_fork(work: Callable[[], object]) -> Any:
    """So the launcher stays small. The answer comes as JSON; the thread that waits for signals reaps it."""
    read_end, write_end = os.pipe()
    with os.fdopen(read_end) as reader, os.fdopen(write_end, "w") as writer:

        def answer() -> None:
            reader.close()
            print(json.dumps(work()), file=writer, flush=True)

        start_in_a_fork(answer)
        writer.close()
        return json.loads(reader.readline())  # another thread's fork may keep the pipe open
