"""Per GPU: how much work has been launched and has not ended, and whether there is none."""

from collections.abc import Iterator

import numpy as np

from gpuprof_auto.outside import progress
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, batches, groups
from gpuprof_auto.outside.traces.launches import Launches
from gpuprof_auto.outside.traces.model import COUNTER, Events, Kind, Trace, args_table
from gpuprof_auto.outside.traces.tracks import Id
from gpuprof_auto.outside.traces.window import TimeWindow


def queue_counters(trace: Trace, launches: Launches, window: TimeWindow) -> Iterator[Trace]:
    """Work that was launched before the window counts too."""
    events = trace.events
    last_ns = min(trace.time_range_ns()[1], window.end_ns)
    first_track: dict[Id, int] = {}
    track_of_gpu = np.array(
        [first_track.setdefault(pid, code) for code, (pid, _) in enumerate(trace.tracks.all)]
    )
    gpus = track_of_gpu.astype(np.int32)[events.track[launches.work]]
    for track, pairs in groups(gpus, np.arange(len(gpus), dtype=np.int32)):
        work, calls = launches.work[pairs], launches.call[pairs]
        # The GPU's clock may put work a little before its launch.
        launched_ns = np.minimum(
            events.start_ns[np.where(calls == NOT_FOUND, work, calls)], events.start_ns[work]
        )
        ended_ns = events.start_ns[work] + events.duration_ns[work]
        launched_ns.sort(kind="stable")
        ended_ns.sort(kind="stable")
        first_ns = max(launched_ns[0], window.start_ns)
        if first_ns > last_ns:
            continue
        times_ns = np.concatenate([launched_ns, ended_ns, [last_ns]])
        times_ns.sort(kind="stable")
        times_ns.clip(first_ns, last_ns, out=times_ns)
        times_ns = times_ns[np.r_[True, times_ns[1:] != times_ns[:-1]]]
        was_idle = None
        for batch in batches(len(times_ns), 1 << 17):
            progress.report("counting queued work", batch.start, len(times_ns))
            at_ns = times_ns[batch]
            depth = np.searchsorted(launched_ns, at_ns, "right") - np.searchsorted(ended_ns, at_ns, "right")
            yield _counter(trace, track, "QueueDepth", "depth", at_ns, depth)
            is_idle = depth == 0
            is_shown = np.r_[is_idle[0] != was_idle, is_idle[1:] != is_idle[:-1]] | (at_ns == last_ns)
            yield _counter(trace, track, "Idle", "idle", at_ns[is_shown], is_idle[is_shown].astype(int))
            was_idle = is_idle[-1]


def _counter(trace: Trace, track: int, name: str, key: str, times_ns: Column, values: Column) -> Trace:
    lowest, highest = (values.min(), values.max()) if len(values) else (0, 0)
    args = args_table([f'{{"{key}":{value}}}' for value in range(lowest, highest + 1)])
    events = Events.of(times_ns, kind=0, track=track, name=0, args=values - lowest)
    return Trace(events, Codes([Kind(COUNTER)]), Codes([name]), trace.tracks, args)
