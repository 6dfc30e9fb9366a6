"""Stalls as the report gives them: one by one, and grouped where they repeat."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np

from gpuprof_auto.outside.evidence.spans import place_of
from gpuprof_auto.outside.ranks.peers import partition
from gpuprof_auto.outside.report.detect import Stalled
from gpuprof_auto.outside.tables import format_cell
from gpuprof_auto.outside.words import as_ms, as_ranges
from gpuprof_auto.settings.windows import STAGES

MOST_LISTED = 1000  # of each cause


@dataclass(frozen=True)
class Stall:
    rank: int
    step: int
    stage: str
    time: str | None
    between_steps: bool
    duration_ms: float
    expected_ms: float
    cause: str
    detail: str
    waited_for: int | None
    stack: str | None

    def describe(self) -> str:
        when = f"{datetime.fromisoformat(self.time):%H:%M:%S}, " if self.time else ""
        return (
            f"{when}step {self.step}, rank {self.rank}: {format_cell(self.duration_ms)} ms"
            f" against {format_cell(self.expected_ms)} expected; {self.detail}"
        )


@dataclass(frozen=True)
class StallGroup:
    """Ranks that stall together lose the time once, so the figures are those of the rank that lost most."""

    cause: str
    ranks: list[int]
    count: int
    lost_ms: float
    longest: Stall

    def describe(self) -> str:
        repeats = [f"the longest of {self.count:,}, which lost {self.lost_ms:,.0f} ms"] * (self.count > 1)
        repeats += [f"on ranks {as_ranges(self.ranks)}"] * (len(self.ranks) > 1)
        return self.longest.describe() + f" ({'; '.join(repeats)})" * bool(repeats)


def list_stalls(stalls: list[Stalled]) -> list[Stall]:
    """In the order of their steps."""
    listed = []
    for alike in partition(stalls, lambda stalled: stalled.reason.cause):
        ends = np.cumsum([len(stalled.rows) for stalled in alike])
        longest = np.argsort(-np.concatenate([stalled.lost_ns for stalled in alike]))[:MOST_LISTED]
        for row, index in zip(longest, np.searchsorted(ends, longest, "right"), strict=True):
            listed.append(_stall(alike[index], row - ends[index]))
    return sorted(listed, key=lambda stall: (stall.step, stall.rank))


def group_stalls(stalls: list[Stalled]) -> list[StallGroup]:
    """The costliest first, and a culprit before those who waited."""
    found = []
    for alike in partition(stalls, _detail):
        by_rank = partition(alike, lambda stalled: stalled.member)
        worst = max(by_rank, key=_lost_ns)
        longest = max(alike, key=lambda stalled: int(stalled.lost_ns.max()))
        found.append(
            StallGroup(
                cause=longest.reason.cause,
                ranks=sorted({stalled.member.rank.number for stalled in alike}),
                count=sum(len(stalled.rows) for stalled in worst),
                lost_ms=as_ms(_lost_ns(worst)),
                longest=_stall(longest, int(longest.lost_ns.argmax())),
            )
        )
    return sorted(found, key=lambda group: (group.longest.waited_for is not None, -group.lost_ms))


def _lost_ns(stalls: list[Stalled]) -> int:
    return sum(int(stalled.lost_ns.sum()) for stalled in stalls)


def _detail(stalled: Stalled) -> str:
    if stalled.waited_for:
        return f"waited for {stalled.waited_for.name}"
    _, detail, span = stalled.reason
    return detail if span is None else f"{detail}, {place_of(span)}"


def _stall(stalled: Stalled, index: int) -> Stall:
    row, time = stalled.rows[index], None
    if stalled.zero_unix_ns is not None:
        moment = datetime.fromtimestamp((stalled.zero_unix_ns + int(row["start_ns"])) / 1e9).astimezone()
        time = moment.isoformat(timespec="milliseconds")
    stacks = (stack.text for stack in stalled.stacks if row["start_ns"] <= stack.time_ns <= row["end_ns"])
    return Stall(
        rank=stalled.member.rank.number,
        step=int(row["step"]),
        stage=STAGES[row["stage"]],
        time=time,
        between_steps=bool(row["between_steps"]),
        duration_ms=as_ms(row["duration_ns"]),
        expected_ms=as_ms(row["expected_ns"]),
        cause=stalled.reason.cause,
        detail=_detail(stalled),
        waited_for=stalled.waited_for.rank.number if stalled.waited_for else None,
        stack=next(stacks, None),
    )
