"""Per GPU: how much work has been launched and has not ended, and whether there is none."""

from collections.abc import Iterator

import numpy as np

from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, groups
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
