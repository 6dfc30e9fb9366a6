"""Pauses that are no rank's stall: those of our own captures, and of the processes around the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuprof_auto.outside.evidence.activity import LogActivity
from gpuprof_auto.outside.evidence.logged import pauses_by_name
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.evidence.steps import Steps
from gpuprof_auto.outside.runs.manifest import CaptureOutcome
from gpuprof_auto.outside.words import as_ms
from gpuprof_auto.rundir.step_log import GC

_NEIGHBOURS = 20  # steps on each side of a capture
_LEAST_PAUSE_NS = 20e6


@dataclass(frozen=True)
class CaptureCost:
    """Step times are medians of the capture's own stages."""

    rank: int | None
    window: str
    file: str | None
    steps: int
    pause_ms: float
    before_ms: float | None
    during_ms: float | None
    after_ms: float | None


@dataclass(frozen=True)
class FrontEndPauses:
    """Garbage collection in a process that runs no steps, such as the HTTP server or the detokenizer."""

    process: str
    count: int
    longest_ms: float
    total_ms: float


def cost_of_capture(capture: CaptureOutcome, steps: Steps | None) -> CaptureCost:
    before = during = after = None
    if steps is not None:
        is_during = steps.is_captured & np.isin(steps.number, [step.number for step in capture.steps])
        alike = steps[np.isin(steps.stage, steps.stage[is_during]) & ~steps.is_captured]
        before = _median_ms(alike[alike.number < capture.steps[0].number][-_NEIGHBOURS:])
        during = _median_ms(steps[is_during])
        after = _median_ms(alike[alike.number > capture.steps[-1].number][:_NEIGHBOURS])
    return CaptureCost(
        capture.rank,
        capture.window,
        capture.file,
        len(capture.steps),
        capture.pause_ms,
        before,
        during,
        after,
    )


def front_end_pauses(sources: Sources, logs: list[LogActivity]) -> Iterator[FrontEndPauses]:
    """Only those between the first step and the last: before that, no request was waiting."""
    ends = [(log.zero_unix_ns or 0) + int(log.steps.end_ns[n]) for log in logs for n in (0, -1)]
    if ends:
        for process in (process for run in sources.runs for process in run.others):
            if (log := sources.step_log_of(process)) is None:
                continue
            first_ns, last_ns = (
                time_ns - log.header.unix_minus_monotonic_ns for time_ns in (min(ends), max(ends))
            )
            long_ns = [
                int(end_ns - start_ns)
                for name, cover in pauses_by_name(log).items()
                if name.startswith(GC)
                for start_ns, end_ns in zip(cover.start_ns, cover.end_ns, strict=True)
                if end_ns - start_ns >= _LEAST_PAUSE_NS and first_ns < start_ns < last_ns
            ]
            if long_ns:
                name = process.folder.path.name.partition("-")[2]
                yield FrontEndPauses(name, len(long_ns), as_ms(max(long_ns)), as_ms(sum(long_ns)))


def _median_ms(steps: Steps) -> float | None:
    return as_ms(np.median(steps.time_ns)) if len(steps) else None
