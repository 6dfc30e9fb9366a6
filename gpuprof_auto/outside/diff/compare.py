"""The comparison: its verdict, and the spans and kernels that account for a change."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from gpuprof_auto.outside.diff.matching import (
    FASTER,
    FEWEST_MATCHED,
    NOT_COMPARABLE,
    SLOWER,
    UNCHANGED,
    Match,
    Side,
    match,
    verdict_of,
)
from gpuprof_auto.outside.diff.results import Diff, PartChange, StageChange
from gpuprof_auto.outside.diff.serving import compare_batches, compare_request_times, compare_throughput
from gpuprof_auto.outside.diff.setups import compare_setups
from gpuprof_auto.outside.evidence.activity import Activity, TraceActivity
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.evidence.steps import Breakdown, Steps, mean_per_step
from gpuprof_auto.outside.period import Period
from gpuprof_auto.outside.requests.served import ServedRequests
from gpuprof_auto.outside.runs.job_ranks import FirstRanks
from gpuprof_auto.outside.startup import IDLE, OTHER_IMPORTS, read_startup
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ms
from gpuprof_auto.settings.windows import STAGES

_MOST_PARTS = 20
_MOST_UNNAMED = 0.1  # of the time in kernels
_LEAST_PART = 0.002  # of the total

_Activity = TypeVar("_Activity", bound=Activity)


class _Evidence:
    def __init__(self, sources: Sources) -> None:
        self.logs = _of_leaders(sources.logs())
        self.served = ServedRequests(sources, self.logs)
        self.traces = [traced for _, processes in sources.traces() for traced in processes]
        self.stepped = [traced for traced in self.traces if traced.has_steps]
        self.has_log = any(log.steps.is_undisturbed.any() for log in self.logs)

    @property
    def period(self) -> Period | None:
        """Of its logged steps."""
        edges_ns = [(log.zero_unix_ns or 0) + int(log.steps.done_ns[n]) for log in self.logs for n in (0, -1)]
        return Period(min(edges_ns), max(edges_ns)) if edges_ns else None

    def timed(self, by_logs: bool) -> Sequence[Activity]:
        return self.logs if by_logs else _of_leaders(sorted(self.stepped, key=lambda t: t.rank.order))


def compare(old_sources: Sources, new_sources: Sources) -> Diff:
    old, new = _Evidence(old_sources), _Evidence(new_sources)
    by_logs = old.has_log and new.has_log  # a profiled step is never compared with an unprofiled one
    timed = old.timed(by_logs), new.timed(by_logs)
    stages, not_compared = {}, []
    if all(timed):
        for code, name in enumerate(STAGES):
            sides = Side(timed[0], code), Side(timed[1], code)
            if (found := match(*sides)) and found.times.matched >= FEWEST_MATCHED:
                stages[name] = _change(found, *timed, *_kernels_and_operators(old.stepped, new.stepped, code))
            elif sides[0].steps or sides[1].steps:
                not_compared.append(f"{name}: {_why_not(found, sides[0].steps, sides[1].steps)}")
    if not all(timed):
        lacking = " and ".join(name for name, own in zip(("OLD", "NEW"), timed, strict=True) if not own)
        not_compared.append(f"no trace of {lacking} marks steps: record both with gpuprof-run")
    throughput = compare_throughput(old.served, new.served)
    request_times = compare_request_times(old.served, new.served)
    verdicts = {stage.verdict for stage in stages.values()} | ({throughput.verdict} if throughput else set())
    verdicts |= {time.verdict for time in request_times.values() if time.at_like_load}
    goes_by_step = any(stages or len(traced.steps) > 1 for traced in old.stepped + new.stepped)
    whole = None if goes_by_step else _whole_traces(old.traces, new.traces)
    kernels, operators = whole or ([], [])
    return Diff(
        verdict=next((v for v in (SLOWER, FASTER, UNCHANGED) if v in verdicts), NOT_COMPARABLE),
        source="step logs" if by_logs else "traces",
        stages=stages,
        not_compared=not_compared,
        whole_trace_kernels=kernels,
        whole_trace_operators=operators,
        differences=compare_setups(old_sources, new_sources),
        throughput=throughput,
        batches=compare_batches(*timed) if all(timed) else {},
        request_times=request_times,
        startup=_compare_startups(old_sources, new_sources),
        periods={
            name: period.describe() for name, one in (("old", old), ("new", new)) if (period := one.period)
        },
    )


def _compare_startups(*both: Sources) -> list[PartChange]:
    """Each ran once, so it has no noise to be judged by, and no say in the verdict."""
    found = [read_startup(own.processes, [run.manifest for run in own.runs]) for own in both]
    parts = [
        {p.name: p.duration_ms for p in one.parts if p.name != IDLE} for one in found if one and not one.doing
    ]
    if len(parts) < 2:
        return []
    # A package that is among the slowest in one run only would seem to have come or gone.
    for own, other in (parts, parts[::-1]):
        for name in [name for name in own if name.startswith("import ") and name not in other]:
            own[OTHER_IMPORTS] = own.get(OTHER_IMPORTS, 0) + own.pop(name)
    old, new = (own | {"in all": sum(own.values())} for own in parts)
    times_ms = {name: (old.get(name, 0), new.get(name, 0)) for name in old | new}
    changes = [
        PartChange(name, round(a, 3), round(b, 3), round(b - a, 3)) for name, (a, b) in times_ms.items()
    ]
    return sorted(changes, key=lambda part: (part.name != "in all", -abs(part.change_ms)))


def _of_leaders(activities: Iterable[_Activity]) -> list[_Activity]:
    leaders = FirstRanks()
    return [activity for activity in activities if leaders.includes(activity.rank)]


def _change(
    found: Match,
    old: Sequence[Activity],
    new: Sequence[Activity],
    kernels: list[PartChange],
    operators: list[PartChange],
) -> StageChange:
    times = found.times
    return StageChange(
        verdict=verdict_of(times.change, times.noise),
        matched_steps=times.matched,
        old_ms=as_ms(times.old_ns),
        new_ms=as_ms(times.new_ns),
        change=round(times.change, 5),
        noise=round(times.noise, 5),
        mean_change=round(times.mean_change, 5),
        mean_noise=round(times.mean_noise, 5),
        matched_share=round(times.share, 4),
        spans=_parts([a.spans for a in old], found.old_weights, [a.spans for a in new], found.new_weights),
        kernels=kernels,
        operators=operators,
    )


def _kernels_and_operators(
    old: list[TraceActivity], new: list[TraceActivity], stage: int
) -> tuple[list[PartChange], list[PartChange]]:
    if not old or not new or (found := match(Side(old, stage), Side(new, stage))) is None:
        return [], []
    return _work(old, found.old_weights, new, found.new_weights)


def _whole_traces(
    old: list[TraceActivity], new: list[TraceActivity]
) -> tuple[list[PartChange], list[PartChange]] | None:
    old_weights, new_weights = (
        [np.where(trace.lacks_kernels, 0.0, 1.0) for trace in own] for own in (old, new)
    )
    has_both = all(any(weights.any() for weights in own) for own in (old_weights, new_weights))
    return _work(old, old_weights, new, new_weights) if has_both else None


def _work(
    old: list[TraceActivity], old_weights: list[Column], new: list[TraceActivity], new_weights: list[Column]
) -> tuple[list[PartChange], list[PartChange]]:
    """Operators are compared only where both sides name theirs alike, or all would seem to have changed."""
    before, after = ([t.named.launched.by(lambda one: one.operator) for t in own] for own in (old, new))
    operators = _parts(before, old_weights, after, new_weights)
    unnamed = (
        mean_per_step(list(zip(own, weights, strict=True)))
        for own, weights in ((before, old_weights), (after, new_weights))
    )
    is_named = all(own.get("", 0) <= _MOST_UNNAMED * sum(own.values()) for own in unnamed)
    kernels = _parts([t.work for t in old], old_weights, [t.work for t in new], new_weights)
    return kernels, [part for part in operators if part.name and is_named]


def _parts(
    old: list[Breakdown[str]], old_weights: list[Column], new: list[Breakdown[str]], new_weights: list[Column]
) -> list[PartChange]:
    """The largest change first."""
    before = mean_per_step(list(zip(old, old_weights, strict=True)))
    after = mean_per_step(list(zip(new, new_weights, strict=True)))
    changes = {name: after.get(name, 0) - before.get(name, 0) for name in before | after}
    least_ns = _LEAST_PART * sum(before.values())
    names = sorted(
        (name for name in changes if abs(changes[name]) > least_ns), key=lambda n: -abs(changes[n])
    )
    return [
        PartChange(name, as_ms(before.get(name, 0)), as_ms(after.get(name, 0)), as_ms(changes[name]))
        for name in names[:_MOST_PARTS]
    ]


def _why_not(found: Match | None, old: Steps, new: Steps) -> str:
    overlap = (
        f"only {found.times.matched} of the {FEWEST_MATCHED} steps needed match"
        if found
        else "the loads do not overlap"
    )
    return f"{overlap}; OLD has {_loads(old)}, NEW has {_loads(new)}"


def _loads(steps: Steps) -> str:
    sizes = {"batch": steps.batch_size, "tokens": steps.tokens, "context": steps.context}
    ranges = [
        f"{noun} {known.min()}" + (f"-{known.max()}" if np.ptp(known) else "")
        for noun, size in sizes.items()
        if len(known := size[size >= 0])
    ]
    return f"{len(steps)} steps" + (f" ({', '.join(ranges)})" if ranges else "")
