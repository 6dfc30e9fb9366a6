"""A rank's kernels in time, and the totals at those in which it meets other ranks."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np

from gpuprof_auto.outside.evidence.intervals import IntervalSet
from gpuprof_auto.outside.evidence.kinds import UNEVEN_KINDS, is_compute, kind_of_work
from gpuprof_auto.outside.traces.columns import Column


@dataclass(frozen=True)
class Collectives:
    """One row for each, in the order of their ends. Totals run from the trace's start to that end."""

    name: Column  # of text
    step: Column
    piece: Column
    end_ns: Column
    lead_ns: Column  # from its launch to its end
    follows_sync: Column  # its launch may have had to wait for the one before
    total_wait_ns: Column
    total_work_ns: Column  # in all other kernels
    total_compute_ns: Column  # in those of them that are known to be compute
    total_uneven_ns: Column  # in those whose work may differ between the ranks of one batch


@dataclass(frozen=True)
class Kernels:
    """In the order of their ends. Where none is a collective by name, the host's collectives join them."""

    names: list[str]
    name: Column
    step: Column
    piece: Column
    start_ns: Column
    end_ns: Column
    launch_ns: Column  # its start, for one with no launch of its own: on a CPU, or in a graph
    syncs: Column  # how often the host had waited for the GPU by then
    on_gpu: Column

    def __getitem__(self, rows: Column) -> "Kernels":
        return Kernels(self.names, *(getattr(self, column.name)[rows] for column in fields(self)[1:]))

    def named(self, test: Callable[[str], object]) -> Column:
        return np.array([bool(test(name)) for name in self.names], bool)[self.name]

    def totals_at(self, is_wait: Column) -> Collectives:
        found, is_work = self[is_wait], self.on_gpu & ~is_wait
        computes = is_work & self.named(is_compute)
        is_uneven = computes & self.named(lambda name: kind_of_work(name) in UNEVEN_KINDS)
        return Collectives(
            np.array(self.names, object)[found.name],
            found.step,
            found.piece,
            found.end_ns,
            found.end_ns - found.launch_ns,
            (np.diff(found.syncs, prepend=-1) != 0) | (found.launch_ns == found.start_ns),
            *(
                IntervalSet(self.start_ns[rows], self.end_ns[rows]).until(found.end_ns)
                for rows in (is_wait, is_work, computes, is_uneven)
            ),
        )
