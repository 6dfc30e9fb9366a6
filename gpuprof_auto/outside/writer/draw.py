"""A trace as a viewer should get it."""

from collections.abc import Iterator

import numpy as np

from gpuprof_auto.outside import progress
from gpuprof_auto.outside.traces.columns import Codes, batches
from gpuprof_auto.outside.traces.launches import Launches, find_launches
from gpuprof_auto.outside.traces.model import Events, Kind, Trace
from gpuprof_auto.outside.traces.window import WHOLE, TimeWindow, clip
from gpuprof_auto.outside.writer.counters import queue_counters
from gpuprof_auto.outside.writer.frames import gpu_frames
from gpuprof_auto.outside.writer.lanes import separate_overlaps

_ARROW = "ac2g"  # Kineto's name


def draw(trace: Trace, window: TimeWindow = WHOLE) -> Iterator[Trace]:
    """In parts that share its tracks, since a raw trace grows to three times its size. Changes `trace`."""
    if not trace.is_raw:
        yield _fit(trace, window)
        return
    launches = find_launches(trace)
    yield from queue_counters(trace, launches, window)
    yield _fit(gpu_frames(trace, launches), window)
    del launches
    yield (trace := _fit(trace, window))
    yield from _arrows(trace, find_launches(trace).known())


def _fit(trace: Trace, window: TimeWindow) -> Trace:
    separate_overlaps(trace := clip(trace, window))
    return trace


def _arrows(trace: Trace, launches: Launches) -> Iterator[Trace]:
    """A viewer ends a flow at its first target, so a graph launch's further arrows get ids of their own."""
    events = trace.events
    kinds, names = Codes([Kind("s", _ARROW), Kind("f", _ARROW, (("bp", "e"),))]), Codes([_ARROW])
    has_arrow = np.zeros(len(events), bool)
    next_id = events.link.max(initial=0) + 1
    for batch in batches(len(launches.work), 1 << 16):
        progress.report("linking launches", batch.start, len(launches.work))
        work, calls = launches.work[batch], launches.call[batch]
        is_further = np.ones(len(calls), bool)
        is_further[np.unique(calls, return_index=True)[1]] = False
        is_further |= has_arrow[calls]
        has_arrow[calls] = True
        ids = np.where(is_further, next_id + np.cumsum(is_further) - 1, events.link[work])
        next_id += np.count_nonzero(is_further)
        for kind, rows in enumerate((calls, work)):
            ends = Events.of(events.start_ns[rows], kind=kind, track=events.track[rows], name=0, link=ids)
            yield Trace(ends, kinds, names, trace.tracks)
