"""A trace as a viewer should get it."""

from collections.abc import Iterator

import numpy as np

from gpuprof_auto.outside import progress
from gpuprof_auto.outside.traces.clip import WHOLE, TimeRange, clip
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, batches, groups
from gpuprof_auto.outside.traces.launches import Launches, find_launches
from gpuprof_auto.outside.traces.model import COUNTER, Events, Kind, Trace, args_table
from gpuprof_auto.outside.traces.tracks import Id
from gpuprof_auto.outside.writer.frames import gpu_frames
from gpuprof_auto.outside.writer.lanes import separate_overlaps

_ARROW = "ac2g"  # Kineto's name


def draw(trace: Trace, window: TimeRange = WHOLE) -> Iterator[Trace]:
    """In parts that share its tracks, since a raw trace grows to three times its size. Changes `trace`."""
    if not trace.is_raw:
        yield _fit(trace, window)
        return
    launches = find_launches(trace)
    yield from _queue_counters(trace, launches, window)
    yield _fit(gpu_frames(trace, launches), window)
    del launches
    yield (trace := _fit(trace, window))
    yield from _arrows(trace, find_launches(trace).known())


def _fit(trace: Trace, window: TimeRange) -> Trace:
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


def _queue_counters(trace: Trace, launches: Launches, window: TimeRange) -> Iterator[Trace]:
    """Per GPU: the work that is launched and has not ended, even from before the window."""
    events = trace.events
    last_ns = min(trace.time_range_ns()[1], window.end_ns)
    first_track: dict[Id, int] = {}
    track_of_gpu = np.array(
        [first_track.setdefault(pid, code) for code, (pid, _) in enumerate(trace.tracks.all)]
    )
    gpus = track_of_gpu.astype(np.int32)[events.track[launches.work]]
    for track, pairs in groups(gpus, np.arange(len(gpus), dtype=np.int32)):
        times_ns, depths = _depths(events, launches.work[pairs], launches.call[pairs])
        first = max(int(np.searchsorted(times_ns, window.start_ns, "right")) - 1, 0)
        end = np.searchsorted(times_ns, last_ns)
        if end <= first:
            continue
        times_ns = np.append(times_ns[first:end].clip(min=window.start_ns), last_ns)
        depths = np.append(depths[first:end], depths[-1 if last_ns < window.end_ns else end - 1])
        is_idle = depths == 0
        changes = np.r_[True, is_idle[1:-1] != is_idle[:-2], True]
        yield _counter(trace, track, "QueueDepth", "depth", times_ns, depths)
        yield _counter(trace, track, "Idle", "idle", times_ns[changes], is_idle[changes])


def _depths(events: Events, work: Column, calls: Column) -> tuple[Column, Column]:
    """Each time at which work is launched or ends, and the depth from then on."""
    start_ns = events.start_ns.take(work)
    # The GPU's clock may put work a little before its launch.
    launched_ns = np.minimum(events.start_ns.take(np.where(calls == NOT_FOUND, work, calls)), start_ns)
    zero_ns = launched_ns.min()
    changes = np.concatenate([launched_ns, start_ns + events.duration_ns.take(work)])
    del start_ns, launched_ns
    changes -= zero_ns
    changes <<= 1  # the lowest bit marks a launch, which spares an argsort
    changes[: len(work)] |= 1
    changes.sort(kind="stable")
    depths = np.cumsum((changes.astype(np.int8) & 1) * 2 - 1, dtype=np.int32)
    changes >>= 1
    is_last_at_its_time = np.r_[changes[1:] != changes[:-1], True]
    return changes[is_last_at_its_time] + zero_ns, depths[is_last_at_its_time]


def _counter(trace: Trace, track: int, name: str, key: str, times_ns: Column, values: Column) -> Trace:
    args = args_table([f'{{"{key}":{value}}}' for value in range(int(values.max()) + 1)])
    events = Events.of(times_ns, kind=0, track=track, name=0, args=values)
    return Trace(events, Codes([Kind(COUNTER)]), Codes([name]), trace.tracks, args)
