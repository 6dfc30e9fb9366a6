"""The steps of two runs that did the same work, and how their times compare."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.activity import Activity, TraceActivity
from gpuprof_auto.outside.evidence.steps import Steps, medians_by
from gpuprof_auto.outside.traces.columns import Column

SLOWER, FASTER, UNCHANGED, NOT_COMPARABLE = "slower", "faster", "unchanged", "not_enough_evidence"
FEWEST_MATCHED = 4
MOST_BLOCKS = 8

_STUDENTS_T = {2: 12.7, 3: 4.3, 4: 3.2, 5: 2.8, 6: 2.6, 7: 2.4, 8: 2.4}  # 95%, by the number of blocks
_STALL_RATIO = 1.3


class Samples:
    """Times in the order in which they were taken, in buckets of equal load."""

    def __init__(self, load: Column, times_ns: Column) -> None:
        self.times_ns = times_ns
        self.loads, self.median_ns, self.counts = medians_by(load, times_ns)
        self.bucket = np.searchsorted(self.loads, load)
        self.shares = self.median_ns * self.counts / max((self.median_ns * self.counts).sum(), 1)

    def by_sample(self, buckets: Column, values: Column) -> Column:
        """0 for the samples of other buckets."""
        by_bucket = np.zeros(len(self.loads))
        by_bucket[buckets] = values
        return np.asarray(by_bucket[self.bucket])


class Side(Samples):
    """The undisturbed steps of one stage in one run."""

    def __init__(self, activities: Sequence[Activity], stage: int) -> None:
        self._lengths = [len(activity.steps) for activity in activities]
        every = Steps.join([activity.steps for activity in activities])
        is_undisturbed = np.concatenate([activity.steps.is_undisturbed for activity in activities])
        is_undisturbed &= np.concatenate(
            [
                ~a.lacks_kernels if isinstance(a, TraceActivity) else np.ones(len(a.steps), bool)
                for a in activities
            ]
        )
        self._rows = np.flatnonzero((every.stage == stage) & is_undisturbed)
        self._has_spans = np.concatenate([activity.has_spans for activity in activities])[self._rows]
        self.steps = every[self._rows]
        super().__init__(self.steps.load_bucket, self.steps.cycle_ns)

    def weights(self, buckets: Column, weight: Column) -> list[Column]:
        """For each activity. They share each bucket's weight among its steps, without the stalls."""
        is_usual = self._has_spans & (self.steps.cycle_ns <= _STALL_RATIO * self.median_ns[self.bucket])
        usual = np.bincount(self.bucket, is_usual, len(self.loads))[buckets]
        weights = np.zeros(sum(self._lengths))
        weights[self._rows] = np.where(is_usual, self.by_sample(buckets, weight / usual.clip(min=1)), 0)
        return np.split(weights, np.cumsum(self._lengths)[:-1])


class Times(NamedTuple):
    matched: int
    old_ns: float
    new_ns: float
    noise: float  # as a share of the old time
    share: float  # of each run's time
    in_old: Column  # the buckets that both have
    in_new: Column
    weight: Column
    mean_change: float  # with the stalls, which medians leave out
    mean_noise: float

    @property
    def change(self) -> float:
        return self.new_ns / max(self.old_ns, 1) - 1


class Match(NamedTuple):
    times: Times
    old_weights: list[Column]
    new_weights: list[Column]


def match(old: Side, new: Side) -> Match | None:
    if (times := match_samples(old, new)) is None:
        return None
    return Match(times, old.weights(times.in_old, times.weight), new.weights(times.in_new, times.weight))


def match_samples(old: Samples, new: Samples) -> Times | None:
    """Both runs are weighted to the mix of loads that they share."""
    _, in_old, in_new = np.intersect1d(old.loads, new.loads, return_indices=True)
    weight = np.minimum(old.counts[in_old], new.counts[in_new])
    if not weight.any():
        return None
    old_ns, new_ns = old.median_ns[in_old], new.median_ns[in_new]
    noises = _drift(old, old.by_sample(in_old, new_ns)), _drift(new, new.by_sample(in_new, old_ns))
    (old_mean, old_noise), (new_mean, new_noise) = _mean_over_median(old), _mean_over_median(new)
    ratio = np.average(new_ns, weights=weight) / max(np.average(old_ns, weights=weight), 1)
    return Times(
        int(weight.sum()),
        float(np.average(old_ns, weights=weight)),
        float(np.average(new_ns, weights=weight)),
        float(np.hypot(*noises)),
        float(np.minimum(old.shares[in_old], new.shares[in_new]).sum()),
        in_old,
        in_new,
        weight,
        float(ratio * new_mean / old_mean - 1),
        float(np.hypot(old_noise, new_noise)),
    )


def verdict_of(change: float, noise: float) -> str:
    return SLOWER if change > noise else FASTER if change < -noise else UNCHANGED


def noise_of(blocks: Sequence[float]) -> float:
    """From the logarithms of the parts of one run. Two runs differ as much, however many steps they have."""
    if len(blocks) < 2:
        return np.inf
    ordered = np.sort(blocks)
    if len(blocks) == MOST_BLOCKS:  # one may be warm-up
        ordered = ordered.clip(ordered[1], ordered[-2])
    return _STUDENTS_T[len(blocks)] * float(ordered.std(ddof=1))


def _mean_over_median(samples: Samples) -> tuple[float, float]:
    """And its noise. What happens in only one block, such as warm-up or a hiccup, does not count."""
    blocks = min(MOST_BLOCKS, len(samples.times_ns))
    taken, usual = (
        np.array_split(ns, blocks) for ns in (samples.times_ns, samples.median_ns[samples.bucket])
    )
    ratios = sorted(
        max(own.sum(), 1) / max(median.sum(), 1) for own, median in zip(taken, usual, strict=True)
    )
    return float(np.mean(ratios[1:-1] or ratios)), noise_of(np.log(ratios).tolist())


def _drift(samples: Samples, others_ns: Column) -> float:
    is_matched = others_ns > 0
    ratios = np.log(samples.times_ns[is_matched].clip(min=1) / others_ns[is_matched])
    blocks = np.array_split(ratios, max(min(MOST_BLOCKS, len(ratios)), 1))
    return noise_of([float(np.median(block)) for block in blocks if len(block)])
