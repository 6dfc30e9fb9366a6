"""What of the ranks' traces can be compared. Lost kernels and unknown waits make a sound GPU look slow."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuprof_auto.outside.evidence.activity import TraceActivity
from gpuprof_auto.outside.evidence.kinds import is_compute, is_named_as_wait
from gpuprof_auto.outside.evidence.steps import Breakdown, Steps, mean_per_step
from gpuprof_auto.outside.ranks.waits import find_waits
from gpuprof_auto.outside.traces.columns import Column

_FEWEST_TO_CHECK = 24  # matching collectives
_ALIKE = 0.05


def with_all_waits(traces: list[TraceActivity]) -> list[TraceActivity]:
    """Their collectives become all that they wait in, in the steps of which every rank has all kernels."""
    lacking = [trace.lacks_kernels for trace in traces]
    if len({len(own) for own in lacking}) == 1:
        lacking = [np.any(lacking, axis=0)] * len(traces)
    else:  # the steps do not pair off, so those after a gap would be matched wrongly
        lacking = [own | np.logical_or.accumulate(own & np.logical_or.accumulate(~own)) for own in lacking]
    by_rank = []
    for trace, own in zip(traces, lacking, strict=True):
        step = trace.kernels.step.clip(min=0)
        # What follows a gap is a new piece, so that no part spans it.
        by_rank.append(replace(trace.kernels, piece=trace.kernels.piece + np.cumsum(own)[step])[~own[step]])
    return [
        replace(trace, kernels=kernels, collectives=kernels.totals_at(is_wait), lacks_kernels=own)
        for trace, kernels, is_wait, own in zip(traces, by_rank, find_waits(by_rank), lacking, strict=True)
    ]


def pair_off(traces: list[TraceActivity], rows: Column) -> bool:
    """Matching collectives span the same time on every GPU. On a CPU, their ends may lie far apart."""
    if rows.shape[1] < _FEWEST_TO_CHECK or not any(trace.gpu for trace in traces):
        return True
    return _are_alike(
        [np.ptp(trace.collectives.end_ns[own]) for trace, own in zip(traces, rows, strict=True)]
    )


def may_be_replicas(traces: list[TraceActivity]) -> bool:
    """Of ranks that share no collective. If they keep in step with unlike kernels, they wait somewhere."""
    if not all(trace.gpu for trace in traces):
        return not any(trace.gpu for trace in traces)
    if not _are_alike([(t.steps.end_ns[-1] - t.steps.start_ns[0]) / len(t.steps) for t in traces]):
        return True
    times = [_calls_and_times([trace])[1] for trace in traces]
    unknown_ns = [sum(ns for name, ns in own.items() if not is_compute(name)) for own in times]
    has_as_many = _are_alike([len(trace.work.ns) / len(trace.steps) for trace in traces])
    return has_as_many and bool(np.ptp(unknown_ns) <= _ALIKE * max(sum(own.values()) for own in times))


def replica_steps(traces: Sequence[TraceActivity]) -> Steps | None:
    """The whole steps, with only known compute as the GPU's time. None if that is the smaller part."""
    parts = []
    for trace in (trace for trace in traces if trace.has_steps):
        steps, work = trace.steps, trace.work
        if trace.gpu:
            compute_ns = work.by_step(len(steps), list(filter(is_compute, work.names)))
            waits_ns = work.by_step(len(steps), list(filter(is_named_as_wait, work.names)))
            if 2 * compute_ns.sum() < work.ns.sum() - waits_ns.sum():
                continue
            steps = replace(steps, device_ns=compute_ns.astype(np.int64))
        parts.append(steps[~trace.lacks_kernels])
    return Steps.join(parts) if any(parts) else None


def slowness_per_call(own: Sequence[TraceActivity], peer: Sequence[TraceActivity]) -> float:
    """How much longer the same compute kernels take. A tracer can lose the end of every replay unnoticed."""
    (own_calls, own_ns), (calls, peers_ns) = _calls_and_times(own), _calls_and_times(peer)
    waits = {name for trace in own for name in trace.collectives.name}
    shared = [name for name in own_ns if name in peers_ns and name not in waits and is_compute(name)]
    at_own_pace_ns = sum(own_ns[name] / own_calls[name] * calls[name] for name in shared)
    return at_own_pace_ns / max(sum(peers_ns[name] for name in shared), 1) - 1


def _calls_and_times(traces: Sequence[TraceActivity]) -> tuple[dict[str, float], dict[str, float]]:
    """By kernel, in a mean step."""
    whole = [(trace.work, ~trace.lacks_kernels) for trace in traces]
    return mean_per_step(whole, Breakdown.counts), mean_per_step(whole)


def _are_alike(values: Sequence[float]) -> bool:
    return bool(np.ptp(values) <= _ALIKE * max(values))
