"""The step logs and traces that PATH arguments stand for. They are read one at a time, to bound memory."""

import time
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside import progress
from gpuprof_auto.outside.evidence.activity import LogActivity, TraceActivity
from gpuprof_auto.outside.evidence.intervals import IntervalSet
from gpuprof_auto.outside.evidence.labels import steps_of
from gpuprof_auto.outside.evidence.logged import read_logged
from gpuprof_auto.outside.evidence.losses import describe_losses
from gpuprof_auto.outside.evidence.process_events import ProcessEvents, split_by_process
from gpuprof_auto.outside.evidence.traced import TraceContext, read_traced
from gpuprof_auto.outside.files import noting_failure
from gpuprof_auto.outside.graphs.captured import captured_graphs
from gpuprof_auto.outside.graphs.library import GraphLibrary
from gpuprof_auto.outside.period import WHOLE_RUN, Period
from gpuprof_auto.outside.readers.archives import file_on_disk
from gpuprof_auto.outside.readers.discovery import find_traces, traces_in
from gpuprof_auto.outside.readers.formats import read_trace
from gpuprof_auto.outside.runs.damage import find_damage
from gpuprof_auto.outside.runs.heartbeat import Heartbeat
from gpuprof_auto.outside.runs.job_ranks import FirstRanks, JobRank, JobRanks
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.outside.runs.request_log import RequestLog
from gpuprof_auto.outside.runs.run import Run, is_run, read_run, runs_or_itself
from gpuprof_auto.outside.runs.step_log import StepLog, extent_of, read_end_of_log, read_header, read_step_log
from gpuprof_auto.outside.traces.collectives import find_collectives
from gpuprof_auto.outside.traces.columns import NOT_FOUND
from gpuprof_auto.outside.traces.identity import TraceIdentity, axes_in, identities_of, label_of_process
from gpuprof_auto.outside.traces.model import GPU_WORK, KERNEL, Trace
from gpuprof_auto.outside.words import as_ms, counted
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import ModelFound, ProcessStarted


@dataclass(frozen=True)
class OperatorTotal:
    name: str
    kernels: int
    gpu_ms: float


@dataclass(frozen=True)
class TraceFile:
    file: str
    kernels: int
    gpu_busy_ms: float
    gpu_span_ms: float
    collectives: int
    repairs: list[str]
    lost_launches: int  # whose kernels are missing, all or some
    layers: int | None
    graph_kernels: int
    named_graph_kernels: int
    operators: list[OperatorTotal]  # the longest first


class Sources:
    def __init__(self, paths: Sequence[Path], graphs: GraphLibrary | None = None) -> None:
        self.problems: list[str] = []  # with parts of a run; the rest of it is still read
        self._request_logs: dict[Path, RequestLog | None] = {}
        self.period = WHOLE_RUN
        self.left_out: Container[Path] = ()
        self.unread: list[Path] = []  # traces outside any run
        self.graphs, self._job_ranks = graphs or GraphLibrary(), JobRanks()
        paths = list({path.resolve(): path for given in paths for path in runs_or_itself(given)}.values())
        self.paths = paths
        self.runs = [read_run(RunDirectory(path), self._job_ranks) for path in paths if is_run(path)]
        for run in self.runs:
            self.problems += find_damage(run.directory, run.processes)
        self._loose = list(find_traces(path for path in paths if not is_run(path)))

    def during(self, period: Period, left_out: Container[Path] = ()) -> "Sources":
        """`left_out` are traces of the runs."""
        part = copy(self)
        part.period, part.left_out, part._request_logs = period, left_out, {}
        vars(part).pop("_files", None)
        return part

    def life(self) -> Period:
        """Up to now, or to the last that was logged. It ends at 0 if there is no step log."""
        firsts_ns, lasts_ns = [], []
        for process in filter(Process.has_step_log, self.processes):
            with suppress(InputError):  # reading it tells
                first_ns, _, last_ns = extent_of(process.folder.step_log)
                started = process.last(ProcessStarted)
                firsts_ns.append(min(first_ns, (started and started.unix_time_ns) or first_ns))
                lasts_ns.append(max(last_ns, Heartbeat.of(process.folder).unix_ns))
                if process.folder.is_alive():
                    lasts_ns.append(time.time_ns())
        return Period(min(firsts_ns, default=0), max(lasts_ns, default=0))

    @property
    def workers(self) -> list[tuple[JobRank, Process]]:
        return [worker for run in self.runs for worker in run.workers]

    @property
    def processes(self) -> list[Process]:
        return [process for run in self.runs for process in run.processes]

    @property
    def has_loose_traces(self) -> bool:
        return bool(self._loose)

    @cached_property
    def _files(self) -> dict[Path, Run | None]:
        files: dict[Path, Run | None] = {
            file: run
            for run in self.runs
            for file in traces_in(run.directory.path)
            if file not in self.left_out
        }
        taken = {file.resolve() for file in (*files, *self.graphs.given)}
        return files | {file: None for file in self._loose if file.resolve() not in taken}

    @property
    def ranks(self) -> list[JobRank]:
        """Whole once the traces have been read."""
        return self._job_ranks.ranks

    @property
    def files(self) -> list[Path]:
        manifests = (run.directory.manifest for run in self.runs)
        return [*map(file_on_disk, self._files), *filter(Path.exists, manifests)]

    @property
    def models(self) -> dict[JobRank, ModelFound]:
        """Each worker's largest, since it may also have one that drafts."""
        found = {rank: log.every(ModelFound) for rank, log in self.workers}
        return {
            rank: max(own, key=lambda m: m.layer_bytes + m.expert_bytes) for rank, own in found.items() if own
        }

    def logs(self, only_leaders: bool = False) -> Iterator[LogActivity]:
        workers, leaders = sorted(self.workers, key=lambda worker: worker[0].order), FirstRanks()
        for done, (rank, process) in enumerate(workers):
            progress.report("reading step logs", done, len(workers))
            if only_leaders and not leaders.includes(rank):
                continue
            logged = read_logged(rank, log) if (log := self.step_log_of(process)) else None
            if logged and self.period != WHOLE_RUN:
                logged = logged.during(self.period)
            if logged:
                yield logged

    def step_log_of(self, process: Process, last_s: float | None = None) -> StepLog | None:
        """For the period, or else its last seconds."""
        with noting_failure(path := process.folder.step_log, self.problems):
            if process.has_step_log():
                log = read_end_of_log(path, last_s) if last_s else read_step_log(path, self.period)
                self._request_logs[process.folder.path] = RequestLog.of(process, log, self.period.until_ns)
                return log
        return None

    def request_logs(self, last_s: float | None = None) -> list[RequestLog]:
        """Ask after `logs`, so that no file is read twice."""
        for process in self.processes:
            if process.folder.path not in self._request_logs and _may_have_requests(process):
                self.step_log_of(process, last_s)
        return [log for process in self.processes if (log := self._request_logs.get(process.folder.path))]

    def traces(self) -> Iterator[tuple[TraceFile, list[TraceActivity]]]:
        """A file that cannot be read is left out, unless there is nothing else. So is a front end's."""
        front_ends, errors, has_ranks = [], [], False
        for identity, run in zip(identities_of(self._files), self._files.values(), strict=True):
            try:
                described, traced, is_front_end = self._read_file(identity, run)
            except InputError as error:
                errors.append(error)
                self.unread += [] if run else [identity.path]
                continue
            if is_front_end:
                front_ends.append((described, traced))
            else:
                has_ranks = True
                yield described, traced
        if errors and not (has_ranks or front_ends or self.runs):
            raise errors[0]
        self.problems += [f"left out {error}" for error in errors] + self.graphs.problems
        yield from ((described, [] if has_ranks else traced) for described, traced in front_ends)

    def _read_file(
        self, identity: TraceIdentity, run: Run | None
    ) -> tuple[TraceFile, list[TraceActivity], bool]:
        trace = read_trace(file := identity.path)
        identity, processes = identity.with_header(trace.header), list(split_by_process(trace))
        capture = next((c for c in run.manifest.captures if c.file == file.name), None) if run else None
        numbers = [step.number for step in capture.steps] if capture else []
        known = TraceContext(file, identity.capture, numbers, run.layer_heads if run else set(), self.graphs)
        only_builds_graphs = _only_builds_graphs(trace, processes[0])
        is_front_end = run is None and (only_builds_graphs or _is_front_end(trace, identity, processes[0]))
        traced = []
        for index, process in enumerate(processes):
            if is_front_end:
                rank = JobRank(job=NOT_FOUND, host=identity.host, place=file, is_named=False)
            else:
                rank = _worker_of(run, trace, process, capture.rank if capture else None) or self._rank(
                    trace, identity, processes, index
                )
            traced.append(read_traced(trace, process, rank, known))
        if only_builds_graphs:
            traced = [replace(one, lacks_kernels=np.ones(len(one.steps), bool)) for one in traced]
            self.problems.append(
                f"{file}: its launches build graphs and run nothing; it is for --graph-capture"
            )
        self.problems += [f"{file}: {doubt}" for doubt in _doubts(traced)]
        return _describe_file(file, trace, traced), traced, is_front_end

    def _rank(
        self, trace: Trace, identity: TraceIdentity, processes: list[ProcessEvents], index: int
    ) -> JobRank:
        if (pid := processes[index].pid) is not None:
            axes = axes_in(label := label_of_process(trace.tracks, pid))
            world_size = max(len(processes), (identity.world_size or 0) if label else 0)
            rank = _rank_of(axes, axes["TP"] if list(axes) == ["TP"] else index, world_size)
            return self._job_ranks.add(identity.path, rank, identity.host)
        if identity.is_rank:
            number = identity.axes.get("TP", 0) if identity.number is None else identity.number
            rank = _rank_of(identity.axes, number, identity.world_size or 1)
            return self._job_ranks.add(identity.path.parent, rank, identity.host)
        process = identity.path.parent, identity.process_name, identity.host
        return self._job_ranks.add_unnamed(process, identity.path, identity.host)


def _may_have_requests(process: Process) -> bool:
    try:
        regions = read_header(process.folder.step_log).regions if process.has_step_log() else []
    except InputError:
        return True  # reading it tells of the damage
    return any(region.used for region in regions if region.kind == "request_events")


def _worker_of(run: Run | None, trace: Trace, process: ProcessEvents, number: int | None) -> JobRank | None:
    pids = {track.pid for track in trace.tracks.all} if process.pid is None else {process.pid}
    if run:
        for rank, log in run.workers:
            started = log.last(ProcessStarted)
            if started and started.pid in pids and number in (None, rank.number):
                return rank
    return None


def _rank_of(axes: dict[str, int], number: int, world_size: int) -> Rank:
    return Rank(number, world_size, axes.get("TP", number), axes.get("DP"), axes.get("PP"), axes.get("EP"))


def _is_front_end(trace: Trace, identity: TraceIdentity, process: ProcessEvents) -> bool:
    """Or of any other process that shows no sign of being a rank."""
    if identity.is_front_end or len(process.work) or identity.is_rank:
        return identity.is_front_end
    return steps_of(trace, process) is None and not find_collectives(trace).any()


def _only_builds_graphs(trace: Trace, process: ProcessEvents) -> bool:
    return sum(len(graph.kernels) for graph in captured_graphs(trace)) > len(process.work)


def _doubts(traced: list[TraceActivity]) -> Iterator[str]:
    if lost := describe_losses([one.losses for one in traced]):
        yield f"{lost}; the GPU was busier than it shows"
    stepped = [one.lacks_kernels for one in traced if one.has_steps]
    if lacking := sum(int(own.sum()) for own in stepped):
        steps = counted(sum(map(len, stepped)), "step")
        yield f"in {lacking:,} of its {steps} kernels are missing or have bad times, so no verdict uses those"


def _describe_file(file: Path, trace: Trace, traced: list[TraceActivity]) -> TraceFile:
    work = trace.events[trace.slices_of(*GPU_WORK)]
    busy = IntervalSet(work.start_ns, work.end_ns)
    return TraceFile(
        file=str(file),
        kernels=int(trace.slices_of(KERNEL).sum()),
        gpu_busy_ms=busy.total_ns / 1e6,
        gpu_span_ms=int(busy.end_ns[-1] - busy.start_ns[0]) / 1e6 if len(work) else 0.0,
        collectives=sum(len(process.collectives.name) for process in traced),
        repairs=trace.describe_repairs(),
        lost_launches=sum(len(process.losses.lost) for process in traced),
        layers=next((process.named.layers for process in traced if process.named.layers), None),
        graph_kernels=sum(process.named.replayed_kernels for process in traced),
        named_graph_kernels=sum(process.named.named_graph_kernels for process in traced),
        operators=_operator_totals(traced),
    )


def _operator_totals(traced: list[TraceActivity]) -> list[OperatorTotal]:
    ns, kernels = Counter[str](), Counter[str]()
    for process in traced:
        by_operator, every = process.named.launched.by(lambda one: one.operator), np.ones(len(process.steps))
        ns.update(by_operator.totals(every))
        kernels.update(by_operator.counts(every))
    return [OperatorTotal(name, int(kernels[name]), as_ms(total)) for name, total in ns.most_common() if name]
