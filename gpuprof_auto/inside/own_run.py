"""Choosing the run directory where no launcher has. As under one, a restarted server gets a new run."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuprof_auto.rundir.layout import RunDirectory, create_dated_run, timestamp

_SILENT_S = 120  # some file systems show no locks to other hosts


@contextmanager
def choosing_run(first: RunDirectory) -> Iterator[None]:
    """Sets the variables, which children inherit. Others wait until this process has its folder there."""
    first.create()
    with first.start_lock.open("ab") as lock:
        with suppress(OSError):  # some file systems have no locks
            fcntl.lockf(lock, fcntl.LOCK_EX)
        run = [first, *first.newer_runs()][-1]
        if _has_ended(run):
            (run := create_dated_run(first.path)).create()
            run.start_lock.touch()
        began_s = (run.start_lock if run.start_lock.exists() else run.processes).stat().st_mtime
        os.environ.update(GPUPROF_DIR=str(run.path), GPUPROF_PROFILE_ID=timestamp(began_s))
        yield


def _has_ended(run: RunDirectory) -> bool:
    """For this host, if it took part: the others may not have noticed yet."""
    folders = run.process_folders()
    if own := [folder for folder in folders if folder.local_pid is not None]:
        return not any(folder.is_alive() for folder in own)
    files = (file for folder in folders for file in (folder.journal, folder.tally) if file.exists())
    is_silent = all(file.stat().st_mtime < time.time() - _SILENT_S for file in files)
    return bool(folders) and is_silent and not any(folder.is_alive() for folder in folders)
