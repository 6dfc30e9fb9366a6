"""What a worker's heartbeat tells. It is cheap enough to read every second."""

import os
from contextlib import suppress
from typing import NamedTuple

import msgspec

from gpuprof_auto.outside.runs.decoding import UNDECODABLE
from gpuprof_auto.procfs import read_stat
from gpuprof_auto.rundir.layout import ProcessFolder
from gpuprof_auto.rundir.tally import Standstill, read_state

SHORTEST_HANG_S = 10
SILENT_ON_ANOTHER_HOST_S = 60  # its mapped pages reach shared storage only as they are written back


class Heartbeat(NamedTuple):
    unix_ns: int  # 0 for a process that is no worker
    standstill: Standstill | None

    @classmethod
    def of(cls, folder: ProcessFolder) -> "Heartbeat":
        if not os.path.isfile(folder.tally):  # noqa: PTH113 - Path.is_file raises if it may not look
            return cls(0, None)
        heartbeat_ns, text = read_state(folder.tally)
        with suppress(*UNDECODABLE):
            standstill = msgspec.json.decode(text, type=Standstill)
            if 0 <= standstill.seconds * 1e9 < heartbeat_ns:
                return cls(heartbeat_ns, standstill)
        return cls(max(heartbeat_ns, 0), None)

    @property
    def since_ns(self) -> int:
        """When it was last known to get anywhere."""
        return self.unix_ns - (round(self.standstill.seconds * 1e9) if self.standstill else 0)

    @property
    def may_be_stuck(self) -> bool:
        still = self.standstill
        return bool(
            still
            and still.seconds >= SHORTEST_HANG_S
            and (still.has_work or still.collective or still.waits_for_gpu)
        )

    def is_silent(self, now_ns: int, seconds: float = SHORTEST_HANG_S) -> bool:
        return 0 < self.unix_ns <= now_ns - seconds * 1e9


def may_be_alive(folder: ProcessFolder, now_ns: int) -> bool:
    """Some file systems show no locks to other hosts."""
    if folder.is_alive():
        return True
    return folder.local_pid is None and Heartbeat.of(folder).unix_ns > now_ns - SILENT_ON_ANOTHER_HOST_S * 1e9


def is_stopped(pid: int) -> bool:
    return (stat := read_stat(pid)) is not None and stat.state in "Tt"
