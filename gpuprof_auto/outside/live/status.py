"""What each worker is doing now."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpuprof_auto.outside.evidence.logged import read_steps
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.files import noting_failure
from gpuprof_auto.outside.finish.journals import ProcessLog, read_journals
from gpuprof_auto.outside.finish.manifest import read_manifest
from gpuprof_auto.outside.steps.reader import StepLog, read_step_log
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import ProcessStarted, WorkerReady
from gpuprof_auto.rundir.tally import read_heartbeat_ns
from gpuprof_auto.settings.windows import STAGES

_RECENT_NS = 10 * 10**9
_SILENT_S = 2
_SILENT_ON_ANOTHER_HOST_S = 60  # its mapped pages reach shared storage only as they are written back
_STUCK_S = 10


@dataclass(frozen=True)
class OpenSpan:
    name: str
    age_s: float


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


def read_status(run: RunDirectory, problems: list[str] | None = None) -> list[RankStatus]:
    """Adds to `problems` the files that cannot be read."""
    read_manifest(run)
    found = (rank_status(log, [] if problems is None else problems) for log in read_journals(run))
    return sorted(filter(None, found), key=lambda status: (status.rank, not status.alive))


def rank_status(log: ProcessLog, problems: list[str]) -> RankStatus | None:
    worker, process, folder = log.last(WorkerReady), log.last(ProcessStarted), log.folder
    if worker is None or process is None:
        return None
    alive = folder.is_alive()
    step = sum(totals.steps for totals in log.totals().values())
    armed = [str(window.window) for window in log.open_windows()] if alive else []
    status = RankStatus(
        worker.rank.number, worker.rank.label, process.host, process.pid, alive, "running", step, armed
    )
    silent_s = 0.0
    with noting_failure(folder.tally, problems):
        if folder.tally.is_file():
            silent_s = (time.time_ns() - read_heartbeat_ns(folder.tally)) / 1e9
    with noting_failure(folder.step_log, problems):
        if log.has_step_log():
            _add_recent_steps(status, folder.step_log, is_local=folder.local_pid is not None)
    if not alive:
        status.state = "ended"
    elif folder.local_pid and _is_stopped(folder.local_pid):
        status.state = "stopped"
    elif silent_s > (_SILENT_S if folder.local_pid else _SILENT_ON_ANOTHER_HOST_S):
        status.state = "not_responding"
    return status


def _add_recent_steps(status: RankStatus, path: Path, is_local: bool) -> None:
    now_ns = time.monotonic_ns() if is_local else time.time_ns()  # first, since reading outlasts many steps
    log = read_step_log(path)
    records = np.concatenate([log.spans[log.spans["end_ns"] == 0], log.idle_spans, log.pauses])
    steps = log.steps
    if not status.alive:
        now_ns = max(int(r[end].max(initial=0)) for r in (records, steps) for end in ("start_ns", "end_ns"))
    elif not is_local:
        now_ns -= log.header.unix_minus_monotonic_ns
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
        status.steps_per_s = round(
            len(recent) * 1e9 / max(min(_RECENT_NS, now_ns - int(steps["start_ns"][0])), 1), 2
        )
        status.stage_mix = {
            STAGES[s]: round(n / len(recent), 3) for s, n in sorted(Counter(recent.stage.tolist()).items())
        }
        is_timed = (recent.device_ns >= 0) | (recent.device_ns < 0).all()  # the GPU is still at the latest
        percentiles_ms = np.percentile(recent.time_ns[is_timed], [50, 99]) / 1e6
        status.p50_ms, status.p99_ms = (round(float(value), 3) for value in percentiles_ms)
    if at_work_ns := [ns for ns, _ in in_flight] + _waits_for_results(log):
        status.state = "stuck" if now_ns - min(at_work_ns) > _STUCK_S * 1e9 else "running"
    elif not len(recent) or now_ns - int(recent.end_ns.max()) > 10**9:
        status.state = "idle"


def _waits_for_results(log: StepLog) -> list[int]:
    """When they began. A host that runs ahead meets a hung GPU between its steps."""
    roles, spans = Roles.of(log.roles), log.spans[log.spans["end_ns"] == 0]
    return [
        int(span["start_ns"]) for span in spans if roles.get(log.name(span["name"])) in ("sample", "results")
    ]


def _is_stopped(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")
    return False
