"""What is done each second beside the program. The heavy parts go to other processes, so this stays small."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpuprof_auto.outside.files import locked
from gpuprof_auto.outside.finish.finish import finish_locked_run
from gpuprof_auto.outside.finish.summary import describe_news
from gpuprof_auto.outside.forks import ask_a_fork, fork_lock
from gpuprof_auto.outside.hangs.watch import HangWatch
from gpuprof_auto.outside.monitor.helper import Helper
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.settings.options import Settings

_POLL_S = 1
_LONGEST_DUTY_S = 1  # a longer one waits for a file or a stream, and must not keep us from ending


@contextmanager
def monitoring(run: RunDirectory, settings: Settings, announce: Callable[[str], None]) -> Iterator[None]:
    stopped = threading.Event()

    def announce_until_stopped(line: str) -> None:
        if not stopped.is_set():
            announce(line)

    def repeat(*duties: Callable[[], None]) -> None:
        while not stopped.wait(_POLL_S):
            for duty in duties:
                with fork_lock, suppress(Exception):  # the final pass meets it again, and reports it
                    duty()

    hangs, helper = HangWatch(run, announce_until_stopped), Helper(run, settings, announce_until_stopped)
    publishing = _Publishing(run, announce_until_stopped)
    with suppress(RuntimeError):  # at the limit on threads, the final pass does it all
        for duties in ([publishing.catch_up], [hangs.look, helper.keep_running]):  # the first may take long
            threading.Thread(target=repeat, args=duties, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
        fork_lock.acquire(timeout=_LONGEST_DUTY_S)  # for good: the closing work forks too
        helper.stop()
        hangs.run_has_ended()


class _Publishing:
    def __init__(self, run: RunDirectory, announce: Callable[[str], None]) -> None:
        self._run, self._announce = run, announce
        self._seen_bytes = 0
        self._announced: set[str] = set()

    def catch_up(self) -> None:
        files = [
            self._run.hangs,
            self._run.deleted,
            *(folder.journal for folder in self._run.process_folders()),
        ]
        written_bytes = sum(file.stat().st_size for file in files if file.exists())
        if written_bytes != self._seen_bytes:
            self._seen_bytes = written_bytes
            for line in ask_a_fork(self._publish):
                if line not in self._announced:
                    self._announced.add(line)
                    self._announce(line)

    def _publish(self) -> list[str]:
        os.nice(10)  # the program comes first
        with locked(self._run.finish_lock):
            has_ended = self._run.marked_exit_status() is not None  # the final pass may have been first
            return [] if has_ended else list(describe_news(finish_locked_run(self._run, ended=False)))
