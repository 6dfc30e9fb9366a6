"""A short grace for workers that are still writing a piece when their engine is about to kill them."""

import os
import time
from pathlib import Path

from gpuprof_auto.inside.journal import Journal

_GRACE_S = 10


def wait_for_recording_workers(journal: Journal) -> None:
    """Returns at once unless a live descendant of this process is recording."""
    deadline = time.monotonic() + _GRACE_S
    while _a_descendant_is_recording(journal) and time.monotonic() < deadline:
        time.sleep(0.02)


def _a_descendant_is_recording(journal: Journal) -> bool:
    folders = journal.run.process_folders() if journal.run else []
    return any(
        folder.recording_marker.exists() and _is_live_descendant(folder.local_pid) for folder in folders
    )


def _is_live_descendant(pid: int | None) -> bool:
    while pid:
        try:
            state, parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:2]
        except OSError:
            return False
        if state == b"Z":
            return False
        if (pid := int(parent)) == os.getpid():
            return True
    return False
