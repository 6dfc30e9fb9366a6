"""A rank's lag at collectives, checked against how its host spent each step.

A host that runs ahead of its GPU makes the two differ. In an overlapped loop, one that fell behind once stays
behind, at no cost. And a slow one may hold its peers up only after a sync, when it has no lead left.
"""

import numpy as np

from gpuprof_auto.outside.evidence.activity import TraceActivity
from gpuprof_auto.outside.evidence.kernels import Collectives
from gpuprof_auto.outside.evidence.kinds import waits_for_gpu
from gpuprof_auto.outside.evidence.steps import mean_per_step
from gpuprof_auto.outside.ranks.lateness import HOST_THRESHOLD, Lateness, judge, judge_group, over_peers
from gpuprof_auto.outside.traces.columns import Column

_MOST_SPANS = 32


def judge_hosts(
    by_rank: list[tuple[TraceActivity, ...]], step: Column, lag_ns: Column, length_ns: Column
) -> tuple[Column, list[Lateness]]:
    """Of ranks by parts, each of which ends in its `step`. Also gives the lag that the hosts account for."""
    more_ns, less_ns = _over_and_under_peers(by_rank, step)
    # The time before such a step is in no span.
    follows_idle = np.concatenate([trace.steps.follows_idle for trace in by_rank[0]])[step[0]]
    lag_ns = np.where(follows_idle, lag_ns, np.minimum(lag_ns, np.maximum(more_ns, less_ns)))
    judged, _ = judge_group(lag_ns, length_ns, HOST_THRESHOLD)
    for index, late in enumerate(judged):
        recurs = (lag_ns[index] > HOST_THRESHOLD * length_ns).sum() > 1
        is_always_slower = judge(more_ns[index], length_ns, HOST_THRESHOLD).pattern == "constant"
        if not late.pattern and late.share > HOST_THRESHOLD and recurs and is_always_slower:
            judged[index] = late._replace(pattern="intermittent", is_clear=False)
    return lag_ns, judged


def _over_and_under_peers(by_rank: list[tuple[TraceActivity, ...]], step: Column) -> tuple[Column, Column]:
    """Sums over the spans in which a host works longer than its peers, and in which they stay longer."""
    every = [(trace.spans, np.ones(len(trace.steps))) for traces in by_rank for trace in traces]
    more_ns, less_ns = np.zeros((2, *step.shape))
    for name in list(mean_per_step(every))[:_MOST_SPANS]:
        by_step = [np.concatenate([t.spans.by_step(len(t.steps), [name]) for t in own]) for own in by_rank]
        excess_ns = over_peers(np.array([ns[own] for ns, own in zip(by_step, step, strict=True)]))
        more_ns += 0 if waits_for_gpu(name) else excess_ns.clip(min=0)
        less_ns -= excess_ns.clip(max=0)
    return more_ns, less_ns


def bounds_of_lag(by_rank: list[Collectives], cuts: Column) -> tuple[Column, Column]:
    """The least and the most that a late host can have cost, as ranks by the parts between `cuts`.

    Hosts launch ahead of their GPUs. If they barely keep up, one that runs 1 ms behind makes its peers wait
    1 ms in every collective, though the step is only 1 ms longer. The lag counts anew once they have synced.
    """
    places = cuts - cuts[:, :1]
    if cuts.shape[1] < 2 or (places != places[0]).any():  # their collectives do not pair off
        unbounded = np.full((len(cuts), max(cuts.shape[1] - 1, 0)), np.inf)
        return -unbounded, unbounded
    spans = [(found, slice(own[0] + 1, own[-1] + 1)) for found, own in zip(by_rank, cuts, strict=True)]
    lag_ns = -over_peers(np.array([found.lead_ns[rows] for found, rows in spans], float))
    counts_anew = np.any([found.follows_sync[rows] for found, rows in spans], axis=0)
    part_starts = places[0, :-1]
    counts_anew[part_starts] = True
    starts = np.flatnonzero(counts_anew)

    def total(extreme: np.ufunc) -> Column:
        return np.add.reduceat(
            extreme(extreme.reduceat(lag_ns, starts, axis=1), 0), np.searchsorted(starts, part_starts), axis=1
        )

    return total(np.minimum), total(np.maximum)
