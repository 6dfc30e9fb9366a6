"""Stalls as the report gives them: one by one, and grouped where they repeat."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.health.answer import Gpus
from gpuprof_auto.outside.period import Period
from gpuprof_auto.outside.report.finding import Moment
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.stalls.detect import RankStalls
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ms, as_ranges, as_time, in_time
from gpuprof_auto.settings.windows import STAGES

MOST_LISTED = 1000  # of each cause

_CAUSES = {
    "gc": "garbage collection",
    "compile": "compilation",
    "cpu_starved": "waiting for a core",
    "stopped": "a stopped process",
    "cache_full": "a full KV cache",
    "capture": "a capture",
    "waiting": "waiting for a rank",
    "unknown": "an unknown cause",
    "hang": "a hang",
}


def name_of_cause(cause: str) -> str:
    return _CAUSES.get(cause, cause)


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
    parts_ms: dict[str, float]  # the lost time by cause, the largest first
    gpu: str | None = None  # one whose clock fell meanwhile
    pid: int | None = None  # where several processes have this rank

    @property
    def moment(self) -> Moment:
        return Moment(self.time, self.step, self.duration_ms)

    def describe(self) -> str:
        when = f"{datetime.fromisoformat(self.time):%H:%M:%S}, " if self.time else ""
        parts = ", ".join(
            f"{name_of_cause(cause)} {in_time(ms * 1e6)}" for cause, ms in self.parts_ms.items()
        )
        which = f" (pid {self.pid})" if self.pid else ""
        return (
            f"{when}step {self.step}, rank {self.rank}{which}: {in_time(self.duration_ms * 1e6)}"
            f" against {in_time(self.expected_ms * 1e6)} expected;"
            f" {self.detail}{f', while {self.gpu}' if self.gpu else ''}"
        ) + (f" (lost to {parts})" if len(self.parts_ms) > 1 else "")


@dataclass(frozen=True)
class StallGroup:
    """Ranks that stall together lose the time once, so the figures are those of the rank that lost most."""

    cause: str
    ranks: list[int]
    count: int
    lost_ms: float
    longest: Stall

    def describe(self) -> str:
        repeats = (
            [f"the longest of {self.count:,}, which lost {in_time(self.lost_ms * 1e6)}"]
            if self.count > 1
            else []
        )
        if len(self.ranks) > 1:
            repeats.append(f"on ranks {as_ranges(self.ranks)}")
        return self.longest.describe() + (f" ({'; '.join(repeats)})" if repeats else "")


def with_gpu(stall: Stall, gpus: Gpus) -> Stall:
    """Any rank's, since the others wait for a slow GPU in a place that no log shows."""
    if stall.cause not in ("unknown", "waiting") or stall.time is None:
        return stall
    start_ns = round(datetime.fromisoformat(stall.time).timestamp() * 1e9)
    return replace(stall, gpu=gpus.dip_within(Period(start_ns, start_ns + round(stall.duration_ms * 1e6))))


def list_stalls(stalls: list[RankStalls], most: int = MOST_LISTED) -> list[Stall]:
    """In the order of their steps, each under the cause with the largest share."""
    listed, of_rank = [], _by_rank(stalls)
    for alike in group_by(stalls, lambda stalled: stalled.reason.cause):
        rows = np.concatenate([stalled.rows for stalled in alike])
        ends = np.cumsum([len(stalled.rows) for stalled in alike])
        longest = np.argsort(-_whole_ns(rows))[: min(most, rows["is_largest_share"].sum())]
        for row, index in zip(longest, np.searchsorted(ends, longest, "right"), strict=True):
            listed.append(_stall(alike[index], row - ends[index], of_rank[alike[index].rank]))
    return sorted(listed, key=lambda stall: (stall.step, stall.rank))


def group_stalls(stalls: list[RankStalls]) -> list[StallGroup]:
    """The costliest first, and a culprit before those who waited. Each has its own share of a stall."""
    found, of_rank = [], _by_rank(stalls)
    for alike in group_by(stalls, lambda stalled: stalled.detail):
        longest = max(alike, key=lambda stalled: int(_whole_ns(stalled.rows).max()))
        if not _whole_ns(longest.rows).any():
            continue
        worst = max(_by_rank(alike).values(), key=_lost_ns)
        found.append(
            StallGroup(
                cause=longest.reason.cause,
                ranks=sorted({stalled.rank.number for stalled in alike}),
                count=sum(len(stalled.rows) for stalled in worst),
                lost_ms=as_ms(_lost_ns(worst)),
                longest=_stall(longest, int(_whole_ns(longest.rows).argmax()), of_rank[longest.rank]),
            )
        )
    return sorted(found, key=lambda group: (group.longest.waited_for is not None, -group.lost_ms))


def _whole_ns(rows: Column) -> Column:
    """All that a stall lost, on the row of its cause."""
    return np.where(rows["is_largest_share"], rows["duration_ns"] - rows["expected_ns"], 0)


def _by_rank(stalls: list[RankStalls]) -> dict[JobRank, list[RankStalls]]:
    return {own[0].rank: own for own in group_by(stalls, lambda stalled: stalled.rank)}


def _lost_ns(stalls: list[RankStalls]) -> int:
    return sum(int(stalled.lost_ns.sum()) for stalled in stalls)


def _parts_ms(stalled: RankStalls, row: Column, of_rank: list[RankStalls]) -> dict[str, float]:
    parts_ns: Counter[str] = Counter()
    is_shared = row["lost_ns"] < row["duration_ns"] - row["expected_ns"] - 1000
    if is_shared:
        for other in of_rank:
            parts_ns[other.reason.cause] += int(other.lost_ns[other.rows["end_ns"] == row["end_ns"]].sum())
    parts_ns[stalled.reason.cause] = parts_ns[stalled.reason.cause] or int(row["lost_ns"])
    return {cause: as_ms(ns) for cause, ns in parts_ns.most_common() if ns}


def _stall(stalled: RankStalls, index: int, of_rank: list[RankStalls]) -> Stall:
    row, time = stalled.rows[index], None
    if stalled.zero_unix_ns is not None:
        time = as_time(stalled.zero_unix_ns + int(row["start_ns"]))
    stacks = (stack.text for stack in stalled.stacks if row["start_ns"] <= stack.time_ns <= row["end_ns"])
    return Stall(
        rank=stalled.rank.number,
        pid=stalled.rank.pid,
        step=int(row["step"]),
        stage=STAGES[row["stage"]],
        time=time,
        between_steps=bool(row["between_steps"]),
        duration_ms=as_ms(row["duration_ns"]),
        expected_ms=as_ms(row["expected_ns"]),
        cause=stalled.reason.cause,
        detail=stalled.detail,
        waited_for=stalled.waited_for.number if stalled.waited_for else None,
        stack=next(stacks, None),
        parts_ms=_parts_ms(stalled, row, of_rank),
    )
