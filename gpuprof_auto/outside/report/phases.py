"""Each phase of a run, on the rank where it took longest."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.runs.manifest import Phase


class SlowestPhase(NamedTuple):
    name: str
    rank: int | None
    times: int
    duration_ms: float
    taken_gb: float | None


def slowest_phases(phases: list[Phase]) -> Iterator[SlowestPhase]:
    for alike in group_by(phases, lambda phase: phase.name):
        slowest = max(group_by(alike, lambda phase: phase.rank), key=_total_ms)
        taken_gb = -sum(phase.freed_bytes or 0 for phase in slowest) / 1e9
        name = slowest[0].name
        if any(phase.duration_ms is None for phase in alike):
            name += " (never ended)"
        yield SlowestPhase(name, slowest[0].rank, len(slowest), _total_ms(slowest), taken_gb or None)


def _total_ms(phases: list[Phase]) -> float:
    return sum(phase.duration_ms or 0 for phase in phases)
