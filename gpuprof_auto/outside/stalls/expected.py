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
    """A plane over size and context, bent to fit each of them, then scaled to the moment."""
    size = np.maximum(steps.tokens, steps.batch_size).clip(min=1)
    context = steps.context.clip(min=1)
    largest = medians_by(_bins(size[is_fitted]), size[is_fitted])[1][-1]
    by_load = (size / largest).clip(min=1)  # past what is well known, time grows at worst as the tokens do
    size = size.clip(max=largest)
    by_load *= _plane(np.c_[np.ones(len(steps)), size, context], time_ns / by_load, is_fitted)
    for measure in (size, context):
        by_load *= _curve(measure, time_ns / by_load, is_fitted)
    block = np.arange(len(steps)) * max(len(steps) // _STEPS_IN_A_BLOCK, 1) // len(steps)
    blocks, factors, _ = medians_by(block[is_fitted], (time_ns / by_load)[is_fitted])
    return np.asarray(by_load * np.interp(block, blocks, factors))


def _plane(load: Column, time_ns: Column, is_fitted: Column) -> Column:
    """Least squares of relative errors, which gives a stall next to no weight."""
    relative = (load / time_ns[:, None])[is_fitted]
    slopes = np.linalg.lstsq(relative, np.ones(len(relative)), rcond=None)[0]
    return np.asarray(load @ slopes.clip(min=0))


def _curve(size: Column, values: Column, is_fitted: Column) -> Column:
    """Straight lines through the medians of bins of sizes."""
    bins = _bins(size[is_fitted])
    sizes, medians = (medians_by(bins, column[is_fitted])[1] for column in (size, values))
    return np.asarray(np.interp(size, sizes, medians))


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
