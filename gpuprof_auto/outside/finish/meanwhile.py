"""A server may run for days, so its traces appear as soon as they are complete."""

import json
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpuprof_auto.outside.finish.finish import finish_locked_run, locked
from gpuprof_auto.outside.finish.summary import describe_news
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
                with locked(run):
                    news = [] if stopped.is_set() else _publish_in_a_fork(run)
                for line in news:
                    if line not in announced and not stopped.is_set():
                        announced.add(line)
                        announce(line)

    threading.Thread(target=publish, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _publish_in_a_fork(run: RunDirectory) -> list[str]:
    """So the launcher stays small, and outlives a trace that gets its reader killed for lack of memory.

    The only other thread holds no lock: it waits for signals, and will reap the fork.
    """
    read_end, write_end = os.pipe()
    with os.fdopen(read_end) as reader, os.fdopen(write_end, "w") as writer:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about that other thread
            is_fork = os.fork() == 0
        if is_fork:
            try:
                reader.close()
                os.nice(10)  # the program comes first
                json.dump(list(describe_news(finish_locked_run(run, ended=False))), writer)
                writer.close()
            finally:
                os._exit(0)
        writer.close()
        return list(json.load(reader))
