"""What is wrong with a run directory. The readers give the rest, and this says what they left out."""

import os
from collections.abc import Iterator

from gpuprof_auto.outside.runs.manifest import Manifest, salvage_manifest
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.rundir.layout import ProcessFolder, RunDirectory
from gpuprof_auto.rundir.records import Warned


def find_damage(run: RunDirectory, processes: list[Process]) -> list[str]:
    """The readers of step logs and traces speak for themselves."""
    manifest, of_manifest = salvage_manifest(run)
    found = [
        of_manifest,
        *_of_folders(run, processes),
        *(problem for process in processes for problem in process.damage),
    ]
    return [*filter(None, found), *_of_workers(run, manifest, processes)]


def _of_workers(run: RunDirectory, manifest: Manifest, processes: list[Process]) -> Iterator[str]:
    """The files that run.json shows to have existed."""
    by_process = {(process.folder.host, process.folder.pid): process for process in processes}
    for worker in manifest.ranks:
        if (process := by_process.get((worker.host, worker.pid))) is None:
            yield f"rank {worker.rank} has no journal left in {run.processes}, so its steps are left out"
        elif worker.steps:
            if not os.access(process.folder.tally, os.R_OK) or not process.folder.tally.is_file():
                yield f"cannot read {process.folder.tally}, so the totals of rank {worker.rank} are unknown"
            had_none = any(warning.name == "no-step-log" for warning in process.every(Warned))
            if manifest.timeline and not had_none and not process.has_step_log():
                yield f"{process.folder.step_log} is gone, and with it the steps of rank {worker.rank}"


def _of_folders(run: RunDirectory, processes: list[Process]) -> Iterator[str]:
    try:
        others = sorted(set(run.processes.iterdir()) - {process.folder.path for process in processes})
    except OSError as error:
        yield f"cannot read {run.processes}: {error.strerror}"
        return
    current = run.process_folders()  # a process may have started since the logs were read
    for folder in map(ProcessFolder, others):
        if folder in current:
            continue
        if os.path.lexists(folder.journal):
            yield f"{folder.path} is left out, as a copy: a process's own folder is named TIME-HOST-PID"
        elif os.path.lexists(folder.step_log):
            yield f"{folder.path} is left out: it has no {folder.journal.name}"
