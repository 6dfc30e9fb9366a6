"""Bringing a run's history up to date. It reads only what is new, and any process may do it."""

import math
import time
from contextlib import nullcontext

import numpy as np

from gpuprof_auto.outside import progress
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.files import locked, noting_failure
from gpuprof_auto.outside.health.answer import Gpus
from gpuprof_auto.outside.history.store import State, Store
from gpuprof_auto.outside.history.summarize import summarize
from gpuprof_auto.outside.history.summary import Summary
from gpuprof_auto.outside.period import MINUTE_NS, Period
from gpuprof_auto.outside.runs.job_ranks import FirstRanks
from gpuprof_auto.outside.runs.step_log import next_time, read_header

_SETTLE_NS = 500_000_000  # for the other ranks to end the same step
_SETTLE_ON_ANOTHER_HOST_NS = 75 * 10**9
_LONGEST_WAIT_FOR_A_GPU_NS = MINUTE_NS
_SHORTEST_SKIP_NS = 10 * MINUTE_NS


def refresh(sources: Sources, saves: bool = True, most_s: float = math.inf) -> State | None:
    """Of one run. None while there is nothing to summarize. Unless it `is_kept`, nothing is written."""
    (run,) = (one.directory for one in sources.runs)
    if saves:
        run.history.mkdir(mode=0o700, exist_ok=True)
    with locked(run.history_lock) if saves else nullcontext():
        store, began_s, began_cpu_s = Store(run, sources.problems), time.monotonic(), time.process_time()
        state, end_ns, gpus = store.read_state(), _settled_ns(sources), Gpus(sources)
        if state is None:
            if (first_ns := _next_ns(sources, 0, end_ns)) == end_ns:
                return None
            state = State(Summary(first_ns, first_ns))
        start_ns = state.total.until_ns
        while (since_ns := state.total.until_ns) < end_ns and time.monotonic() - began_s < most_s:
            progress.report(
                "summarizing minutes",
                (since_ns - start_ns) // MINUTE_NS,
                (end_ns - start_ns) // MINUTE_NS + 1,
            )
            if end_ns - since_ns > _SHORTEST_SKIP_NS:
                since_ns = _next_ns(sources, since_ns, end_ns)
            period = Period(since_ns, min(since_ns - since_ns % MINUTE_NS + MINUTE_NS, end_ns))
            store.add(state, summarize(sources, period, state, gpus), saves)
        state.cpu_s += time.process_time() - began_cpu_s
        if saves:
            store.write_state(state)
        return state


def _next_ns(sources: Sources, after_ns: int, end_ns: int) -> int:
    for process in filter(lambda process: process.has_step_log(), sources.processes):
        with noting_failure(process.folder.step_log, sources.problems):
            end_ns = min(end_ns, next_time(process.folder.step_log, after_ns))
    return end_ns


def _settled_ns(sources: Sources) -> int:
    """Up to when the logs will not change. By their own clocks, since the wall clock may have been set."""
    live = [one for one in sources.processes if one.has_step_log() and not one.had_ended]
    times_ns = [] if live else [sources.life().until_ns + 1]
    for folder in (process.folder for process in live):
        if folder.local_pid is None:
            times_ns.append(time.time_ns() - _SETTLE_ON_ANOTHER_HOST_NS)
            continue
        with noting_failure(folder.step_log, sources.problems):
            zero_ns = read_header(folder.step_log).unix_minus_monotonic_ns
            times_ns.append(zero_ns + time.monotonic_ns() - _SETTLE_NS)
    end_ns, leaders = min(times_ns, default=0), FirstRanks()
    for rank, process in sources.workers:
        if process in live and leaders.includes(rank) and (log := sources.step_log_of(process, 1)):
            # Its GPU may still be at steps that the host has ended.
            timed = np.flatnonzero(log.steps["device_ns"] >= 0)
            if len(timed):
                for start_ns in log.steps["start_ns"][timed[-1] + 1 :][:1].tolist():
                    start_ns += log.header.unix_minus_monotonic_ns
                    end_ns = min(end_ns, max(start_ns, end_ns - _LONGEST_WAIT_FOR_A_GPU_NS))
    return end_ns
