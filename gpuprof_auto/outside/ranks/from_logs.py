"""Ranks that step together, by their step logs.

Their steps take equally long, so the slow one is the one that spends least of a step waiting.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gpuprof_auto.outside.evidence.activity import LogActivity
from gpuprof_auto.outside.evidence.spans import place_of
from gpuprof_auto.outside.evidence.steps import Steps
from gpuprof_auto.outside.ranks.assessments import (
    LOGS,
    Assessment,
    Comparison,
    Excess,
    largest_excess,
    more_load,
    not_slow,
    slow,
)
from gpuprof_auto.outside.ranks.lateness import HOST_THRESHOLD, judge_group, over_peers
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import in_ms, in_time
from gpuprof_auto.rundir.step_log import COLLECTIVE_WAIT, CPU_WAIT, GC, STOPPED

_BLIND = "a step log cannot tell computing from waiting within the forward"
_CLOCK_DRIFT = 1e-4
_LEAST_RARE_NS, _RARE_STEPS = 1e9, 10


@dataclass(frozen=True)
class RankSteps:
    """The little that is kept of each log, since there may be a thousand."""

    rank: JobRank
    steps: Steps
    wait_ns: Column
    stopped_ns: Column
    forward_ns: Column | None
    forward_spans: tuple[str, ...]
    waits_in_steps: bool
    span_ns: dict[str, float]  # these two are means of a step
    pause_ns: dict[str, float]

    @classmethod
    def of(cls, logged: LogActivity, most_steps: int) -> "RankSteps":
        rows = np.flatnonzero(logged.steps.is_undisturbed & logged.has_spans)[-most_steps:]
        rows = rows[np.unique(logged.steps.number[rows], return_index=True)[1]]
        steps, weights = logged.steps[rows], np.zeros(len(logged.steps))
        weights[rows] = 1 / max(len(rows), 1)
        cycle = steps.began_ns - steps.idle_before_ns, steps.done_ns
        stopped_ns = logged.pauses[STOPPED].within(*cycle) if STOPPED in logged.pauses else 0 * steps.done_ns
        pause_ns = dict.fromkeys(("garbage collection", "waiting for a free core"), 0.0)
        for name, cover in logged.pauses.items():
            for prefix, words in zip((GC, CPU_WAIT), pause_ns, strict=True):
                if name.startswith(prefix):
                    pause_ns[words] += cover.within(*cycle).sum() / max(len(rows), 1)
        forward_spans = logged.roles.names("forward")
        forward_ns = logged.spans.by_step(len(logged.steps), forward_spans)[rows].astype(np.float32)
        return cls(
            rank=logged.rank,
            steps=steps,
            wait_ns=(logged.waits.within(*cycle) - stopped_ns).clip(min=0).astype(np.float32),
            stopped_ns=stopped_ns.astype(np.float32),
            forward_ns=forward_ns if forward_ns.any() else None,
            forward_spans=forward_spans,
            waits_in_steps=_mostly(logged.waits.within(steps.start_ns, steps.end_ns) > 0),
            span_ns={
                name: ns
                for name, ns in logged.spans.totals(weights).items()
                if name != COLLECTIVE_WAIT and logged.roles.get(name) != "wait"
            },
            pause_ns=pause_ns,
        )


def compare_logs(logs: list[RankSteps]) -> Comparison | None:
    """None if steps of one number were not run together."""
    numbers = reduce(
        lambda a, b: np.intersect1d(a, b, assume_unique=True), (log.steps.number for log in logs)
    )
    group = _Group(logs, [np.searchsorted(log.steps.number, numbers).astype(np.int32) for log in logs])
    if not len(numbers) or not group.is_in_lockstep():
        return None
    excess_ns, is_blind = group.excess()
    rare_ns, cycle_ns = group.rare_losses(excess_ns), np.median(group.cycle_ns, axis=0)
    is_usual = ~rare_ns.any(axis=0)
    judged, rotating_ns = judge_group(np.where(is_usual, excess_ns, 0), cycle_ns, HOST_THRESHOLD)
    comparison = Comparison(rotating_ns=rotating_ns)
    for index, (log, late) in enumerate(zip(logs, judged, strict=True)):
        late_ns = np.where(rare_ns[index] > 0, rare_ns[index], np.where(is_usual, excess_ns[index], 0))
        comparison.excesses[log.rank] = Excess(numbers, late_ns, cycle_ns)
        if late.pattern is None:
            assessment = not_slow(log.rank, LOGS, late, _BLIND if is_blind else None)
            if rare_ns[index].any():
                stopped_ns = log.stopped_ns[group.rows[index]]
                assessment = _with_rare_losses(assessment, rare_ns[index], stopped_ns, numbers, cycle_ns)
            comparison.assessments.append(assessment)
            continue
        load = more_load([log.steps for log in logs], group.rows, index, late)
        reason = load or _where(logs, index, late.excess_ns * (1 - late.first / len(numbers)), is_blind)
        cause, what = "load" if load else "host", "its peers wait for it"
        comparison.assessments.append(slow(log.rank, LOGS, late, cause, numbers, what, reason))
    return comparison


def _with_rare_losses(
    assessment: Assessment, lost_ns: Column, stopped_ns: Column, numbers: Column, cycle_ns: Column
) -> Assessment:
    worst, count, share = lost_ns.argmax(), np.count_nonzero(lost_ns), float(lost_ns.sum() / cycle_ns.sum())
    when = f"at step {numbers[worst]}" if count == 1 else f"in {count} steps, most at step {numbers[worst]}"
    reason = ", while its process was stopped" if 2 * stopped_ns[worst] > lost_ns[worst] else ""
    evidence = (
        f"its peers waited {in_time(lost_ns.sum())} for it {when}{reason}, {share:.1%} of the time [{LOGS}]"
    )
    assessment = replace(assessment, share=max(share, assessment.share), evidence=evidence)
    if share < HOST_THRESHOLD:
        return assessment
    return replace(
        assessment, is_slow=True, doubt=None, cause="host", cost_ns=float(lost_ns.mean()), pattern="rare"
    )


class _Group:
    """Its matrices are of ranks by the steps that all of them logged."""

    def __init__(self, logs: list[RankSteps], rows: list[Column]) -> None:
        self._logs, self.rows = logs, rows
        self._time_ns = self._matrix(log.steps.time_ns for log in logs)
        self.cycle_ns = self._time_ns + self._matrix(log.steps.idle_before_ns for log in logs)

    def is_in_lockstep(self) -> bool:
        first_ns, typical_ns = self._logs[0].steps.done_ns[self.rows[0]], np.median(self.cycle_ns[0])
        slack_ns = 2 * self.cycle_ns[0].mean() + _CLOCK_DRIFT * (first_ns[-1] - first_ns[0])
        for log, rows, cycle_ns in zip(self._logs, self.rows, self.cycle_ns, strict=True):
            ahead_ns = log.steps.done_ns[rows] - first_ns
            ahead_ns -= ahead_ns[0]
            is_as_fast = abs(np.median(cycle_ns - self.cycle_ns[0])) <= 0.03 * typical_ns
            if np.quantile(abs(ahead_ns - np.median(ahead_ns)), 0.9) > slack_ns or not is_as_fast:
                return False
        return True

    def excess(self) -> tuple[Column, bool]:
        """How much later than its peers each rank is, and whether some waiting is hidden from the log."""
        logs = self._logs
        own_ns = self.cycle_ns - self._matrix(log.wait_ns for log in logs)
        if all(_mostly(log.steps.device_ns > 0) for log in logs):
            return self._excess_on_gpus(own_ns), True
        forwards = [log.forward_ns for log in logs if log.forward_ns is not None]
        if any(log.waits_in_steps or (not forwards and _mostly(log.wait_ns > 0)) for log in logs):
            return over_peers(own_ns), False
        if len(forwards) == len(logs):
            return over_peers(own_ns - self._matrix(forwards)), True
        return over_peers(own_ns - self._time_ns if self._meets_within_steps() else self._time_ns), True

    def rare_losses(self, excess_ns: Column) -> Column:
        """What a rank cost its peers in single steps, which no median shows. A first step is excused."""
        steps, rows = self._logs[0].steps, self.rows[0]
        lost_ns = np.maximum(excess_ns, over_peers(self._matrix(log.stopped_ns for log in self._logs)))
        if steps.gpu_after_launch_ns.any():
            own_ns = self.cycle_ns - self._matrix(
                log.steps.gpu_after_launch_ns + log.wait_ns for log in self._logs
            )
            lost_ns = np.maximum(lost_ns, over_peers(own_ns))
        is_rare = lost_ns >= max(_LEAST_RARE_NS, _RARE_STEPS * float(np.median(self.cycle_ns[0])))
        is_first = np.isin(np.arange(len(rows)), np.unique(steps.stage[rows], return_index=True)[1])
        return np.asarray(np.where(is_rare & ~is_first & ~steps.follows_idle[rows], lost_ns, 0))

    def _excess_on_gpus(self, own_ns: Column) -> Column:
        """A GPU's time includes its wait for the others, so that of a late starter is the shortest."""
        device_ns = self._matrix(log.steps.device_ns for log in self._logs)
        is_known = (device_ns > 0).all(axis=0)
        idle_ns = np.median(self.cycle_ns - device_ns, axis=1, keepdims=True).clip(min=0)
        starts_late_ns = np.minimum(over_peers(own_ns - device_ns), idle_ns)  # a busy GPU hides its host
        launches_late_ns = over_peers(
            own_ns - self._matrix(log.steps.gpu_after_launch_ns for log in self._logs)
        )
        is_launch_bound = self._matrix(log.steps.is_launch_bound for log in self._logs) > 0
        return np.asarray(
            np.where(
                is_known, np.maximum(starts_late_ns, np.where(is_launch_bound, launches_late_ns, -np.inf)), 0
            )
        )

    def _meets_within_steps(self) -> bool:
        """Ranks leave a collective together, so either their steps' ends or their starts keep better time."""

        def unsteadiness(times: str) -> float:
            one, other = (getattr(self._logs[n].steps, times)[self.rows[n]] for n in (0, -1))
            return float(np.median(abs(np.diff(one - other, prepend=one[0] - other[0]))))

        return unsteadiness("end_ns") <= unsteadiness("start_ns")

    def _matrix(self, columns: Iterable[Column]) -> Column:
        return np.array([c[rows].astype(np.float32) for c, rows in zip(columns, self.rows, strict=True)])


def _where(logs: list[RankSteps], index: int, excess_ns: float, is_blind: bool) -> str:
    spans = [
        {n: ns for n, ns in log.span_ns.items() if not (is_blind and n in log.forward_spans)} for log in logs
    ]
    pause, pause_ns = largest_excess([log.pause_ns for log in logs], index)
    span, span_ns = largest_excess(spans, index)
    if pause_ns > excess_ns / 2:
        return f"it spends {in_ms(pause_ns)} more on {pause}"
    return f"it spends {in_ms(span_ns)} more {place_of(span)}" if span_ns > excess_ns / 4 else ""


def _mostly(is_so: Column) -> bool:
    return bool(2 * is_so.sum() > len(is_so))
