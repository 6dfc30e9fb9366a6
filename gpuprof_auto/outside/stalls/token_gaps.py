"""Stalls as a client feels them: the whole gap between two tokens, and not what happens all the time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.stalls.detect import CHUNK, PREFILLS, RankStalls, is_stall
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ms

_FREQUENT_SHARE = 0.2  # of the steps
_FEWEST_FOR_A_CONDITION = 30
_FAR_ABOVE = 3  # times what nine in ten of a condition's stalls lose
_FEWEST_PERIODS, _LONGEST_PERIOD, _LEAST_IN_PERIOD = 10, 16, 0.8
_MOST_AFTER_A_SYNC = 2.2  # times the expected: the host's time and the GPU's, one after the other


@dataclass(frozen=True)
class Condition:
    """A cause that delays so many steps that none of them is news. The figures are of the worst rank."""

    cause: str
    detail: str
    ranks: list[int]
    share_of_steps: float
    lost_ms: float
    waited_for: int | None


def as_felt(
    stalls: list[RankStalls], step_counts: Mapping[JobRank, int]
) -> tuple[list[RankStalls], list[Condition]]:
    kept: list[RankStalls] = []
    found: list[Condition] = []
    for own in group_by(stalls, lambda stalled: stalled.rank):
        count = step_counts[own[0].rank]
        frequent = _frequent_causes([s for s in own if s.reason not in (PREFILLS, CHUNK)], count)
        for reason in (PREFILLS, CHUNK):
            if gaps := [stalled for stalled in own if stalled.reason == reason]:
                others = [stalled for stalled in own if stalled.reason not in (PREFILLS, CHUNK)]
                settled = [stalled for stalled in own if stalled.reason in {PREFILLS, CHUNK} - {reason}]
                own = [*settled, *_share(gaps[0], others, frequent)]
        rare, conditions = _set_conditions_apart(own, count)
        found += conditions
        for stalled in rare:
            if (is_periodic := _is_periodic(stalled)).any():
                found.append(_condition([replace(stalled, rows=stalled.rows[is_periodic])], np.inf, count))
            if not is_periodic.all():
                kept.append(replace(stalled, rows=stalled.rows[~is_periodic]))
    conditions = [
        replace(max(alike, key=lambda one: one.lost_ms), ranks=sorted({one.ranks[0] for one in alike}))
        for alike in group_by(found, lambda condition: (condition.cause, condition.waited_for))
    ]
    return kept, sorted(conditions, key=lambda condition: -condition.lost_ms)


def _frequent_causes(stalls: list[RankStalls], step_count: int) -> set[str]:
    counts: Counter[str] = Counter()
    for stalled in stalls:
        counts[stalled.reason.cause] += int(stalled.rows["is_largest_share"].sum())
    least = max(_FREQUENT_SHARE * step_count, _FEWEST_FOR_A_CONDITION)
    return {cause for cause, count in counts.items() if count >= least}


def _share(prefills: RankStalls, others: list[RankStalls], frequent: set[str]) -> Iterator[RankStalls]:
    """A stall during a delay by prefills is a share of that one gap. A condition is never its cause."""
    gaps, shares_ns, outside = prefills.rows.copy(), [prefills.lost_ns], []
    for stalled in others:
        gap = np.searchsorted(gaps["step"], stalled.rows["step"]).clip(max=len(gaps) - 1)
        is_inside = (gaps["first_step"][gap] <= stalled.rows["step"]) & (
            stalled.rows["step"] <= gaps["step"][gap]
        )
        shares_ns.append(np.bincount(gap[is_inside], stalled.lost_ns[is_inside], len(gaps)).astype(np.int64))
        outside.append(stalled.rows[~is_inside])
    gaps["duration_ns"] += sum(shares_ns[1:])
    is_long = is_stall(gaps["duration_ns"], gaps["expected_ns"]) | np.any(
        [0 * gaps["step"], *shares_ns[1:]], axis=0
    )
    may_lead = [True, *(stalled.reason.cause not in frequent for stalled in others)]
    largest = np.argmax(np.array(shares_ns) * np.c_[may_lead], axis=0)
    for index, (stalled, rest) in enumerate(zip([prefills, *others], [gaps[:0], *outside], strict=True)):
        gaps["lost_ns"], gaps["is_largest_share"] = shares_ns[index], largest == index
        rows = np.r_[rest, gaps[is_long & (shares_ns[index] > 0)]]
        yield replace(stalled, rows=rows[np.argsort(rows["step"])])


def _set_conditions_apart(own: list[RankStalls], step_count: int) -> tuple[list[RankStalls], list[Condition]]:
    """A stall that is far worse than the condition's usual ones stays a stall."""
    bar_ns, conditions = {}, []
    for cause in _frequent_causes(own, step_count):
        alike = [stalled for stalled in own if stalled.reason.cause == cause]
        lost_ns = np.concatenate([stalled.lost_ns for stalled in alike])
        bar_ns[cause] = _FAR_ABOVE * float(np.quantile(lost_ns, 0.9))
        conditions.append(_condition(alike, bar_ns[cause], step_count))
    # What has no cause of its own, and is no worse, is the same trouble where the log did not catch it.
    bar_ns.setdefault("unknown", max((bar_ns[cause] for cause in bar_ns.keys() - {"prefill"}), default=0))
    rare = (replace(s, rows=s.rows[~_is_usual(s, bar_ns.get(s.reason.cause, 0))]) for s in own)
    return [stalled for stalled in rare if len(stalled.rows)], conditions


def _is_periodic(stalled: RankStalls) -> Column:
    """A loop that waits for the GPU every few steps loses its overlap once in each period."""
    rows = stalled.rows
    is_short = rows["between_steps"] & (rows["duration_ns"] <= _MOST_AFTER_A_SYNC * rows["expected_ns"])
    steps = np.unique(rows["step"][is_short])
    if stalled.reason.cause != "unknown" or len(steps) < _FEWEST_PERIODS:
        return np.zeros(len(rows), bool)
    period = int(np.median(np.diff(steps)))
    phase = np.bincount(steps % period).argmax()
    is_regular = 1 < period <= _LONGEST_PERIOD and (steps % period == phase).mean() >= _LEAST_IN_PERIOD
    return np.asarray(is_short & (rows["step"] % period == phase) & is_regular)


def _is_usual(stalled: RankStalls, bar_ns: float) -> Column:
    rows = stalled.rows
    return np.asarray(rows["is_largest_share"] & (rows["duration_ns"] - rows["expected_ns"] <= bar_ns))


def _condition(alike: list[RankStalls], bar_ns: float, step_count: int) -> Condition:
    usual_ns: list[Column] = [stalled.lost_ns[_is_usual(stalled, bar_ns)] for stalled in alike]
    main = alike[int(np.argmax([lost_ns.sum() for lost_ns in usual_ns]))]
    return Condition(
        cause=main.reason.cause,
        detail=main.detail,
        ranks=[main.rank.number],
        share_of_steps=round(min(sum(map(len, usual_ns)) / step_count, 1), 4),
        lost_ms=as_ms(sum(int(lost_ns.sum()) for lost_ns in usual_ns)),
        waited_for=main.waited_for.number if main.waited_for else None,
    )
