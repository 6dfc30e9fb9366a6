"""The history as findings and tables."""

from collections.abc import Iterator
from datetime import datetime

from gpuprof_auto.outside.advice import AFTER_STALLS
from gpuprof_auto.outside.history.answer import History
from gpuprof_auto.outside.history.changes import Change
from gpuprof_auto.outside.report.finding import Finding, Moment, share_of
from gpuprof_auto.outside.stalls.answer import Stall, StallGroup, name_of_cause
from gpuprof_auto.outside.tables import Table
from gpuprof_auto.outside.words import capitalized, counted, in_time

_NOTICEABLE_MS, _LOST_SHARE, _LATE_SHARE = 100, 0.02, 0.05
_MOST_CAUSES = 3
_ALIKE = 1.5


def change_finding(change: Change) -> Finding:
    since, is_slower = f"{datetime.fromisoformat(change.since):%F %H:%M}", change.change > 0
    return Finding(
        "lasting_change",
        f"Decode has been {abs(change.change):.0%} {'slower' if is_slower else 'faster'} since about"
        f" {since}, at"
        f" the same batch size and context ({change.matched_steps:,} matched steps).",
        f"See what happened then: gpuprof report RUN --since '{since}'" if is_slower else None,
        f"A lasting change made decode {abs(change.change):.0%} {'slower' if is_slower else 'faster'}",
        share_of(change.change, 1 + change.change) if is_slower else None,
        moment=Moment(change.since, None, 0),
    )


def history_findings(history: History, latest: list[StallGroup], latest_ms: float) -> Iterator[Finding]:
    """What the latest steps, which took `latest_ms` and had these stalls, do not show."""
    total_ms = max(sum(stage.total_ms for stage in history.stages.values()), 1e-9)
    for group in [group for group in history.stall_groups if group.cause != "capture"][:_MOST_CAUSES]:
        longest, share = group.longest, share_of(group.lost_ms, total_ms)
        if _is_as_of_late(share, longest, [one for one in latest if one.cause == group.cause], latest_ms):
            continue
        if share >= _LOST_SHARE or (longest and longest.duration_ms - longest.expected_ms >= _NOTICEABLE_MS):
            day = f"{longest.time[:10]} " if longest and longest.time else ""
            yield Finding(
                "stalls_in_history",
                f"Over the whole period, {counted(group.count, 'stall')}"
                f" ({name_of_cause(group.cause)}) cost"
                f" {in_time(group.lost_ms * 1e6)}, {share:.1%} of the time."
                + (f" The longest: {day}{longest.describe()}." if longest else ""),
                AFTER_STALLS.get(group.cause),
                f"{capitalized(name_of_cause(group.cause))} cost {in_time(group.lost_ms * 1e6)} in all",
                share,
                moment=longest.moment if longest else None,
            )
    for request in (one for one in history.requests.requests[:1] if one.next_step):
        sentence = f"The period's slowest request, {request.id}, came at {_to_seconds(request.arrived)}:"
        yield Finding(
            "request_in_history",
            f"{sentence} {request.sentence}",
            request.next_step,
            f"The period's slowest request took {in_time(request.total_ms * 1e6)}",
            moment=Moment(request.arrived, None, request.total_ms),
        )
    if late := describe_lateness(history):
        name = max(history.lateness, key=history.lateness.__getitem__)
        yield Finding(
            "lateness_in_history",
            late,
            "To see whether it is still late, and why: gpuprof ranks RUN --last 10m",
            f"{capitalized(name)} kept its peers waiting over the whole period",
            history.lateness[name],
        )


def _is_as_of_late(share: float, longest: Stall | None, latest: list[StallGroup], latest_ms: float) -> bool:
    latest_share = share_of(sum(group.lost_ms for group in latest), latest_ms)
    return share <= _ALIKE * latest_share and any(
        not longest or longest.duration_ms <= _ALIKE * group.longest.duration_ms for group in latest
    )


def describe_lateness(history: History) -> str | None:
    """Noise alone makes each rank late at times, so one must be far later than the others."""
    shares = sorted(history.lateness.items(), key=lambda item: item[1])
    if not shares or shares[-1][1] < max(_LATE_SHARE, 3 * shares[(len(shares) - 1) // 2][1]):
        return None
    return f"Over the whole period, its peers waited for {shares[-1][0]} for {shares[-1][1]:.0%} of the time."


def stage_table(history: History) -> Table:
    return Table(
        "The whole period, from summaries (percentiles within 7%)",
        ["stage", "steps", "p50 ms", "p99 ms", "tokens/s"],
        [[name, s.steps, s.p50_ms, s.p99_ms, s.tokens_per_s] for name, s in history.stages.items()],
    )


def stall_tables(history: History) -> Iterator[Table]:
    yield Table(
        "All stalls of the period",
        ["cause", "stalls", "seconds lost"],
        [[name_of_cause(group.cause), group.count, group.lost_ms / 1e3] for group in history.stall_groups],
    )
    yield Table(
        "Its longest stalls",
        ["time", "rank", "step", "ms", "expected ms", "cause"],
        [
            [_to_seconds(s.time or ""), s.rank, s.step, s.duration_ms, s.expected_ms, s.detail]
            for s in history.stalls
        ],
    )


def request_table(history: History) -> Table:
    requests = history.requests
    return Table(
        f"The slowest of the period's {counted(requests.count, 'request')}",
        ["id", "arrived", "first token ms", "total ms", "cause"],
        [
            [r.id, _to_seconds(r.arrived), r.ttft_ms, r.total_ms, r.cause.replace("_", " ")]
            for r in requests.requests
        ],
    )


def _to_seconds(time: str) -> str:
    return time[:19].replace("T", " ")
