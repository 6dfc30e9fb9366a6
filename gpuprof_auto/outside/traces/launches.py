"""Which host call launched each piece of GPU work."""

from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, batches, look_up, rows_where
from gpuprof_auto.outside.traces.model import GPU_WAIT, GPU_WORK, NO_LINK, SLICE, Trace

_ON_GPU = (*GPU_WORK, GPU_WAIT)


class Launches(NamedTuple):
    """Pairs of rows. One graph launch has many pieces of work."""

    work: Column
    call: Column  # NOT_FOUND where the trace lacks it

    def known(self) -> "Launches":
        is_known = self.call != NOT_FOUND
        return self if is_known.all() else Launches(self.work[is_known], self.call[is_known])


def find_launches(trace: Trace) -> Launches:
    link = trace.events.link
    calls = rows_where(
        trace.where(lambda k: k.phase == SLICE and k.category not in _ON_GPU) & (link != NO_LINK)
    )
    calls = calls[np.argsort(link[calls], kind="stable")]
    call_links = link[calls]
    work = rows_where(trace.slices_of(*_ON_GPU))
    call_of_work = np.empty_like(work)
    for batch in batches(len(work)):
        call_of_work[batch] = look_up(call_links, link[work[batch]], calls)
    return Launches(work, call_of_work)
