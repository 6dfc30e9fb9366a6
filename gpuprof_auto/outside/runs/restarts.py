"""A server that is restarted with the same --output puts its new run inside the first."""

from gpuprof_auto.outside.runs.processes import read_processes
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import WorkerReady


def live_run(first: RunDirectory) -> RunDirectory:
    """Of several that are live, the first run or else the newest. If none is, the first."""
    newer = first.newer_runs()
    return max([first, *reversed(newer)], key=_signs_of_life) if newer else first


def _signs_of_life(run: RunDirectory) -> tuple[bool, bool, bool]:
    """A server that is still loading has no worker yet, and one from `gpuprof env` has no launcher."""
    has_process = any(folder.is_alive() for folder in run.process_folders())
    has_worker = has_process and any(
        process.last(WorkerReady) and not process.had_ended for process in read_processes(run)
    )
    return has_worker, run.has_launcher(), has_process
