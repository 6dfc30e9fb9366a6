"""Perfetto drops a slice that half overlaps another on its track. Those move to tracks beside it."""

import heapq
from collections.abc import Iterator
from typing import Literal

import numpy as np

from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, batches, groups, look_up, rows_where
from gpuprof_auto.outside.traces.model import FLOW_PHASES, NO_LINK, PYTHON_FRAME, SLICE, Events, Trace

_SIFTING_ROUNDS = 4
_NESTING_LANES = 3  # each costs a pass; further lanes hold one slice at a time


def separate_overlaps(trace: Trace) -> None:
    """No time changes. Python frames give way first: a span always crosses the call that opens it."""
    events = trace.events
    gives_way = trace.kinds.where(lambda kind: kind.category == PYTHON_FRAME)
    flows = rows_where(trace.where(lambda kind: kind.phase in FLOW_PHASES))
    flows_on = dict(groups(events.track[flows], flows))
    slices = rows_where(trace.where(lambda kind: kind.phase == SLICE) & (events.duration_ns > 0))
    for track, rows in groups(events.track[slices], slices):
        rows = _outermost_first(events, rows)
        start_ns = events.start_ns.take(rows)
        rows = rows[_may_cross(start_ns, start_ns + events.duration_ns.take(rows))]
        if not len(rows):
            continue
        moved, lanes = _assign_lanes(events, rows, gives_way)
        roles = ["overlapping", *(f"overlapping {lane + 1}" for lane in range(1, lanes.max() + 1))]
        events.track[moved] = np.array([trace.tracks.beside(track, role) for role in roles])[lanes]
        if track in flows_on:
            _move_flows(events, flows_on[track], moved)


def _outermost_first(events: Events, rows: Column) -> Column:
    rows = rows.take(np.argsort(events.start_ns.take(rows), kind="stable"))
    start_ns = events.start_ns.take(rows)
    is_tied = np.zeros(len(rows), bool)
    is_tied[1:] = start_ns[1:] == start_ns[:-1]
    is_tied[:-1] |= is_tied[1:]
    tied = rows[is_tied]
    rows[is_tied] = tied[np.lexsort((-events.duration_ns[tied], events.start_ns[tied]))]
    return rows


def _may_cross(start_ns: Column, end_ns: Column) -> Column:
    """A mask with every slice that crosses another, and few more, for the slow loop below to look at."""
    if (end_ns[:-1] <= start_ns[1:]).all():
        return np.zeros(len(start_ns), bool)
    is_suspect = _ends_at_another_depth(start_ns, end_ns)
    if not is_suspect.any():
        return is_suspect
    for _ in range(_SIFTING_ROUNDS):
        rest = ~is_suspect
        is_suspect[rest] = more = _ends_at_another_depth(start_ns[rest], end_ns[rest])
        if not more.any():  # the rest nest, so they can only cross a suspect, by holding one of its edges
            edges_ns = np.sort(np.concatenate([start_ns[is_suspect], end_ns[is_suspect]]))
            return is_suspect | (
                np.searchsorted(edges_ns, start_ns, "right") < np.searchsorted(edges_ns, end_ns)
            )
    return np.ones(len(start_ns), bool)


def _ends_at_another_depth(start_ns: Column, end_ns: Column) -> Column:
    """Slices nest if, and only if, each one ends at the depth at which it began."""
    by_end = len(end_ns) - 1 - np.argsort(end_ns[::-1], kind="stable")  # the innermost first among equals
    end_ns = end_ns.take(by_end)
    ended_before = _count_up_to(end_ns, start_ns, "right")
    differs = np.empty(len(start_ns), bool)
    for batch in batches(len(by_end)):
        rows = by_end[batch]
        open_after = _count_up_to(start_ns, end_ns[batch], "left") - np.arange(len(rows)) - batch.start - 1
        differs[rows] = rows - ended_before.take(rows) != open_after
    return differs


def _count_up_to(values: Column, limits: Column, side: Literal["left", "right"]) -> Column:
    """`searchsorted` for sorted limits, a stretch at a time to stay in the cache."""
    counts = np.empty(len(limits), np.int32)
    for batch in batches(len(limits), 1 << 10):
        first, last = np.searchsorted(values, limits[batch][[0, -1]], side)
        counts[batch] = first + np.searchsorted(values[first:last], limits[batch], side)
    return counts


def _assign_lanes(events: Events, rows: Column, gives_way: Column) -> tuple[Column, Column]:
    """The rows that must leave their track, in order, and the lane of each, from 0."""
    moved = rows[_misfits(events, rows, gives_way)]
    lanes, left = np.zeros(len(moved), np.int32), np.arange(len(moved))
    for lane in range(1, _NESTING_LANES):
        left = left[_misfits(events, moved[left], gives_way)]
        lanes[left] = lane
    busy_until: list[tuple[int, int]] = []
    for index, (start_ns, end_ns, _) in zip(
        left.tolist(), _intervals(events, moved[left], gives_way), strict=True
    ):
        is_free = busy_until and busy_until[0][0] <= start_ns
        lane = heapq.heappop(busy_until)[1] if is_free else len(busy_until)
        heapq.heappush(busy_until, (end_ns, lane))
        lanes[index] += lane
    return moved, lanes


def _misfits(events: Events, rows: Column, gives_way: Column) -> Column:
    """The positions of the slices without which the others nest."""
    misfits: list[int] = []
    enclosing = [(2**63, False, NOT_FOUND)]
    for position, (start_ns, end_ns, is_frame) in enumerate(_intervals(events, rows, gives_way)):
        while enclosing[-1][0] <= start_ns:
            enclosing.pop()
        if enclosing[-1][0] < end_ns:
            while not is_frame and enclosing[-1][0] < end_ns and enclosing[-1][1]:
                misfits.append(enclosing.pop()[2])
            if enclosing[-1][0] < end_ns:
                misfits.append(position)
                continue
        enclosing.append((end_ns, is_frame, position))
    return np.sort(np.array(misfits, np.intp))


def _intervals(events: Events, rows: Column, gives_way: Column) -> Iterator[tuple[int, int, bool]]:
    for batch in batches(len(rows)):
        some = rows[batch]
        start_ns = events.start_ns[some]
        columns = (start_ns, start_ns + events.duration_ns[some], gives_way[events.kind[some]])
        yield from zip(*(column.tolist() for column in columns), strict=True)


def _move_flows(events: Events, flows: Column, moved: Column) -> None:
    """An arrow's end lies at the start of its slice, and has its correlation id if it has one."""
    owners = look_up(events.start_ns[moved], events.start_ns[flows], moved)
    flows, owners = flows[owners != NOT_FOUND], owners[owners != NOT_FOUND]
    is_own = (events.link[owners] == NO_LINK) | (events.link[owners] == events.link[flows])
    events.track[flows[is_own]] = events.track[owners[is_own]]
