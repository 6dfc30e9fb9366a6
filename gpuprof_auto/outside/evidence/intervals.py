"""Stretches of time: how much they cover, and how they nest."""

import numpy as np

from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, groups


class Cover:
    """The union of some intervals."""

    def __init__(self, start_ns: Column, end_ns: Column) -> None:
        order = np.argsort(start_ns, kind="stable")
        start_ns, reach_ns = start_ns[order], np.maximum.accumulate(np.maximum(end_ns, start_ns)[order])
        is_first = np.ones(len(order), bool)
        is_first[1:] = start_ns[1:] > reach_ns[:-1]
        self.start_ns: Column = start_ns[is_first]
        self.end_ns: Column = reach_ns[np.roll(is_first, -1)]
        self._before_ns = np.r_[0, np.cumsum(self.end_ns - self.start_ns)]

    @property
    def total_ns(self) -> int:
        return int(self._before_ns[-1])

    def until(self, time_ns: Column) -> Column:
        if not len(self.start_ns):
            return np.zeros(len(time_ns), np.int64)
        begun = np.searchsorted(self.start_ns, time_ns)
        still_to_come_ns = np.where(begun, self.end_ns[begun - 1] - time_ns, 0).clip(min=0)
        return np.asarray(self._before_ns[begun] - still_to_come_ns)

    def within(self, start_ns: Column, end_ns: Column) -> Column:
        return np.asarray(self.until(end_ns) - self.until(start_ns))


class Nesting:
    """Which interval lies directly inside which, on each thread."""

    def __init__(self, start_ns: Column, end_ns: Column, thread: Column) -> None:
        end_ns = np.maximum(end_ns, start_ns + 1)
        self.parent = np.full(len(start_ns), NOT_FOUND)
        order = np.lexsort((-end_ns, start_ns))
        for _, rows in groups(np.unique(thread, return_inverse=True)[1][order], order):
            places = np.arange(len(rows))
            depth = places - np.searchsorted(np.sort(end_ns[rows]), start_ns[rows], "right")
            above = places[:0]
            for _, level in groups(depth, places):
                if len(above):
                    self.parent[rows[level]] = rows[above[np.searchsorted(above, level) - 1]]
                above = level
        is_inside = (start_ns[self.parent] <= start_ns) & (end_ns <= end_ns[self.parent])
        self.parent[~is_inside] = NOT_FOUND  # those of coroutines may merely overlap

    def own(self, amount: Column) -> Column:
        """Each interval's amount, less its children's."""
        of_children = np.bincount(self.parent + 1, amount, len(amount) + 1)[1:]
        return np.asarray((amount - of_children).clip(min=0), np.int64)
