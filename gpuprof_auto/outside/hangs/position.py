"""Where one rank stands, from its heartbeat, its step log and the state of its process."""

import re
from dataclasses import dataclass

import numpy as np

from gpuprof_auto.outside.evidence.logged import read_steps
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.hangs.record import DEAD, GIL, NOT_RESPONDING, STOPPED
from gpuprof_auto.outside.runs.heartbeat import (
    SHORTEST_HANG_S,
    SILENT_ON_ANOTHER_HOST_S,
    Heartbeat,
    is_stopped,
)
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.outside.runs.step_log import StepLog
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.rundir import step_log
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import PhaseBegan, PhaseEnded
from gpuprof_auto.rundir.tally import Standstill
from gpuprof_auto.settings.windows import STAGES

PROGRESSING, AT_STANDSTILL = "moving", "standing"  # or a reason for a hang

_STILL_S = 5  # ranks come to a halt one after another
_SLOWER = 4  # times what a step should take
_FIRST_STEP_S, _LONGEST_S = 120, 240  # engines' watchdogs allow 300
_LATEST_STEPS = 1000
_LONG_PAUSES = {step_log.TORCH_COMPILE: "compiling", step_log.TRITON_COMPILE: "compiling"}
_CAPTURES = (step_log.CAPTURE_START, step_log.CAPTURE_STOP)
# A stack that suggests long work buys time, but is no proof of it.
_LONG_FRAMES = re.compile(
    r"_inductor/compile_fx|cpp_extension|file_baton|jit/core\.py|deep_gemm\S* \w*compile| do_bench"
    r"|torch/serialization|distributed/checkpoint/|safetensors/|model_loader/| from_pretrained"
)


@dataclass(frozen=True)
class Position:
    rank: Rank
    host: str
    pid: int
    state: str
    since_ns: int  # Unix time
    seconds: float
    standstill: Standstill | None
    thread: int = 0  # that steps
    progress: tuple[int, bool] = (0, True)  # its latest step, and whether that has ended
    place: str = "before its first step"
    has_work: bool = False
    is_stepping: bool = False
    long_work: str | None = None  # long work that is no hang
    timeout_s: float = _FIRST_STEP_S

    @property
    def collective(self) -> str | None:
        return self.standstill.collective if self.standstill and self.state == AT_STANDSTILL else None

    @property
    def waits_for_gpu(self) -> bool:
        return bool(
            self.standstill
            and self.state == AT_STANDSTILL
            and self.standstill.waits_for_gpu
            and not self.collective
        )

    @property
    def stack(self) -> str | None:
        return self.standstill.stack if self.standstill and self.state == AT_STANDSTILL else None


def position_of(rank: Rank, process: Process, log: StepLog | None, now_ns: int, is_live: bool) -> Position:
    """`now_ns` is the last heartbeat of a job that is no longer live."""
    folder, heartbeat = process.folder, Heartbeat.of(process.folder)
    steps = log.steps if log else ()
    last_step_ns = 0
    if log and len(steps):
        last_step_ns = log.header.unix_minus_monotonic_ns + int(
            max(log.steps[-1][end] for end in ("start_ns", "end_ns"))
        )
        if (
            heartbeat.standstill and last_step_ns > heartbeat.since_ns + _STILL_S * 1e9
        ):  # it has gone on since
            heartbeat = heartbeat._replace(standstill=None)
    state, since_ns = _state(process, heartbeat, now_ns, is_live), heartbeat.since_ns
    seconds = (
        heartbeat.standstill.seconds
        if heartbeat.standstill and state == AT_STANDSTILL
        else (now_ns - since_ns) / 1e9
    )
    if state in (STOPPED, GIL):  # it may have had nothing to do before
        since_ns, seconds = heartbeat.unix_ns, (now_ns - heartbeat.unix_ns) / 1e9
    known = rank, folder.host, folder.pid, state, since_ns, seconds, heartbeat.standstill
    if log is None:
        return Position(
            *known,
            place="a place that only a step log would show",
            has_work=bool(heartbeat.standstill and heartbeat.standstill.has_work),
        )
    if not len(steps):
        return Position(*known, long_work="starting up")
    latest, roles = log.steps[-1], Roles.of(log.roles)
    is_open = not latest["end_ns"]
    busy, idle = (
        _open_names(log, own[own["thread"] == latest["thread"]]) for own in (log.spans, log.idle_spans)
    )
    pauses = _open_names(log, log.pauses)
    step = f"step {latest['number']} ({STAGES[latest['stage']]})"
    is_ours = bool(is_open and latest["is_captured"]) or any(name in _CAPTURES for name in pauses)
    may_be_long = is_ours or bool(heartbeat.standstill and _LONG_FRAMES.search(heartbeat.standstill.stack))
    return Position(
        *known,
        thread=int(latest["thread"]),
        progress=(int(latest["number"]), not is_open),
        place=" > ".join([step if is_open else f"the gap after {step}", *busy, *idle, *pauses]),
        has_work=is_open or _has_work({roles.get(name) for name in busy}, heartbeat.standstill, state),
        is_stepping=state == PROGRESSING and (is_open or heartbeat.unix_ns - last_step_ns < _STILL_S * 1e9),
        long_work=_long_work(process, log, [*busy, *idle], pauses, heartbeat.standstill),
        timeout_s=max(_patience_s(log), _LONGEST_S if may_be_long else 0),
    )


def _state(process: Process, heartbeat: Heartbeat, now_ns: int, is_live: bool) -> str:
    pid = process.folder.local_pid if is_live else None
    if pid and not process.folder.is_alive():
        return DEAD
    if pid and heartbeat.is_silent(now_ns, _STILL_S):
        return STOPPED if is_stopped(pid) else GIL
    if heartbeat.is_silent(now_ns, SILENT_ON_ANOTHER_HOST_S if is_live else SHORTEST_HANG_S):
        return NOT_RESPONDING
    return AT_STANDSTILL if heartbeat.standstill and heartbeat.standstill.seconds >= _STILL_S else PROGRESSING


def _open_names(log: StepLog, records: Column) -> list[str]:
    return [log.name(code) for code in records["name"][records["end_ns"] == 0].tolist()]


def _has_work(roles: set[str | None], standstill: Standstill | None, state: str) -> bool:
    """Between steps. An engine that waits outside its own spans may have been paused."""
    if roles & {"forward", "sample", "results"}:
        return True
    if standstill is None:
        return "schedule" in roles and state != PROGRESSING
    return standstill.has_work and bool(
        "schedule" in roles or standstill.collective or standstill.waits_for_gpu
    )


def _long_work(
    process: Process, log: StepLog, spans: list[str], pauses: list[str], standstill: Standstill | None
) -> str | None:
    ended = {phase.number for phase in process.every(PhaseEnded)}
    excuses = [
        f"in {phase.name}"
        for phase in process.every(PhaseBegan)
        if phase.number not in ended and phase.name in spans
    ]
    excuses += filter(None, map(_LONG_PAUSES.get, pauses))
    roles = Roles.of(log.roles)
    excuses += [f"in {name}" for name in spans if roles.get(name) in ("sleep", "wake")]
    sleep_ns, wake_ns = (_latest_ns(log, roles.names(role)) for role in ("sleep", "wake"))
    if sleep_ns > max(wake_ns, log.steps["start_ns"][-1]):
        excuses.append("asleep")
    if standstill and standstill.captures_graph:
        excuses.append("capturing a graph")
    return next(iter(excuses), None)


def _latest_ns(log: StepLog, names: tuple[str, ...]) -> int:
    codes = [code for code, name in enumerate(log.names) if name in names]
    return max(
        int(own["start_ns"][np.isin(own["name"], codes)].max(initial=0))
        for own in (log.spans, log.idle_spans)
    )


def _patience_s(log: StepLog) -> float:
    """By the steps that the host or the GPU may still be at."""
    records = log.steps[-_LATEST_STEPS:]
    timed = np.flatnonzero(records["device_ns"] >= 0)
    is_under_way = records["end_ns"] == 0
    is_under_way[timed[-1] + 1 if len(timed) else len(records) :] = True
    earlier = read_steps(log)
    earlier = earlier[~np.isin(earlier.number, records["number"][is_under_way])]
    usual_s = by_size_s = 0.0
    for step in records[is_under_way]:
        alike = earlier[earlier.stage == step["stage"]][-_LATEST_STEPS:]
        if not len(alike):
            return _FIRST_STEP_S
        tokens, context = (
            0 if step[size] == step_log.UNKNOWN_COUNT else int(step[size]) for size in ("tokens", "context")
        )
        usual_s += float(np.median(alike.time_ns)) / 1e9
        if STAGES[step["stage"]] in ("prefill", "mixed") and not tokens:
            return max(_FIRST_STEP_S, _SLOWER * usual_s)
        if STAGES[step["stage"]] != "decode":
            # At worst, time grows with the pairs that attention multiplies.
            pairs = alike.tokens.clip(min=1) * np.maximum(alike.context, alike.tokens).clip(min=1).astype(
                float
            )
            by_size_s += (
                float((alike.time_ns * (tokens * max(context, tokens) / pairs).clip(min=1)).min()) / 1e9
            )
    return max(SHORTEST_HANG_S, _SLOWER * usual_s, min(_SLOWER * by_size_s, _LONGEST_S))
