"""All the requests of some runs, each with its parts."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from gpuprof_auto.outside.evidence.activity import LogActivity
from gpuprof_auto.outside.evidence.intervals import IntervalSet
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.requests.lives import (
    NEVER,
    Lives,
    Preemptions,
    ProcessRequestEvents,
    ids_by_key,
    join_events,
    keys_of,
)
from gpuprof_auto.outside.requests.parts import PARTS, RequestParts
from gpuprof_auto.outside.requests.replica import SchedulerTimeline, pauses_of
from gpuprof_auto.outside.runs.heartbeat import Heartbeat
from gpuprof_auto.outside.runs.job_ranks import FirstRanks
from gpuprof_auto.outside.runs.request_log import RequestLog
from gpuprof_auto.outside.stalls.blame import StallFinder
from gpuprof_auto.outside.stalls.detect import Reason
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, groups
from gpuprof_auto.rundir.records import ProcessStarted
from gpuprof_auto.rundir.requests import shown_id

_BATCH = 1 << 17  # requests at a time, to bound memory
_SKEW_NS = 10**10  # between the clocks of two hosts
_LARGEST_JUMP_NS = 10**11


class ServedRequests:
    """Times are Unix nanoseconds. The columns go with `lives`."""

    def __init__(
        self, sources: Sources, leaders: Iterable[LogActivity] = (), finder: StallFinder | None = None
    ) -> None:
        self.logs, self._sources, self._finder = sources.request_logs(), sources, finder or StallFinder()
        self._leaders = {logged.rank.replica: logged for logged in leaders}
        self.clocks = HostClocks(self.logs)
        done_ns = [self._zero_of(logged) + int(logged.steps.done_ns[-1]) for logged in self._leaders.values()]
        self.now_ns = min(max([self.clocks.now_ns(), *done_ns]), sources.period.until_ns)
        self.since_ns = max(
            (self.clocks.of(log) + log.whole_since_ns for log in self.logs if log.whole_since_ns), default=0
        )
        events = [ProcessRequestEvents(log.events, self.clocks.of(log)) for log in self.logs]
        self.lives, self.preemptions = join_events(
            events, self.now_ns, max(self.since_ns, sources.period.since_ns)
        )
        count = len(self.lives)
        self.parts_ns, self.first_parts_ns = np.zeros((2, len(PARTS), count), np.int64)
        self.began_ns, self.prefilled_ns, self.excess_ns = np.zeros((3, count), np.int64)
        self.cause = np.zeros(count, np.int8)
        self.replicas: dict[int, SchedulerTimeline] = {}
        for index, own in groups(self.lives.scheduler + 1, np.arange(count)):
            replica = self.replicas[index - 1] = self._replica(index - 1)
            for rows in np.array_split(own, len(own) // _BATCH + 1):
                split = RequestParts(self.lives[rows], self._preemptions_of(rows), replica)
                self.parts_ns[:, rows] = parts_ns = split.whole()
                self.first_parts_ns[:, rows] = split.until_first_token()
                self.cause[rows], self.excess_ns[rows] = split.causes(parts_ns)
                self.began_ns[rows], self.prefilled_ns[rows] = split.began_ns, split.prefilled_ns

    def __len__(self) -> int:
        return len(self.lives)

    def ids_of(self, rows: Column) -> list[str]:
        keys = self.lives.key[rows]
        found: dict[int, str] = {}
        # A front end's id is the one that its client knows, so it comes last.
        for index in sorted(range(len(self.logs)), key=lambda index: index not in self.replicas):
            found |= ids_by_key(self._ids_near(index, rows), keys)
        return [shown_id(found.get(key, "unknown")) for key in keys.tolist()]

    def _ids_near(self, index: int, rows: Column) -> Column:
        """Those logged between the first arrival of these requests and the last that was queued."""
        log, lives = self.logs[index], self.lives
        ends_ns = (
            lives.arrived_ns[rows].min(initial=NEVER) - _SKEW_NS,
            lives.queued_ns[rows].max(initial=0) + _SKEW_NS,
        )
        first, last = (bisect_left(log.ids["start_ns"], ns - self.clocks.of(log)) for ns in ends_ns)
        return log.ids[first:last]

    def rows_with_id(self, request_id: str) -> Column:
        """Or else those that the engine made of it, by adding a hyphen and more."""
        wanted = shown_id(request_id)
        beginning = wanted.encode()[: self.logs[0].ids["text"].itemsize] if self.logs else b""
        keys = [keys_of(log.ids)[np.char.startswith(log.ids["text"], beginning)] for log in self.logs]
        rows = np.flatnonzero(np.isin(self.lives.key, np.concatenate([np.zeros(0, np.uint64), *keys])))
        ids = np.array(self.ids_of(rows), str)
        return np.asarray(rows[ids == wanted if wanted in ids else np.char.startswith(ids, f"{wanted}-")])

    def prefilled_within(self, scheduler: int, start_ns: int, end_ns: int) -> tuple[Column, Column]:
        """The requests whose own prefill fell in that time, and how much of it did."""
        order, began_ns, longest_ns = self._by_prefill
        rows = order[slice(*np.searchsorted(began_ns, [start_ns - longest_ns, end_ns]))]
        within_ns = np.minimum(self.prefilled_ns[rows], end_ns) - np.maximum(self.began_ns[rows], start_ns)
        is_within = (within_ns > 0) & (self.lives.scheduler[rows] == scheduler)
        return rows[is_within], within_ns[is_within]

    @cached_property
    def _by_prefill(self) -> tuple[Column, Column, int]:
        order = np.argsort(self.began_ns, kind="stable")
        return order, self.began_ns[order], int((self.prefilled_ns - self.began_ns).max(initial=0))

    def _preemptions_of(self, rows: Column) -> Preemptions:
        request, start_ns, resumed_ns = self.preemptions
        is_own = np.isin(request, rows)
        return Preemptions(np.searchsorted(rows, request[is_own]), start_ns[is_own], resumed_ns[is_own])

    def _replica(self, index: int) -> SchedulerTimeline:
        scheduler = None if index == NOT_FOUND else self.logs[index]
        logged = self._steps_of(scheduler) if scheduler else None
        return SchedulerTimeline(
            scheduler,
            self.clocks.of(scheduler) if scheduler else 0,
            logged,
            [stalled for stalled in self._finder.blamed if logged and stalled.rank == logged.rank],
            self._zero_of(logged) if logged else 0,
            self._pauses_of_peers(logged) if logged else {},
            self.now_ns,
        )

    def _pauses_of_peers(self, logged: LogActivity) -> dict[Reason, IntervalSet]:
        found = {}
        for rank, (zero_ns, pauses) in self._finder.pauses.items():
            if rank.replica == logged.rank.replica and zero_ns is not None:
                for reason, cover in pauses_of(pauses, self.clocks.of_host(rank.host, zero_ns)).items():
                    found[Reason(reason.cause, f"{reason.detail} on {rank.name}")] = cover
        return found

    def _zero_of(self, logged: LogActivity) -> int:
        return self.clocks.of_host(logged.rank.host, logged.zero_unix_ns or 0)

    def _steps_of(self, scheduler: RequestLog) -> LogActivity | None:
        """Its own, or those of the workers that it started, or else of the only ones that there are."""
        folder, workers = scheduler.process.folder, [one for run in self._sources.runs for one in run.workers]
        own = {rank.replica for rank, process in workers if process.folder == folder}
        started = {
            rank.replica
            for rank, process in workers
            if (its := process.last(ProcessStarted))
            and (its.host, its.parent_pid) == (folder.host, folder.pid)
        }
        replicas = own or started or {rank.replica for rank, _ in workers}
        return self._leaders.get(replicas.pop()) if len(replicas) == 1 else None


def read_served(sources: Sources, only_leaders: bool = False) -> ServedRequests:
    """Without the other ranks, the parts are the same, but a rank that was waited for has no name."""
    finder, leaders, of_leaders = StallFinder(), FirstRanks(), []
    for logged in sources.logs(only_leaders):
        finder.add(logged)
        if leaders.includes(logged.rank):
            of_leaders.append(logged)
    return ServedRequests(sources, of_leaders, finder)


class HostClocks:
    """One reading of a host's wall clock places all its processes, even if that clock has jumped since."""

    def __init__(self, logs: Sequence[RequestLog]) -> None:
        self._logs = logs
        self._zero_ns: defaultdict[str | None, list[int]] = defaultdict(list)

    def of(self, log: RequestLog) -> int:
        return self.of_host(log.process.folder.host, log.zero_unix_ns)

    def of_host(self, host: str | None, zero_ns: int) -> int:
        """A reading that is far off the others is of another boot."""
        known = self._zero_ns[host]
        if not any(abs(known_ns - zero_ns) < _LARGEST_JUMP_NS for known_ns in known):
            known.append(zero_ns)
        return min(known, key=lambda known_ns: abs(known_ns - zero_ns))

    def now_ns(self) -> int:
        """Or the last that is known of a run that has ended."""
        live = [log for log in self._logs if not log.process.had_ended]
        ends_ns = [self.of(log) + log.last_ns for log in self._logs]
        ends_ns += [Heartbeat.of(log.process.folder).unix_ns for log in self._logs]
        ends_ns += [self.of(log) + time.monotonic_ns() for log in live if log.process.folder.local_pid]
        return max(ends_ns, default=0)


def first_token_ns(lives: Lives) -> Column:
    """NaN for a request that has none."""
    return np.where(lives.answered_ns == NEVER, np.nan, lives.answered_ns - lives.arrived_ns)


def between_tokens_ns(lives: Lives) -> Column:
    """Each request's mean; NaN unless it has ended with two tokens or more."""
    is_known = (lives.output_tokens > 1) & (lives.answered_ns != NEVER)
    return np.where(
        is_known, (lives.end_ns - lives.answered_ns) / (lives.output_tokens - 1).clip(min=1), np.nan
    )
