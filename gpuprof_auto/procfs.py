"""What Linux says of a process."""

import os
import time
from pathlib import Path
from typing import NamedTuple


class ProcessStat(NamedTuple):
    name: str
    state: str  # one letter, as ps shows it
    parent: int
    start_ticks: int  # since boot; 0 in some sandboxes


def read_stat(pid: int | str) -> ProcessStat | None:
    try:
        # The name is in parentheses, and may hold anything.
        head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
    except OSError:
        return None
    fields = tail.split()
    return ProcessStat(head.partition("(")[2], fields[0], int(fields[1]), int(fields[19]))


def own_threads() -> list[ProcessStat]:
    found = (read_stat(f"self/task/{thread.name}") for thread in Path("/proc/self/task").glob("*"))
    return [stat for stat in found if stat]


def own_start_ns() -> int:
    """Unix time. Now, where the kernel does not tell."""
    if not (stat := read_stat("self")) or not stat.start_ticks:
        return time.time_ns()
    start_ns = stat.start_ticks * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - max(time.clock_gettime_ns(time.CLOCK_BOOTTIME) - start_ns, 0)
