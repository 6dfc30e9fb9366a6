"""Work whose crash, or death for lack of memory, the launcher must outlive."""

import json
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_CLEAN_UP_S = 0.2

# A fork inherits each lock that another thread holds, such as cached_property's or an import's, and would
# wait on it for ever. So a thread holds this one while it works, and while it forks.
fork_lock = threading.Lock()


def _start_in_a_fork(work: Callable[[], object]) -> int:
    """Returns the pid of the fork, which exits with 0 unless the work raises."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of other threads: see fork_lock
        if pid := os.fork():
            return pid
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def start_interruptible(work: Callable[[], object], number: int) -> int:
    """In a fork, where that signal raises KeyboardInterrupt."""

    def work_until_interrupted() -> None:
        signal.signal(number, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        work()

    return _start_in_a_fork(work_until_interrupted)


def ask_a_fork(work: Callable[[], object]) -> Any:
    """So the launcher stays small. The answer comes as JSON.

    The caller holds `fork_lock`, which is released while the fork works.
    """
    read_end, write_end = os.pipe()
    with os.fdopen(read_end) as reader, os.fdopen(write_end, "w") as writer:

        def answer() -> None:
            reader.close()
            print(json.dumps(work()), file=writer, flush=True)

        pid = _start_in_a_fork(answer)
        writer.close()
        fork_lock.release()
        try:
            line = reader.readline()
            with suppress(ChildProcessError):  # the launcher's main thread reaps any child
                os.waitpid(pid, 0)
        finally:
            fork_lock.acquire()
    return json.loads(line)


class TimedFork:
    """Work that may be given up."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._pid = start_interruptible(work, signal.SIGRTMIN)
        self._status: int | None = None

    def has_ended_by(self, deadline_s: float) -> bool:
        """False if it failed, too."""
        while self._status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._status = status
            elif time.monotonic() >= deadline_s:
                break
            else:
                time.sleep(0.01)
        return self._status == 0

    def stop(self) -> None:
        """It gets a moment to remove its unfinished files."""
        for number in (signal.SIGRTMIN, signal.SIGKILL):
            if self._status is None:
                os.kill(self._pid, number)
                self.has_ended_by(time.monotonic() + _CLEAN_UP_S)
