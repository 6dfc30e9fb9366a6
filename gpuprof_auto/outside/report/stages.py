"""The figures of each stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpuprof_auto.outside.evidence.activity import Activity, LogActivity
from gpuprof_auto.outside.evidence.steps import DECODE, Steps, mean_per_step
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ms
from gpuprof_auto.settings.windows import STAGES


@dataclass(frozen=True)
class Sizes:
    least: int
    p50: int
    most: int


@dataclass(frozen=True)
class Stage:
    steps: int
    captured_steps: int
    profiled: bool  # every step ran under a profiler, so the figures are of those
    p50_ms: float
    p99_ms: float
    total_ms: float  # with the time between steps
    tokens_per_s: float | None
    batch_size: Sizes | None
    host_ms_per_step: dict[str, float]  # by span, without its children
    acceptance_rate: float | None  # of draft tokens


def describe_stages(activities: Sequence[Activity]) -> dict[str, Stage]:
    """Of one rank for each replica. Traces count only for a stage that no step log has."""
    stages = {}
    for code, name in enumerate(STAGES):
        having = [activity for activity in activities if _of_stage(activity.steps, code).any()]
        if chosen := [activity for activity in having if isinstance(activity, LogActivity)] or having:
            stages[name] = _describe(chosen, [_of_stage(activity.steps, code) for activity in chosen])
    return stages


def total_ms_of(stages: Mapping[str, Stage]) -> float:
    return sum(stage.total_ms for stage in stages.values())


def share_of_stage(stages: Mapping[str, Stage], name: str) -> float:
    """Of the time. A trace that marks no steps is all that there is."""
    total_ms = total_ms_of(stages)
    return stages[name].total_ms / total_ms if name in stages and total_ms else 1.0


def _describe(activities: Sequence[Activity], of_stage: list[Column]) -> Stage:
    every = Steps.join([a.steps[rows] for a, rows in zip(activities, of_stage, strict=True)])
    steps = every[_or_all(~every.is_captured)]
    calm = [rows & a.steps.is_undisturbed for a, rows in zip(activities, of_stage, strict=True)]
    calm = calm if any(rows.any() for rows in calm) else of_stage
    timed = Steps.join([a.steps[rows] for a, rows in zip(activities, calm, strict=True)])
    timed = timed[_or_all(timed.device_ns >= 0)]  # of the others, only the launch is known
    counted, sizes = timed[timed.tokens >= 0], steps.batch_size[steps.batch_size >= 0]
    p50_ns, p99_ns = np.percentile(steps.time_ns[_or_all(steps.device_ns >= 0)], [50, 99])
    spans = mean_per_step([(a.spans, rows & a.has_spans) for a, rows in zip(activities, calm, strict=True)])
    is_traced = not isinstance(activities[0], LogActivity)
    return Stage(
        steps=len(steps),
        captured_steps=len(every) if is_traced else int(every.is_captured.sum()),
        profiled=is_traced or bool(every.is_captured.all()),
        p50_ms=as_ms(p50_ns),
        p99_ms=as_ms(p99_ns),
        total_ms=as_ms(timed.cycle_ns.mean() * len(steps)),
        tokens_per_s=round(1e9 * int(counted.useful_tokens.sum()) / max(int(counted.cycle_ns.sum()), 1), 1)
        if len(counted)
        else None,
        batch_size=Sizes(*map(int, np.percentile(sizes, [0, 50, 100], method="lower")))
        if len(sizes)
        else None,
        host_ms_per_step={name: as_ms(ns) for name, ns in spans.items()},
        acceptance_rate=_acceptance_rate(every[(every.drafted > 0) & (every.stage == DECODE)]),
    )


def _of_stage(steps: Steps, stage: int) -> Column:
    return np.asarray((steps.stage == stage) & ~steps.is_filler)


def _acceptance_rate(steps: Steps) -> float | None:
    """Each request gets one token whatever becomes of its drafts."""
    accepted = (steps.produced - steps.batch_size).clip(min=0)
    return round(float(accepted.sum() / steps.drafted.sum()), 4) if len(steps) else None


def _or_all(rows: Column) -> Column:
    return rows if rows.any() else ~rows
