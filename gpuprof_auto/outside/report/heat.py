"""Each rank's own time by step. Whole steps take equally long on ranks that wait for each other."""

import numpy as np

from gpuprof_auto.outside.evidence.activity import Activity, Logged, Traced
from gpuprof_auto.outside.evidence.steps import medians_by
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.traces.columns import Column

_COLUMNS = 120


class HeatMap:
    def __init__(self) -> None:
        self._steps_in_a_column = 0
        self._own_ns: dict[JobRank, dict[int, float]] = {}
        self._tail_ns = 0.0  # gives a GPU's steps their length back, so that a brief host is not magnified

    def add(self, activity: Activity) -> None:
        number = activity.steps.number
        if isinstance(activity, Logged):
            self._tail_ns = max(self._tail_ns, float(np.median(activity.steps.tail_ns)))
        self._steps_in_a_column = self._steps_in_a_column or int(np.ptp(number)) // _COLUMNS + 1
        first_steps, own_ns, _ = medians_by(
            number - (number - 1) % self._steps_in_a_column, _own_ns(activity)
        )
        self._own_ns.setdefault(activity.rank, {}).update(zip(first_steps.tolist(), own_ns, strict=True))

    @property
    def ranks(self) -> list[JobRank]:
        return list(self._own_ns)

    def percent_over_median(self) -> tuple[list[int], Column]:
        """The first step of each column, and a matrix of ranks by columns."""
        steps = sorted({step for own in self._own_ns.values() for step in own})[-4 * _COLUMNS :]
        own_ns = np.array([[own.get(step, np.nan) for step in steps] for own in self._own_ns.values()])
        own_ns += self._tail_ns
        return steps, 100 * (own_ns / np.nanmedian(own_ns, axis=0).clip(min=1) - 1)


def _own_ns(activity: Activity) -> Column:
    steps = activity.steps
    if isinstance(activity, Traced) and activity.gpu:
        return activity.gpu.compute_ns
    if isinstance(activity, Logged):
        waited_ns = activity.waits.within(steps.done_ns - steps.cycle_ns, steps.done_ns)
        return np.asarray(steps.cycle_ns - waited_ns - steps.tail_ns).clip(min=0)  # a tail may be a wait too
    return steps.cycle_ns
