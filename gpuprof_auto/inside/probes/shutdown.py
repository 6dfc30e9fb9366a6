"""A short grace for workers that are still writing a piece when their engine is about to kill them."""

import os

from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.polling import wait_until
from gpuprof_auto.procfs import read_stat

_GRACE_S = 10


def wait_for_recording_workers(journal: Journal) -> None:
    """Returns at once unless a live descendant of this process is recording."""
    wait_until(lambda: not _a_descendant_is_recording(journal), _GRACE_S, every_s=0.02)


def _a_descendant_is_recording(journal: Journal) -> bool:
    folders = journal.run.process_folders() if journal.run else []
    return any(
        folder.recording_marker.exists() and _is_live_descendant(folder.local_pid) for folder in folders
    )


def _is_live_descendant(pid: int | None) -> bool:
    while pid and (stat := read_stat(pid)) and stat.state != "Z":
        if (pid := stat.parent) == os.getpid():
            return True
    return False
