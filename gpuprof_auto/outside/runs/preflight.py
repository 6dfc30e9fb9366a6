"""The results that the ranks of a --preflight run wrote."""

from dataclasses import replace

from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.preflight.compare import Preflight, compare_ranks
from gpuprof_auto.rundir.records import PreflightMeasured, WorkerReady


def read_preflight(processes: list[Process], threshold: float) -> Preflight | None:
    """A process may learn its rank only after it was measured, or turn out to be no worker."""
    of_workers, of_others = [], []
    for process in processes:
        measured, worker = process.last(PreflightMeasured), process.last(WorkerReady)
        if measured and worker:
            of_workers.append(replace(measured, rank=worker.rank.number, world_size=worker.rank.world_size))
        elif measured:
            of_others.append(measured)
    known = {measured.rank for measured in of_workers}
    results = of_workers + [measured for measured in of_others if measured.rank not in known]
    return compare_ranks(results, threshold) if results else None
