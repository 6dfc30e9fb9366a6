"""What the order within a stream implies: when a kernel's own work began, and which calls waited for it."""

from dataclasses import replace

import numpy as np

from gpuprof_auto.outside.evidence.kinds import is_copy_within_device, waits_for_gpu
from gpuprof_auto.outside.evidence.process_events import ProcessEvents
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, groups
from gpuprof_auto.outside.traces.model import DRIVER, RUNTIME, Events, Trace


def without_early_starts(trace: Trace, work: Events) -> Events:
    """With programmatic dependent launch, a kernel starts before the one ahead ends, and waits for it."""
    start_ns, end_ns = work.start_ns.copy(), work.end_ns
    order = np.lexsort((end_ns, start_ns))
    for _, rows in groups(trace.tracks.originals()[work.track[order]], order):
        free_ns, later = np.maximum.accumulate(end_ns[rows])[:-1], rows[1:]
        has_waited = (start_ns[later] < free_ns) & (
            free_ns <= end_ns[later]
        )  # one that ended first ran beside
        start_ns[later[has_waited]] = free_ns[has_waited]
    return replace(work, start_ns=start_ns, duration_ns=end_ns - start_ns)


def blocking_calls(trace: Trace, process: ProcessEvents) -> Column:
    """A mask. A copy's call waited for the GPU only if it lasted until the copy was done."""
    events, is_launched = trace.events, process.call != NOT_FOUND
    work, call = process.work[is_launched], process.call[is_launched]
    has_waited = trace.named(lambda name: "Async" not in name)
    # On an idle GPU, such a copy may be done before its call returns.
    never_blocks = ~has_waited[call] & trace.named(is_copy_within_device)[work]
    has_waited[call] = (events[work].end_ns <= events[call].end_ns) & ~never_blocks
    may_wait = trace.slices_of(RUNTIME, DRIVER) & process.on_host & trace.named(waits_for_gpu)
    return np.asarray(may_wait & has_waited)
