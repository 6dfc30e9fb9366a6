"""The steps of two runs that did the same work, and how their times compare."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.activity import Activity, Traced
from gpuprof_auto.outside.evidence.steps import Steps, medians_by
from gpuprof_auto.outside.traces.columns import Column

FEWEST_MATCHED = 4

_MOST_BLOCKS = 8
_STUDENTS_T = {2: 12.7, 3: 4.3, 4: 3.2, 5: 2.8, 6: 2.6, 7: 2.4, 8: 2.4}  # 95%, by the number of blocks
_STALL_RATIO = 1.3


class Side:
    """The undisturbed steps of one stage in one run."""

    def __init__(self, activities: Sequence[Activity], stage: int) -> None:
        self._lengths = [len(activity.steps) for activity in activities]
        every = Steps.join([activity.steps for activity in activities])
        is_undisturbed = np.concatenate([activity.steps.is_undisturbed for activity in activities])
        is_undisturbed &= np.concatenate(
            [~a.lacks_kernels if isinstance(a, Traced) else np.ones(len(a.steps), bool) for a in activities]
        )
        self._rows = np.flatnonzero((every.stage == stage) & is_undisturbed)
        self._has_spans = np.concatenate([activity.has_spans for activity in activities])[self._rows]
        self.steps = every[self._rows]
        self.loads, self.median_ns, self.counts = medians_by(self.steps.load, self.steps.cycle_ns)
        self.bucket = np.searchsorted(self.loads, self.steps.load)

    def by_step(self, buckets: Column, values: Column) -> Column:
        """0 for the steps of other buckets."""
        by_bucket = np.zeros(len(self.loads))
        by_bucket[buckets] = values
        return np.asarray(by_bucket[self.bucket])

    def weights(self, buckets: Column, weight: Column) -> list[Column]:
        """For each activity. They share each bucket's weight among its steps, without the stalls."""
        is_usual = self._has_spans & (self.steps.cycle_ns <= _STALL_RATIO * self.median_ns[self.bucket])
        usual = np.bincount(self.bucket, is_usual, len(self.loads))[buckets]
        weights = np.zeros(sum(self._lengths))
        weights[self._rows] = self.by_step(buckets, weight / usual.clip(min=1)) * is_usual
        return np.split(weights, np.cumsum(self._lengths)[:-1])


class Match(NamedTuple):
    steps: int
    old_ns: float
    new_ns: float
    noise: float  # as a share of the old time
    old_weights: list[Column]
    new_weights: list[Column]


def match(old: Side, new: Side) -> Match | None:
    """Both runs are weighted to the mix of loads that they share."""
    _, in_old, in_new = np.intersect1d(old.loads, new.loads, return_indices=True)
    weight = np.minimum(old.counts[in_old], new.counts[in_new])
    if not weight.any():
        return None
    old_ns, new_ns = old.median_ns[in_old], new.median_ns[in_new]
    noises = _drift(old, old.by_step(in_old, new_ns)), _drift(new, new.by_step(in_new, old_ns))
    return Match(
        int(weight.sum()),
        float(np.average(old_ns, weights=weight)),
        float(np.average(new_ns, weights=weight)),
        float(np.hypot(*noises)),
        old.weights(in_old, weight),
        new.weights(in_new, weight),
    )


def _drift(side: Side, others_ns: Column) -> float:
    """How far the parts of one run differ. Two runs differ as much, however many steps they have."""
    is_matched = others_ns > 0
    ratios = np.log(side.steps.cycle_ns[is_matched].clip(min=1) / others_ns[is_matched])
    blocks = min(_MOST_BLOCKS, len(ratios))
    if blocks < 2:
        return np.inf
    medians = np.sort([np.median(block) for block in np.array_split(ratios, blocks)])
    medians = (
        medians.clip(medians[1], medians[-2]) if blocks == _MOST_BLOCKS else medians
    )  # one may be warm-up
    return _STUDENTS_T[blocks] * float(medians.std(ddof=1))
