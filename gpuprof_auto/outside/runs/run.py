"""One run directory, as far as its manifest and journals tell."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.runs.job_ranks import JobRank, JobRanks
from gpuprof_auto.outside.runs.manifest import Manifest, read_manifest
from gpuprof_auto.outside.runs.processes import Process, read_processes
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import LayersNamed, WorkerReady


@dataclass(frozen=True)
class Run:
    directory: RunDirectory
    manifest: Manifest
    workers: list[tuple[JobRank, Process]]
    others: list[Process]  # such as the front end

    @property
    def processes(self) -> list[Process]:
        return [*(process for _, process in self.workers), *self.others]

    @cached_property
    def layer_heads(self) -> set[str]:
        return {
            head for process in self.processes for named in process.every(LayersNamed) for head in named.heads
        }


def read_run(directory: RunDirectory, job_ranks: JobRanks) -> Run:
    run, processes = Run(directory, read_manifest(directory), [], []), read_processes(directory)
    readies = [process.last(WorkerReady) for process in processes]
    lone_workers = Counter(ready.rank.label for ready in readies if ready and ready.rank.world_size == 1)
    for process, ready in zip(processes, readies, strict=True):
        if ready is None:
            run.others.append(process)
            continue
        is_repeat = ready.rank.world_size == 1 and bool(run.workers)  # a server of its own
        place = process.folder.path if is_repeat else directory.path
        pid = process.folder.pid if lone_workers[ready.rank.label] > 1 else None
        run.workers.append((job_ranks.add(place, ready.rank, process.folder.host, pid), process))
    return run


def is_run(path: Path) -> bool:
    return RunDirectory(path).exists()


def runs_or_itself(path: Path) -> list[Path]:
    """A folder may hold a run for each node of one job."""
    if path.name == RunDirectory(path).manifest.name and is_run(path.parent):
        return [path.parent]
    runs = [] if is_run(path) or not path.is_dir() else sorted(filter(is_run, path.iterdir()))
    labels = [label for run in runs for label in {w.label for w in read_manifest(RunDirectory(run)).ranks}]
    if len(set(labels)) < len(labels):
        raise InputError(f"{path} holds {len(runs)} runs: name those that you mean, such as {runs[-1]}")
    return runs or [path]
