"""A period as its summaries tell it."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuprof_auto.outside.advice import with_commands
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.health.answer import Health
from gpuprof_auto.outside.history.store import Store
from gpuprof_auto.outside.history.summary import Histogram, StageSums, Summary, quantile_ns
from gpuprof_auto.outside.period import MINUTE_NS, Period
from gpuprof_auto.outside.requests.answer import Percentiles, Request
from gpuprof_auto.outside.runs.job_ranks import FirstRanks
from gpuprof_auto.outside.stalls.answer import Stall
from gpuprof_auto.outside.words import as_ms, as_time

_MOST_LISTED = 20


@dataclass(frozen=True)
class StageHistory:
    steps: int
    p50_ms: float | None
    p99_ms: float | None
    total_ms: float
    tokens_per_s: float | None


@dataclass(frozen=True)
class StallHistory:
    cause: str
    count: int
    lost_ms: float
    longest: Stall | None


@dataclass(frozen=True)
class RequestHistory:
    count: int
    aborted: int
    ttft_ms: Percentiles
    tpot_ms: Percentiles
    parts_ms: dict[str, float]
    requests: list[Request]  # the slowest first


@dataclass(frozen=True)
class History:
    since: str
    until: str
    stages: dict[str, StageHistory]
    stall_groups: list[StallHistory]  # the costliest first
    stalls: list[Stall]  # the longest first
    requests: RequestHistory
    lateness: dict[str, float]  # a share of the time, by the rank's name
    gpus: dict[str, Health]
    lost_steps: int


def read_summaries(sources: Sources, period: Period) -> list[Summary]:
    """In order. Each node of a job has counted the same steps, and the first stands for all."""
    found, leaders = [], FirstRanks()
    for run in sorted(
        (run for run in sources.runs if run.workers),
        key=lambda run: min(rank.order for rank, _ in run.workers),
    ):
        ranks = sorted((rank for rank, _ in run.workers), key=lambda rank: rank.order)
        leads = sum(map(leaders.includes, ranks)) > 0
        found += [
            one
            if leads
            else Summary(
                one.since_ns,
                one.until_ns,
                worst_stalls=one.worst_stalls,
                lateness=one.lateness,
                gpus=one.gpus,
            )
            for one in Store(run.directory, sources.problems).summaries(period)
        ]
    found.sort(key=lambda one: one.since_ns)
    return [sum(alike[1:], alike[0]) for alike in group_by(found, lambda one: one.since_ns // MINUTE_NS)]


def describe_history(summaries: Sequence[Summary], sources: Sources) -> History:
    total = sum(summaries[1:], summaries[0])
    longest = {stall.cause: stall for stall in reversed(total.worst_stalls)}
    groups = [
        StallHistory(cause, own.count, as_ms(own.lost_ns), longest.get(cause))
        for cause, own in total.stalls.items()
    ]
    stalls = (stall for summary in summaries for stall in summary.worst_stalls)
    requests = (request for summary in summaries for request in summary.slowest_requests)
    return History(
        since=as_time(total.since_ns),
        until=as_time(total.until_ns),
        stages={name: _stage(sums) for name, sums in total.stages.items()},
        stall_groups=sorted(groups, key=lambda group: -group.lost_ms),
        stalls=sorted(stalls, key=lambda stall: stall.expected_ms - stall.duration_ms)[:_MOST_LISTED],
        requests=RequestHistory(
            total.requests.count,
            total.requests.aborted,
            percentiles_of(total.requests.first_token),
            percentiles_of(total.requests.between_tokens),
            {part: as_ms(ns) for part, ns in total.requests.parts_ns.items()},
            with_commands(sorted(requests, key=lambda request: -request.total_ms)[:_MOST_LISTED], sources),
        ),
        lateness={
            name: round(own.late_ns / max(own.compared_ns, 1), 4) for name, own in total.lateness.items()
        },
        gpus=total.gpus,
        lost_steps=total.lost_steps,
    )


def percentiles_of(histogram: Histogram) -> Percentiles:
    times_ns = (quantile_ns(histogram, share) for share in (0.5, 0.99))
    return Percentiles(*(None if ns is None else as_ms(ns) for ns in times_ns))


def _stage(sums: StageSums) -> StageHistory:
    times = percentiles_of(sums.histogram)
    tokens_per_s = round(1e9 * sums.tokens / max(sums.cycle_ns, 1), 1) or None
    return StageHistory(sums.steps, times.p50, times.p99, as_ms(sums.cycle_ns), tokens_per_s)
