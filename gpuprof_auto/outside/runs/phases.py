"""Where start-up time and device memory went."""

from collections.abc import Iterator
from datetime import datetime

from gpuprof_auto.outside.runs.manifest import Phase
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.rundir.records import PhaseBegan, PhaseEnded, WorkerReady


def read_phases(process: Process) -> Iterator[Phase]:
    worker, ends = process.last(WorkerReady), {ended.number: ended for ended in process.every(PhaseEnded)}
    for began in process.every(PhaseBegan):
        ended = ends.get(began.number)
        before, after = began.free_bytes, ended.free_bytes if ended else None
        yield Phase(
            name=began.name,
            rank=worker.rank.number if worker else None,
            started=datetime.fromtimestamp(began.unix_time_ns / 1e9)
            .astimezone()
            .isoformat(timespec="milliseconds"),
            duration_ms=round(ended.duration_ns / 1e6, 3) if ended else None,
            free_bytes_before=before,
            free_bytes_after=after,
            freed_bytes=None if before is None or after is None else after - before,
            details=began.details,
        )
