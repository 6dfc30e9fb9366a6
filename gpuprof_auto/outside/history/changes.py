"""A lasting change in the time of a decode step, at the same load."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuprof_auto.outside.history.summary import Summary
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_time

_LEAST_CHANGE = math.log(1.05)
_FEWEST_SUMMARIES, _FEWEST_STEPS = 5, 20  # on each side; in each
_MOSTLY = 0.9
_MOST_LOADS = 256


@dataclass(frozen=True)
class Change:
    since: str
    change: float  # a share of the earlier time
    matched_steps: int


def find_change(summaries: Sequence[Summary]) -> Change | None:
    """Nearly all since then must have changed, the last few among them, and nearly nothing before."""
    totals = Counter[int]()
    for summary in summaries:
        totals.update({load: sums.steps for load, sums in summary.loads.items()})
    column_of = {load: column for column, (load, _) in enumerate(totals.most_common(_MOST_LOADS))}
    steps, log_ns = np.zeros((2, len(summaries), len(column_of)))
    for row, summary in enumerate(summaries):
        for load in summary.loads.keys() & column_of.keys():
            steps[row, column_of[load]], log_ns[row, column_of[load]] = (
                summary.loads[load].steps,
                summary.loads[load].log_ns,
            )
    if len(summaries) < 2 * _FEWEST_SUMMARIES:
        return None
    first = _best_split(steps, log_ns)
    is_shared = steps[:first].any(axis=0) & steps[first:].any(axis=0)
    steps, log_ns = steps[:, is_shared], log_ns[:, is_shared]
    usual = log_ns[:first].sum(axis=0) / steps[:first].sum(axis=0)
    counts = steps.sum(axis=1)
    excess = np.where(
        counts >= _FEWEST_STEPS, (log_ns - steps * usual).sum(axis=1) / counts.clip(min=1), np.nan
    )
    before, after = (part[~np.isnan(part)] for part in np.split(excess, [first]))
    if min(len(before), len(after)) < _FEWEST_SUMMARIES:
        return None
    change = float(np.median(after) - np.median(before))
    has_changed = [(part - np.median(before)) / (change or 1) > 0.5 for part in (before, after)]
    is_lasting = has_changed[1].mean() >= _MOSTLY and has_changed[1][-3:].all()
    if abs(change) < _LEAST_CHANGE or not is_lasting or has_changed[0].mean() > 1 - _MOSTLY:
        return None
    matched = min(counts[:first].sum(), counts[first:].sum())
    return Change(as_time(summaries[first].since_ns), round(math.expm1(change), 4), int(matched))


def _best_split(steps: Column, log_ns: Column) -> int:
    """Where the two sides differ most surely, load by load. A summary counts once, however many its steps."""
    weight = steps / steps.sum(axis=1, keepdims=True).clip(min=1)
    early, early_sum = (np.cumsum(part, axis=0) for part in (weight, weight * log_ns / steps.clip(min=1)))
    late, late_sum = early[-1] - early, early_sum[-1] - early_sum
    both = (early + late).clip(min=1e-9)
    difference = ((early * late_sum - late * early_sum) / both).sum(axis=1)
    certainty = abs(difference) / np.sqrt((early * late / both).sum(axis=1).clip(min=1e-9))
    return int(certainty[:-1].argmax()) + 1
