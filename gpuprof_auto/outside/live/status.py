"""What each worker is doing now."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuprof_auto.outside.evidence.logged import read_steps
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.evidence.steps import Steps
from gpuprof_auto.outside.hangs.find import present_hang
from gpuprof_auto.outside.hangs.record import Hang
from gpuprof_auto.outside.health.answer import Gpus, describe_clock
from gpuprof_auto.outside.health.samples import UNKNOWN, Sample
from gpuprof_auto.outside.live.serving import SchedulerStatus, read_schedulers
from gpuprof_auto.outside.runs.heartbeat import SILENT_ON_ANOTHER_HOST_S, Heartbeat, is_stopped
from gpuprof_auto.outside.runs.manifest import read_manifest
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.outside.runs.step_log import StepLog
from gpuprof_auto.outside.startup import Startup, read_startup
from gpuprof_auto.outside.traces.columns import groups
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import ProcessStarted, WorkerReady
from gpuprof_auto.rundir.tally import step_count
from gpuprof_auto.settings.windows import STAGES

_RECENT_NS = 10 * 10**9
_READ_S = 12
_SILENT_S = 2
_STUCK_S = 10


@dataclass(frozen=True)
class OpenSpan:
    name: str
    age_s: float


@dataclass(frozen=True)
class StageRates:
    steps_per_s: float
    tokens_per_s: float | None
    p50_ms: float
    p99_ms: float


@dataclass(frozen=True)
class GpuStatus:
    clock_mhz: int | None
    max_clock_mhz: int | None
    temperature_c: int | None
    power_w: int | None
    description: str


@dataclass
class RankStatus:
    rank: int
    label: str
    host: str
    pid: int
    alive: bool
    state: str  # running, idle, stuck, stopped, not_responding or ended
    step: int
    armed_windows: list[str]
    steps_per_s: float = 0.0
    stage_mix: dict[str, float] = field(default_factory=dict)
    p50_ms: float | None = None
    p99_ms: float | None = None
    open_spans: list[OpenSpan] = field(default_factory=list)  # outermost first
    stages: dict[str, StageRates] = field(default_factory=dict)
    gpu: GpuStatus | None = None


@dataclass(frozen=True)
class Status:
    schema: int
    hang: Hang | None
    schedulers: list[SchedulerStatus]
    ranks: list[RankStatus]
    startup: Startup | None = None  # while it lasts


def read_status(runs: Sequence[RunDirectory], problems: list[str]) -> Status:
    """Adds to `problems` the files that cannot be read."""
    for run in runs:
        read_manifest(run)
    sources = Sources([run.path for run in runs if run.exists()])
    known = len(sources.problems)
    samples = Gpus(sources).latest()
    found = [_rank_status(log, sources, samples.get(rank.name)) for rank, log in sources.workers]
    ranks = sorted(filter(None, found), key=lambda status: (status.rank, not status.alive))
    schedulers = read_schedulers(sources.request_logs(_READ_S))
    status = Status(1, present_hang(sources), schedulers, ranks, _startup(sources))
    problems += sources.problems[known:]
    return status


def _startup(sources: Sources) -> Startup | None:
    live = [process for process in sources.processes if not process.had_ended]
    if any(process.totals() for process in live):
        return None
    is_first_life = not any(process.totals() for process in sources.processes)
    return read_startup(live, [run.manifest for run in sources.runs if is_first_life])


def _gpu_status(sample: Sample) -> GpuStatus:
    values = sample.clock_mhz, sample.max_clock_mhz, sample.temperature_c, sample.power_w
    clock_mhz, max_clock_mhz, temperature_c, power_w = (
        None if value == UNKNOWN else value for value in values
    )
    parts = [describe_clock(sample)] if clock_mhz and max_clock_mhz else []
    parts += [
        f"{value} {unit}" for value, unit in ((temperature_c, "°C"), (power_w, "W")) if value is not None
    ]
    return GpuStatus(
        clock_mhz, max_clock_mhz, temperature_c, power_w, "; ".join(parts) or "it does not answer"
    )


def _rank_status(process: Process, sources: Sources, sample: Sample | None) -> RankStatus | None:
    worker, started, folder = process.last(WorkerReady), process.last(ProcessStarted), process.folder
    if worker is None or started is None:
        return None
    alive = folder.is_alive()
    step = step_count(process.totals())
    armed = [str(window.window) for window in process.open_windows()] if alive else []
    status = RankStatus(
        worker.rank.number, worker.rank.label, started.host, started.pid, alive, "running", step, armed
    )
    if sample and alive and sample.unix_ns > time.time_ns() - _RECENT_NS:
        status.gpu = _gpu_status(sample)
    is_local, heartbeat = folder.local_pid is not None, Heartbeat.of(folder)
    is_silent = heartbeat.is_silent(time.time_ns(), _SILENT_S if is_local else SILENT_ON_ANOTHER_HOST_S)
    now_ns = (
        time.monotonic_ns() if is_local else heartbeat.unix_ns
    )  # first, since reading outlasts many steps
    if step_log := sources.step_log_of(process, _READ_S):
        _add_recent_steps(
            status, step_log, now_ns if is_local else now_ns - step_log.header.unix_minus_monotonic_ns
        )
    if not alive:
        status.state = "ended"
    elif folder.local_pid and is_stopped(folder.local_pid):
        status.state = "stopped"
    elif is_silent:
        status.state = "not_responding"
    return status


def _add_recent_steps(status: RankStatus, log: StepLog, now_ns: int) -> None:
    records = np.concatenate([log.spans[log.spans["end_ns"] == 0], log.idle_spans, log.pauses])
    steps = log.steps
    if not status.alive:
        now_ns = max(int(r[end].max(initial=0)) for r in (records, steps) for end in ("start_ns", "end_ns"))
    opened = [(int(r["start_ns"]), log.name(r["name"])) for r in records[records["end_ns"] == 0]]
    in_flight = [
        (int(s["start_ns"]), f"step {s['number']} ({STAGES[s['stage']]})")
        for s in steps[steps["end_ns"] == 0]
    ]
    status.open_spans = [
        OpenSpan(name, round(max(now_ns - ns, 0) / 1e9, 3)) for ns, name in sorted(opened + in_flight)
    ]
    ended = read_steps(log)
    recent = ended[ended.end_ns > now_ns - _RECENT_NS]
    if len(recent):
        seconds = max(min(_RECENT_NS, now_ns - int(steps["start_ns"][0])), 1) / 1e9
        whole = _rates(recent, seconds)
        status.steps_per_s, status.p50_ms, status.p99_ms = whole.steps_per_s, whole.p50_ms, whole.p99_ms
        for code, rows in groups(recent.stage, np.arange(len(recent))):
            status.stages[STAGES[code]] = _rates(recent[rows], seconds)
            status.stage_mix[STAGES[code]] = round(len(rows) / len(recent), 3)
    if at_work_ns := [ns for ns, _ in in_flight] + _waits_for_results(log):
        status.state = "stuck" if now_ns - min(at_work_ns) > _STUCK_S * 1e9 else "running"
    elif not len(recent) or now_ns - int(recent.end_ns.max()) > 10**9:
        status.state = "idle"


def _rates(steps: Steps, seconds: float) -> StageRates:
    is_timed = (steps.device_ns >= 0) | (steps.device_ns < 0).all()  # the GPU is still at the latest
    p50_ms, p99_ms = (round(float(ns) / 1e6, 3) for ns in np.percentile(steps.time_ns[is_timed], [50, 99]))
    tokens_per_s = round(int(steps.useful_tokens.sum()) / seconds, 1) if (steps.tokens >= 0).all() else None
    return StageRates(round(len(steps) / seconds, 2), tokens_per_s, p50_ms, p99_ms)


def _waits_for_results(log: StepLog) -> list[int]:
    """When they began. A host that runs ahead meets a hung GPU between its steps."""
    roles, spans = Roles.of(log.roles), log.spans[log.spans["end_ns"] == 0]
    return [
        int(span["start_ns"]) for span in spans if roles.get(log.name(span["name"])) in ("sample", "results")
    ]
