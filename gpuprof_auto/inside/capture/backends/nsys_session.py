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
from gpuprof_auto.procfs import own_threads

_LONGEST_WAIT_S = 5
# A start returns before the other processes record. Each gets a message, which nsys's threads in it act on.
_DELIVERY_S, _LONGEST_START_S = 0.1, 2
_NSYS_THREADS = ("NSys", "CommsProcess")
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
            time.sleep(_DELIVERY_S)
            self._add(1 + self._count() % 2)  # an earlier leader may have been killed
        elif _wait_until(lambda: self._count() % 2 == 1 and self._count() > self._joined_at):
            self._joined_at = self._count()
            _try_lock(self._following)
            _wait_until(_nsys_threads_are_asleep, most_s=_LONGEST_START_S)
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


def _nsys_threads_are_asleep() -> bool:
    return all(one.state == "S" for one in own_threads() if any(name in one.name for name in _NSYS_THREADS))


def _try_lock(lock: FileLock) -> bool:
    with suppress(OSError):  # some cluster file systems have no locks
        try:
            lock.acquire()
        except BlockingIOError:
            return False
    return True
