"""Sharing host time out among spans and steps, so that no moment counts twice."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.intervals import IntervalSet, Nesting
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.steps import Breakdown, Steps
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column

IN_STEP, BETWEEN_STEPS = "(step, outside any span)", "(between steps, outside any span)"
ON_DEVICE = "(on the GPU)"

Measure = Callable[[Column, Column], Column]  # of intervals, by their starts and ends


def place_of(span: str) -> str:
    """For a sentence."""
    places = {IN_STEP: "in the step itself", BETWEEN_STEPS: "between steps", ON_DEVICE: "on the GPU"}
    return places.get(span, f"in {span}")


class Intervals(NamedTuple):
    name: Column
    start_ns: Column
    end_ns: Column
    thread: Column


class SpansOfSteps:
    def __init__(
        self, names: Sequence[str], roles: Roles, spans: Intervals, steps: Steps, step_threads: Column
    ) -> None:
        self._results = roles.names("results")  # they are about the step before
        begun = [np.searchsorted(steps.start_ns, time_ns) for time_ns in (spans.start_ns, spans.end_ns)]
        is_short = begun[1] - begun[0] < 2  # a span around the whole loop says nothing about a step
        of_steps = (np.full(len(steps), len(names)), steps.start_ns, steps.end_ns, step_threads)
        self._names, self._steps = [*names, IN_STEP, BETWEEN_STEPS], steps
        self._all = Intervals(*(np.r_[a[is_short], b] for a, b in zip(spans, of_steps, strict=True)))
        self._nesting = Nesting(*self._all[1:])
        self._step = self._owners()

    def share_out(self, measure: Measure = lambda start_ns, end_ns: end_ns - start_ns) -> Breakdown[str]:
        """Each span gets what lies in it and in none of its children."""
        name, start_ns, end_ns, _ = self._all
        steps, own = self._steps, self._nesting.own(measure(start_ns, end_ns))
        gaps = steps.start_ns - steps.gap_ns, steps.start_ns
        spanned = IntervalSet(start_ns, end_ns)
        bare_start_ns, bare_end_ns = spanned.end_ns[:-1], spanned.start_ns[1:]
        step_after = np.searchsorted(steps.start_ns, bare_end_ns).clip(max=len(steps) - 1)
        is_in_gap = (gaps[0][step_after] <= bare_start_ns) & (bare_end_ns <= gaps[1][step_after])
        bare = np.bincount(
            step_after, np.where(is_in_gap, measure(bare_start_ns, bare_end_ns), 0), len(steps)
        )
        return Breakdown.of(
            self._names,
            np.r_[name, np.full(len(steps), len(self._names) - 1)],
            np.r_[self._step, np.arange(len(steps))],
            np.r_[own, bare.astype(np.int64)],
        )

    def _owners(self) -> Column:
        steps, spans = self._steps, self._all
        following = np.searchsorted(steps.end_ns, spans.start_ns, "right")
        nearest = following.clip(max=len(steps) - 1)
        is_in_cycle = (following < len(steps)) & (spans.end_ns > (steps.start_ns - steps.gap_ns)[nearest])
        is_result = np.array([name.startswith(self._results) for name in self._names])[spans.name]
        return np.where(is_result, following - 1, np.where(is_in_cycle, following, NOT_FOUND))
