"""When the GPU had nothing to do, and where the host was meanwhile."""

import re
from collections.abc import Sequence

import numpy as np

from gpuprof_auto.outside.evidence.intervals import IntervalSet, Nesting
from gpuprof_auto.outside.evidence.steps import Breakdown
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column
from gpuprof_auto.outside.traces.model import Events

_LEAST_WAIT_NS = 1_000_000  # of a launched kernel, on a GPU that shows nothing to do
_FIRST_WORK = 0.02  # of a step's time in kernels
_NOT_THE_PROGRAM = re.compile(r"<|(.*/)?(torch|gpuprof_auto)/|contextlib\.py|nn\.Module")


def end_of_earlier_work_ns(work: Events, queued_ns: Column) -> int:
    """Of a piece's first step; 0 if there was none.

    A profiler does not record the kernels that were launched before it began. The first that it does record
    wait behind them, on a GPU that looks idle.
    """
    order = np.argsort(work.start_ns, kind="stable")
    work, queued_ns = work[order], queued_ns[order]
    free_ns = np.maximum(np.r_[queued_ns[:1], np.maximum.accumulate(work.end_ns)[:-1]], queued_ns)
    is_early = np.cumsum(work.duration_ns) - work.duration_ns <= _FIRST_WORK * work.duration_ns.sum()
    return int(work.start_ns[is_early & (work.start_ns - free_ns > _LEAST_WAIT_NS)].max(initial=0))


def is_frame_of_program(name: str) -> bool:
    return not _NOT_THE_PROGRAM.match(name)


def share_out_idle(
    idle: IntervalSet, step: Column, layers: Sequence[Events], names: Sequence[str]
) -> Breakdown[str]:
    """Each moment goes to the innermost event of the first of `layers` that has one then, or else to the last
    of `names`. `step` is that of each stretch of `idle`.
    """
    layers = [events[idle.within(events.start_ns, events.end_ns) > 0] for events in layers]
    edges_ns = np.unique(
        np.concatenate([idle.start_ns, idle.end_ns, *(np.r_[e.start_ns, e.end_ns] for e in layers)])
    )
    ns = idle.within(edges_ns[:-1], edges_ns[1:])
    start_ns, ns = edges_ns[:-1][ns > 0], ns[ns > 0]
    name = np.full(len(ns), len(names) - 1)
    for events in reversed(layers):
        nesting = Nesting(events.start_ns, events.end_ns, events.track)
        for track in np.unique(events.track).tolist():
            row = nesting.innermost(start_ns, np.full(len(ns), track))
            name = np.where(row == NOT_FOUND, name, events.name[row])
    return Breakdown.of(names, name, step[np.searchsorted(idle.start_ns, start_ns, "right") - 1], ns)
