"""The share of --max-disk that a run's processes have taken. Each adds what it takes to one ledger."""

import os
from contextlib import suppress

from gpuprof_auto.rundir.layout import RunDirectory

FOLDER_BYTES = 5 << 14  # five inodes, and ext4 has one for each 16 KiB

_LEDGER_UNIT = 4096  # what one byte of the ledger stands for


def count(run: RunDirectory, size_bytes: int) -> None:
    with run.ledger.open("ab", buffering=0) as ledger:
        ledger.write(b"." * (size_bytes // _LEDGER_UNIT))


def has_room(run: RunDirectory, max_disk_bytes: int) -> bool:
    try:
        taken_bytes, disk = run.ledger.stat().st_size * _LEDGER_UNIT, os.statvfs(run.path)
    except OSError:
        return True
    return taken_bytes < min(max_disk_bytes, disk.f_bavail * disk.f_frsize)


def has_room_for_engine_worker(run: RunDirectory, max_disk_bytes: int) -> bool:
    """They are not in the ledger, so ended ones are measured. The limit is doubled for the others."""
    taken_bytes = 0
    for folder in run.process_folders():
        with suppress(OSError):
            if folder.local_pid is not None and not folder.is_alive():
                taken_bytes += FOLDER_BYTES + folder.step_log.stat().st_blocks * 512
        if taken_bytes > 2 * max_disk_bytes:
            return False
    return True
