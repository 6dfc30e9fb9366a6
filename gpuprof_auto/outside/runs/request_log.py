"""What one process logged of requests, with the times on its own clock."""

from bisect import bisect_left
from dataclasses import dataclass

from gpuprof_auto.outside.evidence.intervals import IntervalSet
from gpuprof_auto.outside.evidence.logged import pauses_by_name
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.outside.runs.step_log import StepLog
from gpuprof_auto.outside.traces.columns import Column


@dataclass(frozen=True)
class RequestLog:
    process: Process
    zero_unix_ns: int
    events: Column
    ids: Column
    loads: Column
    pauses: dict[str, IntervalSet]
    whole_since_ns: int  # before this, records are overwritten
    last_ns: int

    @classmethod
    def of(cls, process: Process, log: StepLog, until_ns: int) -> "RequestLog | None":
        until_ns -= log.header.unix_minus_monotonic_ns
        events = log.request_events[: bisect_left(log.request_events["start_ns"], until_ns)]
        if not len(events):
            return None
        needed = [kind for kind in ("request_events", "request_ids", "steps") if log.has_lost(kind)]
        return cls(
            process,
            log.header.unix_minus_monotonic_ns,
            events,
            log.records["request_ids"],
            log.loads,
            pauses_by_name(log),
            max((int(log.records[kind]["start_ns"][:1].sum()) for kind in needed), default=0),
            log.last_ns,
        )
