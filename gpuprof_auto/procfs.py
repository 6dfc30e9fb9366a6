"""What Linux says of a process."""

import os
import time
from pathlib import Path
from typing import NamedTuple


class ProcessStat(NamedTuple):
    state: str  # one letter, as ps shows it
    parent: int
    start_ticks: int  # since boot; 0 in some sandboxes


def read_stat(pid: int | str) -> ProcessStat | None:
    try:
        # The command's name comes first, in parentheses, and may hold anything.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return ProcessStat(fields[0].decode(), int(fields[1]), int(fields[19]))


def own_start_ns() -> int:
    """Unix time. Now, where the kernel does not tell."""
    if not (stat := read_stat("self")) or not stat.start_ticks:
        return time.time_ns()
    start_ns = stat.start_ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - max(time.clock_gettime_ns(time.CLOCK_BOOTTIME) - start_ns, 0)
