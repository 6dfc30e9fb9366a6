"""Times that cannot be. Tracers write them without a word."""

import numpy as np

from gpuprof_auto.outside.traces.collectives import is_collective
from gpuprof_auto.outside.traces.columns import (
    NOT_FOUND,
    Column,
    batches,
    groups,
    look_up,
    map_rows,
    rows_where,
)
from gpuprof_auto.outside.traces.model import (
    COUNTER,
    DRIVER,
    GPU_WORK,
    KERNEL,
    NO_LINK,
    RUNTIME,
    SLICE,
    Trace,
)

_SECOND_NS = 10**9
_FARTHEST_FROM_HOST_NS = 600 * _SECOND_NS
_LONGEST_PAST_ALL_NS = 86_400 * _SECOND_NS
_LONG_NS, _NEVER_EMPTY_NS = 1_000_000, 20_000
_FAR_LONGER = 10  # than the same kernel usually is
_MOST_BESIDE = 50  # later kernels of its stream that end before it; ROCm's queues do run some together


def repair_times(trace: Trace) -> None:
    """Counts what it mends, and notes the launches whose work it touched."""
    _drop(trace, _starts_at_zero(trace), "events with a time of zero left out: {}")
    _drop(trace, _far_from_the_host(trace), "GPU events with impossible times left out: {}")
    _drop(trace, _out_of_turn(trace), "GPU events with impossible times left out: {}")
    _set_ends(trace, np.flatnonzero(trace.events.duration_ns < 0), 0, "end before they start given no length")
    last_ns = int(trace.events.start_ns.max(initial=0))
    endless = np.flatnonzero(trace.events.duration_ns > _LONGEST_PAST_ALL_NS)
    endless = endless[trace.events[endless].end_ns > last_ns + _LONGEST_PAST_ALL_NS]
    _set_ends(trace, endless, last_ns - trace.events.start_ns[endless], "outlast the trace by days cut short")
    _mend_kernel_lengths(trace)


def _starts_at_zero(trace: Trace) -> Column:
    """Where the rest of the trace lies far later. Some traces do begin at zero."""
    start_ns = trace.events.start_ns
    is_zero = start_ns <= 0
    if not is_zero.any() or is_zero.all():
        return np.zeros(len(start_ns), bool)
    first_ns = start_ns.min(where=~is_zero, initial=start_ns.max())
    return np.asarray(is_zero & (first_ns > max(_SECOND_NS, start_ns.max() - first_ns)))


def _far_from_the_host(trace: Trace) -> Column:
    """If all of the GPU's work is, its clock is another, and is moved."""
    is_work, is_call, start_ns = (
        trace.slices_of(*GPU_WORK),
        trace.slices_of(RUNTIME, DRIVER),
        trace.events.start_ns,
    )
    if not is_work.any() or not is_call.any():
        return is_work & is_call
    first_ns, last_ns = trace.time_range_ns(~is_work & trace.where(lambda kind: kind.phase == SLICE))
    margin_ns = max(_FARTHEST_FROM_HOST_NS, last_ns - first_ns)
    is_far = is_work & ((start_ns < first_ns - margin_ns) | (start_ns > last_ns + margin_ns))
    if np.count_nonzero(is_far) < np.count_nonzero(is_work):
        return np.asarray(is_far)
    on_gpu = np.isin(trace.events.track, np.unique(trace.events.track[is_work]))
    start_ns[on_gpu] += start_ns[is_call].min() - start_ns[is_work].min()
    trace.repairs["the GPU's timestamps were on another clock, so they now begin with the first call"] = 1
    return is_work & is_call


def _out_of_turn(trace: Trace) -> Column:
    """Work that starts long before its launch, or long after work that was launched later on its stream."""
    events, found = trace.events, np.zeros(len(trace.events), bool)
    calls = rows_where(trace.slices_of(RUNTIME, DRIVER) & (events.link != NO_LINK))
    calls = calls[np.argsort(events.link[calls], kind="stable")]
    links, called_ns = events.link[calls], events.start_ns[calls]
    if ((links[1:] == links[:-1]) & (abs(np.diff(called_ns)) > _SECOND_NS)).any():  # its ids are used again
        return found
    work = rows_where(trace.slices_of(*GPU_WORK))
    for _, rows in groups(events.track[work], work):
        launch_ns = look_up(links, events.link[rows], called_ns)
        rows, launch_ns = rows[launch_ns != NOT_FOUND], launch_ns[launch_ns != NOT_FOUND]
        if len(rows):
            wait_ns = events.start_ns[rows] - launch_ns
            found[rows] = is_early = wait_ns < min(np.median(wait_ns), 0) - _SECOND_NS
            rows = rows[~is_early][np.lexsort((wait_ns[~is_early], launch_ns[~is_early]))]
            start_ns = events.start_ns[rows]
            found[rows] = start_ns - np.minimum.accumulate(start_ns[::-1])[::-1] > _SECOND_NS
    return found


def _mend_kernel_lengths(trace: Trace) -> None:
    events, is_work = trace.events, trace.slices_of(*GPU_WORK)
    long = rows_where(is_work & (events.duration_ns > _LONG_NS))
    empty = rows_where(is_work & (events.duration_ns == 0))
    if not len(long) and not len(empty):
        return
    usual_ns = _usual_lengths_ns(trace, is_work)
    own_ns = usual_ns[events.name[empty]]
    empty = empty[(own_ns > _NEVER_EMPTY_NS) | ((own_ns == 0) & trace.slices_of(KERNEL)[empty])]
    empty = empty[~np.isin(events.link[empty], trace.doubtful_links)]
    _doubt(trace, empty, "GPU events whose end time was lost: {}")
    is_not_counter = trace.where(lambda kind: kind.phase != COUNTER)
    for track, rows in groups(events.track[long], long):
        own = events[rows]
        starts_ns = np.sort(events.start_ns[is_work & (events.track == track)])
        following = np.searchsorted(starts_ns, own.start_ns, "right")
        beside = np.searchsorted(starts_ns, own.end_ns) - following
        ratio = own.duration_ns / usual_ns[own.name]
        waits = map_rows(lambda code: is_collective(trace.names.all[code]), own.name) > 0
        is_always_so = np.isin(own.name, own.name[(beside > _MOST_BESIDE) & ~waits])
        is_overlong = (beside > 1) & ((ratio > _FAR_LONGER) | is_always_so)
        # Nothing follows the last on its stream, but the host ends a trace only once the GPU has finished.
        if (is_last := (following == len(starts_ns)) & (ratio > _FAR_LONGER**2)).any():
            is_overlong |= is_last & (
                own.end_ns > trace.time_range_ns(~is_work & is_not_counter)[1] + _SECOND_NS
            )
        free_ns = np.r_[starts_ns, np.iinfo(np.int64).max // 2][following] - own.start_ns
        lengths_ns = np.minimum(free_ns, usual_ns[own.name].astype(np.int64))[is_overlong]
        _set_ends(trace, rows[is_overlong], lengths_ns, "claim an impossible time on the GPU cut short")


def _usual_lengths_ns(trace: Trace, is_work: Column) -> Column:
    """By name; 0 if none has one. A geometric mean needs no sort, and a few huge values move it little."""
    sums, counts = np.zeros((2, len(trace.names)))
    for batch in batches(len(is_work), 1 << 18):
        events = trace.events[batch]
        events = events[is_work[batch] & (events.duration_ns > 0)]
        sums += np.bincount(events.name, np.log(events.duration_ns), len(sums))
        counts += np.bincount(events.name, minlength=len(sums))
    return np.where(counts > 0, np.exp(sums / counts.clip(min=1)), 0)


def _drop(trace: Trace, mask: Column, repair: str) -> None:
    if mask.any():
        _doubt(trace, np.flatnonzero(mask), repair)
        trace.events = trace.events[~mask]


def _set_ends(trace: Trace, rows: Column, duration_ns: Column | int, what: str) -> None:
    _doubt(trace, rows, f"events that {what}: {{}}")
    trace.events.duration_ns[rows] = duration_ns


def _doubt(trace: Trace, rows: Column, repair: str) -> None:
    events = trace.events[rows]
    is_work = trace.kinds.where(lambda kind: kind.category in GPU_WORK)[events.kind]
    trace.repairs[repair] += len(rows)
    trace.doubtful_links = np.union1d(trace.doubtful_links, events.link[is_work])
