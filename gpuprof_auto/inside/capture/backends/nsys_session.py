"""One nsys records all the ranks of a host, so the first of them starts and stops it for the rest.

Once a second process has done either, nsys ignores every later window. It holds up a rank for about a
second anyway, and the ranks' collectives pass that on, so here they wait for one another, within a limit.
"""

import functools
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpuprof_auto.inside.capture.backends.backend import Unavailable
from gpuprof_auto.inside.mapping import FileLock
from gpuprof_auto.polling import wait_until

_LONGEST_WAIT_S = 5
_OTHERS_BEGIN_S = 0.1  # a window that begins at once can lack the other processes' ranges
_wait_until = functools.partial(wait_until, most_s=_LONGEST_WAIT_S, every_s=0.002)


class NsysSession:
    """The leader adds a byte to its file at each start and stop, so nsys records while the size is odd."""

    def __init__(self, path: Path) -> None:
        self._switches, self._leading = path, FileLock(path)
        self._following = FileLock(path.with_suffix(".followers"), is_shared=True)
        self._without_followers = FileLock(path.with_suffix(".followers"))
        self._is_leader = False
        self._joined_at = 0

    def enter(self, start: Callable[[], None]) -> None:
        self._is_leader = _try_lock(self._leading)  # held for life
        if self._is_leader:
            start()
            time.sleep(_OTHERS_BEGIN_S)
            self._add(1 + self._count() % 2)  # an earlier leader may have been killed
        elif _wait_until(lambda: self._count() % 2 == 1 and self._count() > self._joined_at):
            self._joined_at = self._count()
            _try_lock(self._following)
        else:
            raise Unavailable("the rank that drives nsys was not capturing: choose one replica with --ranks")

    def leave(self, stop: Callable[[], None]) -> None:
        if self._is_leader:
            _wait_until(lambda: _try_lock(self._without_followers))
            self._without_followers.release()
            stop()
            self._add(1)
        else:
            self._following.release()
            _wait_until(lambda: self._count() > self._joined_at)  # or its next step would be recorded too

    def _count(self) -> int:
        return self._switches.stat().st_size

    def _add(self, switches: int) -> None:
        with self._switches.open("ab") as file:
            file.write(b"." * switches)


@functools.cache
def session_of(path: Path, pid: int) -> NsysSession:
    return NsysSession(path)


def _try_lock(lock: FileLock) -> bool:
    with suppress(OSError):  # some cluster file systems have no locks
        try:
            lock.acquire()
        except BlockingIOError:
            return False
    return True
