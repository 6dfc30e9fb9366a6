"""The step logs and traces that PATH arguments stand for. They are read one at a time, to bound memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside import progress
from gpuprof_auto.outside.evidence.activity import Logged, Traced
from gpuprof_auto.outside.evidence.intervals import Cover
from gpuprof_auto.outside.evidence.logged import read_logged
from gpuprof_auto.outside.evidence.losses import describe_losses
from gpuprof_auto.outside.evidence.members import Member, Roster
from gpuprof_auto.outside.evidence.processes import Process, split_by_process
from gpuprof_auto.outside.evidence.traced import read_traced
from gpuprof_auto.outside.files import noting_failure
from gpuprof_auto.outside.finish.damage import find_damage
from gpuprof_auto.outside.finish.journals import ProcessLog, read_journals
from gpuprof_auto.outside.finish.manifest import Manifest, read_manifest
from gpuprof_auto.outside.readers.discovery import find_traces, traces_in
from gpuprof_auto.outside.readers.formats import read_trace
from gpuprof_auto.outside.steps.reader import StepLog, read_step_log
from gpuprof_auto.outside.traces.model import GPU_WORK, KERNEL, Trace
from gpuprof_auto.outside.traces.origin import Origin
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import LayersNamed, ProcessStarted, WorkerReady


@dataclass(frozen=True)
class Run:
    directory: RunDirectory
    manifest: Manifest
    workers: list[tuple[Member, ProcessLog]]
    others: list[ProcessLog]  # such as the front end

    @cached_property
    def layer_heads(self) -> set[str]:
        logs = [*(log for _, log in self.workers), *self.others]
        return {head for log in logs for named in log.every(LayersNamed) for head in named.heads}


@dataclass(frozen=True)
class TraceFile:
    file: str
    kernels: int
    gpu_busy_ms: float
    gpu_span_ms: float
    collectives: int
    repairs: list[str]
    lost_launches: int  # whose kernels are missing, all or some


class Sources:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.problems: list[str] = []  # with parts of a run; the rest of it is still read
        self._roster = Roster()
        paths = list({path.resolve(): path for given in paths for path in _runs_or_itself(given)}.values())
        self.runs = [self._read_run(RunDirectory(path)) for path in paths if _is_run(path)]
        self._files: dict[Path, Run | None] = {
            f: run for run in self.runs for f in traces_in(run.directory.path)
        }
        in_runs = {file.resolve() for file in self._files}
        loose = find_traces(path for path in paths if not _is_run(path))
        self._files |= {file: None for file in loose if file.resolve() not in in_runs}

    @property
    def members(self) -> list[Member]:
        """Whole once the traces have been read."""
        return self._roster.members

    @property
    def files(self) -> list[Path]:
        manifests = (run.directory.manifest for run in self.runs)
        return [*self._files, *filter(Path.exists, manifests)]

    def logs(self) -> Iterator[Logged]:
        workers = [worker for run in self.runs for worker in run.workers]
        for done, (member, process) in enumerate(sorted(workers, key=lambda worker: worker[0].order)):
            progress.report("reading step logs", done, len(workers))
            if (log := self.step_log_of(process)) and (logged := read_logged(member, log)):
                yield logged

    def step_log_of(self, process: ProcessLog) -> StepLog | None:
        with noting_failure(process.folder.step_log, self.problems):
            if process.has_step_log():
                return read_step_log(process.folder.step_log)
        return None

    def traces(self) -> Iterator[tuple[TraceFile, list[Traced]]]:
        for file, run in self._files.items():
            try:
                yield self._read_file(file, run)
            except InputError as error:
                if run is None:
                    raise
                self.problems.append(str(error))

    def _read_run(self, directory: RunDirectory) -> Run:
        run = Run(directory, read_manifest(directory), [], [])
        self.problems += find_damage(directory, logs := read_journals(directory))
        for process in logs:
            if ready := process.last(WorkerReady):
                is_repeat = ready.rank.world_size == 1 and bool(run.workers)  # a server of its own
                place = process.folder.path if is_repeat else directory.path
                run.workers.append((self._roster.member(place, ready.rank, process.folder.host), process))
            else:
                run.others.append(process)
        return run

    def _read_file(self, file: Path, run: Run | None) -> tuple[TraceFile, list[Traced]]:
        trace = read_trace(file)
        origin, processes = Origin.from_name(file).with_header(trace.header), list(split_by_process(trace))
        capture = next((c for c in run.manifest.captures if c.file == file.name), None) if run else None
        numbers = [step.number for step in capture.steps] if capture else []
        layer_heads = run.layer_heads if run else set()
        traced = []
        for index, process in enumerate(processes):
            member = _worker_of(
                run, trace, process, capture.rank if capture else None
            ) or self._roster.member(*_place_and_rank(origin, index, len(processes)), origin.host)
            traced.append(read_traced(trace, process, member, origin.capture, numbers, layer_heads))
        if lost := describe_losses([one.losses for one in traced]):
            self.problems.append(f"{file}: {lost}; the GPU was busier than it shows")
        return _describe_file(file, trace, traced), traced


def _is_run(path: Path) -> bool:
    return RunDirectory(path).exists()


def _runs_or_itself(path: Path) -> list[Path]:
    """A folder may hold a run for each node of one job."""
    if path.name == RunDirectory(path).manifest.name and _is_run(path.parent):
        return [path.parent]
    runs = [] if _is_run(path) or not path.is_dir() else sorted(filter(_is_run, path.iterdir()))
    labels = [label for run in runs for label in {w.label for w in read_manifest(RunDirectory(run)).ranks}]
    if len(set(labels)) < len(labels):
        raise InputError(f"{path} holds {len(runs)} runs: name those that you mean, such as {runs[-1]}")
    return runs or [path]


def _worker_of(run: Run | None, trace: Trace, process: Process, rank: int | None) -> Member | None:
    pids = {track.pid for track in trace.tracks.all} if process.pid is None else {process.pid}
    for member, log in run.workers if run else ():
        started = log.last(ProcessStarted)
        if started and started.pid in pids and rank in (None, member.rank.number):
            return member
    return None


def _place_and_rank(origin: Origin, index: int, processes: int) -> tuple[Path, Rank]:
    if processes > 1 or not origin.is_rank:
        return origin.path, Rank(index, processes, tp=index)
    number = origin.axes.get("TP", 0) if origin.number is None else origin.number
    dp, pp, ep = (origin.axes.get(axis) for axis in ("DP", "PP", "EP"))
    return origin.path.parent, Rank(number, origin.world_size or 1, origin.axes.get("TP", number), dp, pp, ep)


def _describe_file(file: Path, trace: Trace, traced: list[Traced]) -> TraceFile:
    work = trace.events[trace.slices_of(*GPU_WORK)]
    busy = Cover(work.start_ns, work.end_ns)
    return TraceFile(
        file=str(file),
        kernels=int(trace.slices_of(KERNEL).sum()),
        gpu_busy_ms=busy.total_ns / 1e6,
        gpu_span_ms=int(busy.end_ns[-1] - busy.start_ns[0]) / 1e6 if len(work) else 0.0,
        collectives=sum(len(process.collectives.name) for process in traced),
        repairs=trace.describe_repairs(),
        lost_launches=sum(len(process.losses.lost) for process in traced),
    )
