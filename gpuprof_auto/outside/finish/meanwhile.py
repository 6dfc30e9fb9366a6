"""A server may run for days, so its traces appear as soon as they are complete."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpuprof_auto.outside.files import locked
from gpuprof_auto.outside.finish.finish import finish_locked_run
from gpuprof_auto.outside.finish.summary import describe_news
from gpuprof_auto.outside.forks import start_in_a_fork
from gpuprof_auto.rundir.layout import RunDirectory

_POLL_S = 1


@contextmanager
def publishing_meanwhile(run: RunDirectory, announce: Callable[[str], None]) -> Iterator[None]:
    stopped = threading.Event()

    def publish() -> None:
        seen_bytes, announced = 0, set()
        while not stopped.wait(_POLL_S):
            with suppress(Exception):  # the final pass meets it again, and reports it
                written_bytes = sum(folder.journal.stat().st_size for folder in run.process_folders())
                if written_bytes == seen_bytes:
                    continue
                seen_bytes = written_bytes
                for line in _publish_in_a_fork(run):
                    if line not in announced and not stopped.is_set():
                        announced.add(line)
                        announce(line)

    with suppress(RuntimeError):  # at the limit on threads, the final pass does it all
        threading.Thread(target=publish, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _publish_in_a_fork(run: RunDirectory) -> list[str]:
    """So the launcher stays small. Its other thread, which waits for signals, will reap the fork."""
    read_end, write_end = os.pipe()
    with os.fdopen(read_end) as reader, os.fdopen(write_end, "w") as writer:

        def publish() -> None:
            reader.close()
            os.nice(10)  # the program comes first
            with locked(run.finish_lock), writer:
                has_ended = run.marked_exit_status() is not None  # the final pass may have been first
                json.dump(
                    [] if has_ended else list(describe_news(finish_locked_run(run, ended=False))), writer
                )

        start_in_a_fork(publish)
        writer.close()
        return list(json.load(reader))
