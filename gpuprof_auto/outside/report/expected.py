"""How long each step should have taken, going by the steps that are most like it."""

import numpy as np

from gpuprof_auto.outside.evidence.steps import Steps, medians_by
from gpuprof_auto.outside.traces.columns import Column, groups

_FEWEST_STEPS = 5
_FEWEST_IN_A_BIN = 9  # so that a few stalls cannot move its median
_BIN_RATIO = 1.15
_STEPS_IN_A_BLOCK = 101  # a change that lasts half as long is the new normal


def expected_times(steps: Steps, time_ns: Column) -> Column:
    """NaN where there are too few steps of the kind."""
    expected_ns = np.full(len(steps), np.nan)
    kind = steps.stage * 2 + (steps.graph_replays > 0)
    for _, rows in groups(kind, np.arange(len(steps))):
        is_fitted = ~steps.is_captured[rows]
        if is_fitted.sum() >= _FEWEST_STEPS:
            expected_ns[rows] = _fit(steps[rows], time_ns[rows].clip(min=1), is_fitted)
    return expected_ns


def _fit(steps: Steps, time_ns: Column, is_fitted: Column) -> Column:
    """A product of three factors, each fitted to what the others leave: size, context and the moment."""
    size = np.maximum(steps.tokens, steps.batch_size).clip(min=1)
    context = steps.context.clip(min=1)
    by_context = np.ones(len(steps))
    for _ in range(2):
        by_size, largest = _curve(size, time_ns / by_context, is_fitted)
        by_size *= (size / largest).clip(min=1)  # at worst, time grows as the tokens do
        by_context, _ = _curve(context, time_ns / by_size, is_fitted)
    by_load = by_size * by_context
    block = np.arange(len(steps)) * max(len(steps) // _STEPS_IN_A_BLOCK, 1) // len(steps)
    blocks, factors, _ = medians_by(block[is_fitted], (time_ns / by_load)[is_fitted])
    return np.asarray(by_load * np.interp(block, blocks, factors))


def _curve(size: Column, values: Column, is_fitted: Column) -> tuple[Column, float]:
    """Straight lines through the medians of bins of sizes, and the size at which they end."""
    bins = _bins(size[is_fitted])
    sizes, medians = (medians_by(bins, column[is_fitted])[1] for column in (size, values))
    return np.interp(size, sizes, medians), sizes[-1]


def _bins(size: Column) -> Column:
    """Geometric, with sparse ones joined to their neighbours."""
    narrow = (np.log(size) / np.log(_BIN_RATIO)).astype(np.int64)
    joined, current, held = [], 0, 0
    for count in np.bincount(narrow).tolist():
        joined.append(current)
        held += count
        if held >= _FEWEST_IN_A_BIN:
            current, held = current + 1, 0
    last = current if held >= _FEWEST_STEPS else max(current - 1, 0)
    return np.asarray(np.minimum(joined, last)[narrow])
