"""The events that several processes logged, joined into one row for each request."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuprof_auto.outside.evidence.steps import UNKNOWN
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column
from gpuprof_auto.rundir import requests as events
from gpuprof_auto.rundir.step_log import UNKNOWN_COUNT

FINISHES = ("finished", "aborted", "unfinished")
FINISHED, ABORTED, UNFINISHED = range(len(FINISHES))
NEVER = np.iinfo(np.int64).max

_COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens")


class ProcessRequestEvents(NamedTuple):
    """Of one process."""

    records: Column
    zero_ns: int  # puts them on the common clock


@dataclass(frozen=True)
class Lives:
    """The times never go back from one to the next. One that did not happen is the same as the next."""

    key: Column
    front_end: Column  # these two number the processes, or are NOT_FOUND
    scheduler: Column
    arrived_ns: Column
    sent_ns: Column
    queued_ns: Column
    scheduled_ns: Column
    last_chunk_ns: Column  # of its prompt, before any preemption
    first_token_ns: Column
    left_ns: Column  # the scheduler
    end_ns: Column
    answered_ns: Column  # when its first token left the front end, as far as is known; or NEVER
    was_scheduled: Column
    finish: Column
    prompt_tokens: Column
    cached_tokens: Column
    output_tokens: Column

    def __len__(self) -> int:
        return len(self.key)

    def __getitem__(self, rows: Column) -> "Lives":
        return Lives(*(getattr(self, column.name)[rows] for column in fields(self)))

    @property
    def total_ns(self) -> Column:
        return np.asarray(self.end_ns - self.arrived_ns)


class Preemptions(NamedTuple):
    """In the order of their requests, and then of time."""

    request: Column
    start_ns: Column
    resumed_ns: Column  # when the last chunk that it had to compute again was scheduled; or NEVER


def join_events(
    logs: Sequence[ProcessRequestEvents], now_ns: int, since_ns: int = 0
) -> tuple[Lives, Preemptions]:
    """Unfinished requests last until `now_ns`. Those that arrived before `since_ns` are left out."""
    table = _Table(logs)
    arrived_ns, queued_ns = table.first(events.ARRIVED), table.first(events.QUEUED)
    delivered_ns, aborted_ns = table.first(events.DELIVERED), table.first(events.ABORTED)
    finished_ns = table.first(events.FINISHED)
    scheduler, front_end = table.process_of(events.QUEUED), table.process_of(events.SENT)
    # Where its front end tells of deliveries, a request lasts until its own.
    delivers = np.isin(front_end, table.processes_with(events.DELIVERED))
    done_ns = np.where(delivers, delivered_ns, np.minimum(delivered_ns, finished_ns))
    finish = np.where(aborted_ns < done_ns, ABORTED, np.where(done_ns < NEVER, FINISHED, UNFINISHED))
    end_ns = np.where(finish == UNFINISHED, now_ns, np.minimum(done_ns, aborted_ns))
    arrived_ns = np.minimum(arrived_ns, queued_ns)
    sent_ns = np.where(front_end == NOT_FOUND, arrived_ns, table.first(events.SENT))
    first_token_ns, scheduled_ns = table.first(events.FIRST_TOKEN), table.first(events.SCHEDULED)
    answered_ns = table.first(events.FIRST_TOKEN_DELIVERED)
    answered_ns = np.where((answered_ns == NEVER) | (first_token_ns == NEVER), first_token_ns, answered_ns)
    last_chunk_ns, preemptions = table.prefills(scheduled_ns)
    times_ns = [
        arrived_ns,
        sent_ns,
        np.where(scheduler == NOT_FOUND, sent_ns, queued_ns),
        scheduled_ns,
        last_chunk_ns,
        first_token_ns,
        np.minimum(finished_ns, aborted_ns),
        end_ns,
    ]
    is_kept = (
        (since_ns <= arrived_ns) & (arrived_ns < NEVER) & ((scheduler != NOT_FOUND) | (finish != FINISHED))
    )
    was_scheduled = scheduled_ns < NEVER
    np.maximum(end_ns, arrived_ns, out=end_ns)
    for earlier_ns, later_ns in zip(times_ns[-2::-1], times_ns[:0:-1], strict=True):
        earlier_ns.clip(arrived_ns, later_ns, out=earlier_ns)
    answered_ns = np.where(answered_ns == NEVER, NEVER, answered_ns.clip(first_token_ns, end_ns))
    columns = [table.key, front_end, scheduler, *times_ns, answered_ns, was_scheduled, finish.astype(np.int8)]
    lives = Lives(*columns, *map(table.count, _COUNTS))
    if is_kept.all():
        return lives, preemptions
    request, start_ns, resumed_ns = (column[is_kept[preemptions.request]] for column in preemptions)
    return lives[is_kept], Preemptions((np.cumsum(is_kept) - 1)[request], start_ns, resumed_ns)


class _Table:
    """Numbers the requests. Nothing is sorted, but for the events of ids that were used twice."""

    def __init__(self, logs: Sequence[ProcessRequestEvents]) -> None:
        self._logs = logs
        self._events = [np.minimum(log.records["event"], len(events.EVENTS)).astype(np.int8) for log in logs]
        self.key = np.zeros(0, np.uint64)
        # A process that is its own front end shares no request, though another may use the same ids.
        is_alone = [(own == events.ARRIVED).any() and (own == events.QUEUED).any() for own in self._events]
        shared = [index for index, alone in enumerate(is_alone) if not alone]
        self._requests = [np.zeros(0, np.int32)] * len(logs)
        for group in filter(None, [shared, *([index] for index, alone in enumerate(is_alone) if alone)]):
            self._number(group)

    def first(self, event: int) -> Column:
        first_ns = np.full(len(self.key), NEVER)
        for _, request, time_ns in self._each(event):
            np.minimum.at(first_ns, request, time_ns)
        return first_ns

    def process_of(self, event: int) -> Column:
        process = np.full(len(self.key), NOT_FOUND, np.int32)
        for index, request, _ in self._each(event):
            process[request] = index
        return process

    def processes_with(self, event: int) -> list[int]:
        return [index for index, own in enumerate(self._events) if (own == event).any()]

    def count(self, field: str) -> Column:
        """The scheduler's first word, unless the front end delivered another number."""
        counts = np.full(len(self.key), UNKNOWN, np.int32)
        front_ends = self.processes_with(events.SENT)
        order = sorted(
            range(len(self._logs)), key=lambda index: (index in front_ends) == (field == _COUNTS[2])
        )
        for index in order:
            values = self._logs[index].records[field]
            rows = np.flatnonzero(values != UNKNOWN_COUNT)[::-1]
            counts[self._requests[index][rows]] = values[rows].clip(max=2**31 - 1)
        return counts

    def prefills(self, scheduled_ns: Column) -> tuple[Column, Preemptions]:
        """When each request's last chunk was scheduled, and the same after each preemption."""
        kinds = (events.SCHEDULED, events.RESUMED, events.PREEMPTED)
        found = [(np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros(0, bool))]
        for kind in kinds:
            for _, request, time_ns in self._each(kind):
                is_later = time_ns > scheduled_ns[request]
                found.append(
                    (request[is_later], time_ns[is_later], np.full(is_later.sum(), kind == kinds[2]))
                )
        request, time_ns, is_preemption = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((time_ns, request))
        request, time_ns, is_preemption = request[order], time_ns[order], is_preemption[order]
        first = np.flatnonzero(is_preemption | (np.diff(request, prepend=NOT_FOUND) != 0))
        last = np.r_[first, len(request)][1:] - 1
        last_chunk_ns, is_of_prompt = scheduled_ns.copy(), ~is_preemption[first]
        last_chunk_ns[request[first[is_of_prompt]]] = time_ns[last[is_of_prompt]]
        first, last = first[~is_of_prompt], last[~is_of_prompt]
        return last_chunk_ns, Preemptions(
            request[first], time_ns[first], np.where(last > first, time_ns[last], NEVER)
        )

    def _each(self, event: int) -> Iterator[tuple[int, Column, Column]]:
        for index, log in enumerate(self._logs):
            rows = np.flatnonzero(self._events[index] == event)
            yield index, self._requests[index][rows], log.records["start_ns"][rows] + log.zero_ns

    def _number(self, group: list[int]) -> None:
        logs = [self._logs[index] for index in group]
        encoded = pa.array(np.concatenate([keys_of(log.records) for log in logs])).dictionary_encode()
        key, request = encoded.dictionary.to_numpy(), encoded.indices.to_numpy().copy()
        event = np.concatenate([self._events[index] for index in group])
        begins = [
            np.bincount(request[event == kind], minlength=len(key))
            for kind in (events.ARRIVED, events.QUEUED)
        ]
        if len(rows := np.flatnonzero((np.maximum(*begins) > 1)[request])):
            time_ns = np.concatenate([log.records["start_ns"] + log.zero_ns for log in logs])[rows]
            rows = rows[np.lexsort((event[rows], time_ns, request[rows]))]
            is_new = np.diff(request[rows], prepend=NOT_FOUND) != 0
            is_new |= (event[rows] <= events.QUEUED) & (event[rows] <= np.roll(event[rows], 1))
            request[rows], key = len(key) + np.cumsum(is_new) - 1, np.r_[key, key[request[rows[is_new]]]]
        request += len(self.key)
        self.key = np.r_[self.key, key]
        ends = np.cumsum([len(log.records) for log in logs])
        for index, own in zip(group, np.split(request, ends[:-1]), strict=True):
            self._requests[index] = own


def ids_by_key(ids: Column, keys: Column) -> dict[int, str]:
    own = ids[np.isin(keys_of(ids), keys)]
    found: dict[int, str] = {}
    before = 0, 0
    for key, text, start_ns in zip(
        keys_of(own).tolist(), own["text"].tolist(), own["start_ns"].tolist(), strict=True
    ):
        beginning = found[key] if before == (key, start_ns - 1) else ""
        found[key], before = beginning + text.decode("ascii", "replace"), (key, start_ns)
    return found


def keys_of(records: Column) -> Column:
    return np.ascontiguousarray(records["key"]).view(np.uint64)
