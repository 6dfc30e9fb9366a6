"""The summary of a short time, from the step logs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuprof_auto.outside.evidence.activity import LogActivity
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.evidence.steps import DECODE, Steps, medians_by
from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.health.answer import Gpus
from gpuprof_auto.outside.history.store import State
from gpuprof_auto.outside.history.summary import (
    MOST_WORST,
    LatenessSums,
    LoadSums,
    RequestSums,
    StageSums,
    StallSums,
    Summary,
    histogram_of,
    worst_of,
)
from gpuprof_auto.outside.limits.answer import Given, Limits
from gpuprof_auto.outside.period import LAST_UNIX_NS, MINUTE_NS, Period
from gpuprof_auto.outside.ranks.compare import RankEvidence
from gpuprof_auto.outside.requests.answer import Request, describe_slowest
from gpuprof_auto.outside.requests.lives import ABORTED, UNFINISHED
from gpuprof_auto.outside.requests.parts import PARTS
from gpuprof_auto.outside.requests.served import between_tokens_ns, first_token_ns, read_served
from gpuprof_auto.outside.runs.job_ranks import FirstRanks
from gpuprof_auto.outside.stalls.answer import Stall, list_stalls, with_gpu
from gpuprof_auto.outside.stalls.blame import StallFinder
from gpuprof_auto.outside.stalls.detect import RankStalls
from gpuprof_auto.outside.stalls.token_gaps import Condition, as_felt
from gpuprof_auto.outside.traces.columns import groups
from gpuprof_auto.settings.windows import STAGES

_LONGEST_REQUEST_NS = 30 * MINUTE_NS
_MOST_LOADS, _MOST_FRAMES = 12, 5


def summarize(sources: Sources, period: Period, state: State, gpus: Gpus) -> Summary:
    """Moves the state's last steps and oldest request on."""
    finder, rank_evidence, leaders = StallFinder(), RankEvidence(sources), FirstRanks()
    of_leaders, step_counts, busy_ns, lost_steps = [], {}, {}, 0
    for logged in filter(None, (_ended_in(log, period) for log in sources.during(period).logs())):
        rank, steps = logged.rank, logged.steps
        finder.add(logged)
        rank_evidence.add_log(logged)
        step_counts[rank], busy_ns[rank] = len(steps), int(steps.cycle_ns.sum())
        if leaders.includes(rank):
            of_leaders.append(logged)
            if "steps" in logged.overwritten:
                lost_steps += max(int(steps.number[0]) - 1 - state.last_steps.get(rank.name, 0), 0)
            state.last_steps[rank.name] = int(steps.number[-1])
    stalls, conditions = as_felt(finder.blamed, step_counts)
    stalls = [stalled for stalled in stalls if stalled.waited_for is None]
    requests, slowest = _requests(sources, period, state)
    return Summary(
        *period,
        stages=_stages(sources, of_leaders),
        loads=_loads(of_leaders),
        stalls=_stall_sums(stalls, conditions, max(step_counts.values(), default=0)),
        worst_stalls=[_shortened(with_gpu(one, gpus)) for one in worst_of(list_stalls(stalls, MOST_WORST))],
        requests=requests,
        slowest_requests=slowest,
        lateness={
            rank.name: LatenessSums(round(max(share, 0) * busy_ns[rank]), busy_ns[rank])
            for rank, share in rank_evidence.lateness_by_logs().items()
        },
        gpus=gpus.health(period),
        lost_steps=lost_steps,
    )


def _ended_in(logged: LogActivity, period: Period) -> LogActivity | None:
    """On the host, since that time never changes once it is logged."""
    whole, (since_ns, until_ns) = logged.whole_log or logged, period.on_clock(logged.zero_unix_ns or 0)
    return whole.only((since_ns <= whole.steps.end_ns) & (whole.steps.end_ns < until_ns))


def _stages(sources: Sources, leaders: Sequence[LogActivity]) -> dict[str, StageSums]:
    if not leaders:
        return {}
    limits = {one.stage: one for one in Limits(Given(), sources.models, sources.ranks).of_stages(leaders, [])}
    every, stages = Steps.join([leader.steps for leader in leaders]), {}
    every = every[~every.is_filler]
    for code, rows in groups(every.stage, np.arange(len(every))):
        steps, name = every[rows], STAGES[code]
        time_ns, limit = int(steps.time_ns.sum()), limits.get(name)
        share = limit.share_of_peak if limit else None
        stages[name] = StageSums(
            histogram_of(steps.time_ns),
            time_ns,
            int(steps.cycle_ns.sum()),
            int(steps.useful_tokens.clip(min=0).sum()),
            *((round(share * time_ns), time_ns) if share else ()),
        )
    return stages


def _loads(leaders: Sequence[LogActivity]) -> dict[int, LoadSums]:
    if not leaders:
        return {}
    steps = Steps.join([leader.steps[leader.steps.is_undisturbed] for leader in leaders])
    steps = steps[steps.stage == DECODE]
    loads, medians_ns, counts = (column.tolist() for column in medians_by(steps.load_bucket, steps.cycle_ns))
    commonest = sorted(zip(counts, loads, medians_ns, strict=True), reverse=True)[:_MOST_LOADS]
    return {load: LoadSums(count, round(count * math.log(max(ns, 1)), 3)) for count, load, ns in commonest}


def _stall_sums(stalls: list[RankStalls], conditions: list[Condition], steps: int) -> dict[str, StallSums]:
    """Ranks that stall in the same step lose the time once."""
    sums = defaultdict[str, StallSums](StallSums)
    for alike in group_by(stalls, lambda stalled: (stalled.rank.replica, stalled.reason.cause)):
        rows = np.concatenate([stalled.rows for stalled in alike])
        rows = rows[np.argsort(-rows["lost_ns"], kind="stable")]
        rows = rows[np.unique(rows["step"], return_index=True)[1]]
        sums[alike[0].reason.cause] += StallSums(
            int(rows["is_largest_share"].sum()), int(rows["lost_ns"].sum())
        )
    for condition in (one for one in conditions if one.waited_for is None):
        sums[condition.cause] += StallSums(
            round(condition.share_of_steps * steps), round(condition.lost_ms * 1e6)
        )
    return dict(sums)


def _shortened(stall: Stall) -> Stall:
    return replace(stall, stack=stall.stack and "\n".join(stall.stack.splitlines()[:_MOST_FRAMES]))


def _requests(sources: Sources, period: Period, state: State) -> tuple[RequestSums, list[Request]]:
    """It reads back to the oldest request that was under way."""
    since_ns = max(min(state.oldest_request_ns, period.since_ns), period.since_ns - _LONGEST_REQUEST_NS)
    sources = sources.during(Period(since_ns, period.until_ns))
    if not sources.request_logs():
        return RequestSums(), []
    served = read_served(sources, only_leaders=True)
    is_open = served.lives.finish == UNFINISHED
    state.oldest_request_ns = int(served.lives.arrived_ns[is_open].min(initial=LAST_UNIX_NS))
    rows = np.flatnonzero(~is_open & (served.lives.end_ns >= period.since_ns))
    if not len(rows):
        return RequestSums(), []
    lives = served.lives[rows]
    sums = RequestSums(
        len(rows),
        int((lives.finish == ABORTED).sum()),
        histogram_of(first_token_ns(lives)),
        histogram_of(between_tokens_ns(lives)),
        dict(zip(PARTS, served.parts_ns[:, rows].sum(axis=1).clip(min=0).tolist(), strict=True)),
    )
    return sums, describe_slowest(served, rows, MOST_WORST)
