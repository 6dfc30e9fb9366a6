"""Stretches of time: how much they cover, and how they nest."""

import numpy as np

from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, groups


class IntervalSet:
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

    def gaps_in(self, start_ns: Column, end_ns: Column) -> tuple[Column, Column, Column]:
        """What it leaves of some disjoint intervals in order: starts, ends, and the interval of each."""
        edges_ns = np.unique(np.r_[start_ns, end_ns, self.start_ns, self.end_ns])
        first_ns, last_ns = edges_ns[:-1], edges_ns[1:]
        owner = np.searchsorted(start_ns, first_ns, "right") - 1
        is_gap = (owner >= 0) & (last_ns <= end_ns[owner]) & (self.within(first_ns, last_ns) == 0)
        return first_ns[is_gap], last_ns[is_gap], owner[is_gap]


class Nesting:
    """Which interval lies directly inside which, on each thread."""

    def __init__(self, start_ns: Column, end_ns: Column, thread: Column) -> None:
        end_ns = np.maximum(end_ns, start_ns + 1)
        self.parent = np.full(len(start_ns), NOT_FOUND)
        order = np.lexsort((-end_ns, start_ns))
        self._start_ns, self._end_ns, self._thread, self._order = start_ns, end_ns, thread, order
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

    def innermost(self, time_ns: Column, thread: Column) -> Column:
        """The interval that holds each moment on its thread, or NOT_FOUND."""
        found = np.full(len(time_ns), NOT_FOUND)
        for one in np.intersect1d(thread, self._thread).tolist():
            rows, asked = self._order[self._thread[self._order] == one], np.flatnonzero(thread == one)
            latest = np.searchsorted(self._start_ns[rows], time_ns[asked], "right") - 1
            found[asked] = np.r_[rows, NOT_FOUND][latest]
        asked = np.flatnonzero(found != NOT_FOUND)
        while len(asked := asked[self._end_ns[found[asked]] <= time_ns[asked]]):
            found[asked] = self.parent[found[asked]]
            asked = asked[found[asked] != NOT_FOUND]
        return found

    def outermost(self, rows: Column) -> Column:
        """The interval that holds each and lies in no other. NOT_FOUND stays."""
        parent = np.r_[self.parent, NOT_FOUND]
        while (parent[rows] != NOT_FOUND).any():
            rows = np.where(parent[rows] == NOT_FOUND, rows, parent[rows])
        return rows

    def own(self, amount: Column) -> Column:
        """Each interval's amount, less its children's."""
        of_children = np.bincount(self.parent + 1, amount, len(amount) + 1)[1:]
        return np.asarray((amount - of_children).clip(min=0), np.int64)
