"""What each scheduler has on its hands now."""

from dataclasses import dataclass

import numpy as np

from gpuprof_auto.outside.requests.answer import Percentiles
from gpuprof_auto.outside.requests.lives import UNFINISHED, ProcessRequestEvents, join_events
from gpuprof_auto.outside.requests.served import HostClocks, first_token_ns
from gpuprof_auto.outside.runs.request_log import RequestLog
from gpuprof_auto.rundir.requests import HELD_BY, QUEUED
from gpuprof_auto.rundir.step_log import UNKNOWN_COUNT

_RECENT_NS = 60 * 10**9


@dataclass(frozen=True)
class SchedulerStatus:
    host: str
    pid: int
    running: int
    waiting: int
    held_by: str | None
    cache_use: float | None
    first_tokens: int  # in the last minute
    ttft_ms: Percentiles


def read_schedulers(logs: list[RequestLog]) -> list[SchedulerStatus]:
    clocks, found = HostClocks(logs), []
    now_ns = clocks.now_ns()
    lives, _ = join_events([ProcessRequestEvents(log.events, clocks.of(log)) for log in logs], now_ns)
    for index, log in enumerate(logs):
        if not (log.events["event"] == QUEUED).any():
            continue
        own = lives[lives.scheduler == index]
        times_ns = first_token_ns(own)
        times_ns = times_ns[~np.isnan(times_ns) & (own.answered_ns > now_ns - _RECENT_NS)]
        is_there = (own.finish == UNFINISHED) & (own.left_ns == now_ns)
        running, waiting = (
            int((is_there & own.was_scheduled).sum()),
            int((is_there & ~own.was_scheduled).sum()),
        )
        held_by = cache_use = None
        # An engine that has run out of work may not look at its load again.
        if is_there.any():
            for load in log.loads[-1:]:
                if UNKNOWN_COUNT not in (load["running"], load["waiting"]):
                    running, waiting = int(load["running"]), max(int(load["waiting"]), waiting)
                held_by = HELD_BY[load["held_by"]] if load["held_by"] < len(HELD_BY) else None
        for load in log.loads[-1:]:
            cache_use = round(float(load["cache_use"]), 4) if 0 <= load["cache_use"] <= 1 else None
        folder = log.process.folder
        found.append(
            SchedulerStatus(
                folder.host,
                folder.pid,
                running,
                waiting,
                held_by,
                cache_use,
                len(times_ns),
                Percentiles.of(times_ns),
            )
        )
    return found
