"""The time from launch to the first real step, along the critical path through the processes."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise, starmap
from typing import NamedTuple

from gpuprof_auto.outside.period import Period
from gpuprof_auto.outside.runs.manifest import Manifest
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.outside.tables import Table
from gpuprof_auto.outside.words import as_ms, in_time
from gpuprof_auto.rundir.records import (
    FirstStep,
    PhaseBegan,
    PhaseEnded,
    ProcessStarted,
    TimeSpent,
    WorkerReady,
)

UNNAMED, IDLE, OTHER_IMPORTS = "(unnamed)", "waiting for the first request", "other imports"

_BEFORE = "the command, before its first recorded process"
_IMPORTS = "imports"
_PHASE = "startup."
_MOST_PACKAGES, _MOST_IN_A_LINE = 6, 5


@dataclass(frozen=True)
class Part:
    name: str
    duration_ms: float


@dataclass(frozen=True)
class Startup:
    total_ms: float
    parts: list[Part]  # they add up, and the longest is first
    doing: str | None  # None once the first step has begun

    def describe(self) -> str:
        parts = ", ".join(f"{p.name} {in_time(p.duration_ms * 1e6)}" for p in self.parts[:_MOST_IN_A_LINE])
        return f"{in_time(self.total_ms * 1e6)} {'so far' if self.doing else 'to the first step'}: {parts}"

    def table(self) -> Table:
        return Table(
            f"Start-up: {in_time(self.total_ms * 1e6)} from launch to"
            f" {'now' if self.doing else 'the first step'}",
            ["part", "seconds", "%"],
            [[p.name, p.duration_ms / 1e3, round(100 * p.duration_ms / self.total_ms)] for p in self.parts],
            is_whole=True,
        )


class _Stretch(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    packages_ns: dict[str, int]


class _ProcessTimes:
    def __init__(self, process: Process, start_ns: int, now_ns: int) -> None:
        self.start_ns, self.is_worker = start_ns, process.last(WorkerReady) is not None
        lengths_ns = {ended.number: ended.duration_ns for ended in process.every(PhaseEnded)}
        open_until_ns = 0 if process.had_ended else now_ns
        phases = [phase for phase in process.every(PhaseBegan) if phase.name.startswith(_PHASE)]
        self.phases = [
            _Stretch(
                phase.unix_time_ns,
                phase.unix_time_ns + lengths_ns[phase.number]
                if phase.number in lengths_ns
                else open_until_ns,
                phase.name.removeprefix(_PHASE),
                {},
            )
            for phase in phases
        ]
        spent = process.every(TimeSpent)
        self._stretches = [
            _Stretch(s.unix_time_ns, s.unix_time_ns + s.duration_ns, s.what, s.packages_ns) for s in spent
        ]
        if spent and (package := spent[-1].importing):
            self._stretches.append(
                _Stretch(self._stretches[-1].end_ns, open_until_ns, _IMPORTS, {package: 1})
            )
        self._stretches += self.phases
        self.edges_ns = sorted(edge_ns for stretch in self._stretches for edge_ns in stretch[:2])
        self.phase_edges_ns = sorted(edge_ns for phase in self.phases for edge_ns in phase[:2])

    def at(self, time_ns: int) -> _Stretch | None:
        """The innermost."""
        around = (one for one in self._stretches if one.start_ns <= time_ns < one.end_ns)
        return max(around, key=lambda one: one.start_ns, default=None)

    def lead_at(self, time_ns: int) -> tuple[int, int]:
        """Least for the rank that is furthest behind, for which the others will wait."""
        passed = bisect_right(self.phase_edges_ns, time_ns)
        return passed, -sum(self.phase_edges_ns[passed : passed + 1])


def read_startup(processes: Sequence[Process], manifests: Sequence[Manifest] = ()) -> Startup | None:
    """None if the run kept no such record, or ended without a step."""
    first_ns = min(
        (step.unix_time_ns for process in processes if (step := process.last(FirstStep))), default=None
    )
    if first_ns is None and all(process.had_ended for process in processes):
        return None
    end_ns = first_ns or time.time_ns()
    times = [
        _ProcessTimes(process, started.unix_time_ns, end_ns)
        for process in processes
        if (started := process.last(ProcessStarted))
        and started.unix_time_ns
        and started.unix_time_ns < end_ns
    ]
    if not times:
        return None
    recorded_ns = min(one.start_ns for one in times)
    launch_ns = min([recorded_ns, *_launches_ns(manifests)])
    parts_ns, packages_ns = Counter({_BEFORE: recorded_ns - launch_ns}), Counter[str]()
    last_phase = max((p for one in times for p in one.phases), key=lambda p: p.end_ns, default=None)
    ready_ns, stretch = last_phase.end_ns if last_phase and first_ns else end_ns, None
    for (since_ns, until_ns), stretch in _critical_path(times, Period(recorded_ns, end_ns)):
        parts_ns[stretch.name if stretch else IDLE if since_ns >= ready_ns else UNNAMED] += (
            until_ns - since_ns
        )
        if stretch:
            share = (until_ns - since_ns) / (stretch.end_ns - stretch.start_ns)
            packages_ns.update({name: int(share * ns) for name, ns in stretch.packages_ns.items()})
    slowest_ns = {f"import {name}": ns for name, ns in packages_ns.most_common(_MOST_PACKAGES)}
    parts_ns.update(slowest_ns | {OTHER_IMPORTS: parts_ns.pop(_IMPORTS, 0) - sum(slowest_ns.values())})
    parts = [Part(name, as_ms(ns)) for name, ns in parts_ns.most_common() if ns > 0]
    return Startup(
        as_ms(end_ns - launch_ns), parts, None if first_ns else _doing(stretch, last_phase, end_ns)
    )


def _launches_ns(manifests: Sequence[Manifest]) -> Iterator[int]:
    """`gpuprof env` has no command, and may have made its run long before."""
    for manifest in (one for one in manifests if one.command and one.started):
        try:
            yield round(datetime.fromisoformat(manifest.started or "").timestamp() * 1e9)
        except (ValueError, OverflowError):
            continue


def _critical_path(
    processes: list[_ProcessTimes], period: Period
) -> Iterator[tuple[Period, _Stretch | None]]:
    """The rank that is furthest behind. Where that shows nothing, the youngest other process that does."""
    others = sorted((one for one in processes if not one.is_worker), key=lambda one: -one.start_ns)
    workers = [one for one in processes if one.is_worker]
    for leg in _split(period, (ns for one in workers for ns in (one.start_ns, *one.phase_edges_ns))):
        begun = [one for one in workers if one.start_ns <= leg.since_ns]
        asked = sorted(begun, key=lambda one: one.lead_at(leg.since_ns))[:1] + others
        for part in _split(leg, (ns for one in asked for ns in one.edges_ns)):
            yield part, next(filter(None, (one.at(part.since_ns) for one in asked)), None)


def _split(period: Period, times_ns: Iterable[int]) -> Iterator[Period]:
    inside_ns = {ns for ns in times_ns if period.since_ns < ns < period.until_ns}
    return starmap(Period, pairwise(sorted({*period, *inside_ns})))


def _doing(stretch: _Stretch | None, last_phase: _Stretch | None, now_ns: int) -> str:
    if stretch and stretch.name == _IMPORTS:
        return f"importing {next(iter(stretch.packages_ns), 'packages')}"
    if stretch:
        return f"in {stretch.name}, for {in_time(now_ns - stretch.start_ns)}"
    if last_phase:
        ago = in_time(now_ns - last_phase.end_ns)
        return f"in no known phase since {last_phase.name} ended {ago} ago; it may be waiting for a request"
    return "in no known phase"
