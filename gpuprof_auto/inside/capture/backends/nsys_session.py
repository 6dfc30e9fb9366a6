"""One nsys records all the ranks of a host, so the first of them starts and stops it for the rest.

Once a second process has done either, nsys ignores every later window. It holds up a rank for about a
second anyway, and the ranks' collectives pass that on, so here they wait for one another, within a limit.
"""

import fcntl
import functools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpuprof_auto.inside.capture.backends.backend import Unavailable

_LONGEST_WAIT_S = 5


class NsysSession:
    """The leader adds a byte to its file at each start and stop, so nsys records while the size is odd."""

    def __init__(self, path: Path) -> None:
        self._switches = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._followers = os.open(path.with_suffix(".followers"), os.O_RDWR | os.O_CREAT, 0o600)
        self._is_leader = False
        self._joined_at = 0

    def enter(self, start: Callable[[], None]) -> None:
        self._is_leader = _try_lock(self._switches, fcntl.LOCK_EX)  # held for life
        if self._is_leader:
            start()
            os.write(self._switches, b"." * (1 + self._count() % 2))  # an earlier leader may have been killed
        elif _wait_until(lambda: self._count() % 2 == 1 and self._count() > self._joined_at):
            self._joined_at = self._count()
            _try_lock(self._followers, fcntl.LOCK_SH)
        else:
            raise Unavailable("the rank that drives nsys was not capturing: choose one replica with --ranks")

    def leave(self, stop: Callable[[], None]) -> None:
        if self._is_leader:
            _wait_until(lambda: _try_lock(self._followers, fcntl.LOCK_EX))
            _try_lock(self._followers, fcntl.LOCK_UN)
            stop()
            os.write(self._switches, b".")
        else:
            _try_lock(self._followers, fcntl.LOCK_UN)
            _wait_until(lambda: self._count() > self._joined_at)  # or its next step would be recorded too

    def _count(self) -> int:
        return os.fstat(self._switches).st_size


@functools.cache
def session_of(path: Path, pid: int) -> NsysSession:
    return NsysSession(path)


def _wait_until(is_so: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while not is_so():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _try_lock(fd: int, operation: int) -> bool:
    with suppress(OSError):  # some cluster file systems have no locks
        try:
            fcntl.flock(fd, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
