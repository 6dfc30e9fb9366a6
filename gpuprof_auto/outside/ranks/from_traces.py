"""Ranks that meet in collectives, by their traces.

Each rank's time is cut at the ends of matching collectives, so no two clocks are ever compared.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.activity import TraceActivity
from gpuprof_auto.outside.evidence.kinds import waits_for_gpu
from gpuprof_auto.outside.evidence.spans import place_of
from gpuprof_auto.outside.evidence.steps import UNKNOWN, Steps
from gpuprof_auto.outside.ranks.assessments import (
    TRACES,
    Assessment,
    Comparison,
    Excess,
    largest_excess,
    more_load,
    not_slow,
    slow,
)
from gpuprof_auto.outside.ranks.comparable import may_be_replicas, pair_off, slowness_per_call, with_all_waits
from gpuprof_auto.outside.ranks.hosts import bounds_of_lag, judge_hosts
from gpuprof_auto.outside.ranks.lateness import (
    DEVICE_THRESHOLD,
    FEWEST_STEPS,
    HOST_THRESHOLD,
    Lateness,
    judge_group,
    over_peers,
)
from gpuprof_auto.outside.ranks.matching import match_commonest
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ranges, in_ms

_PARTS_WITHOUT_STEPS = 6
_FEWEST_PER_PART = 4  # collectives
_TOTALS = ("total_wait_ns", "total_work_ns", "total_compute_ns", "total_uneven_ns")
_LEAST_COMPUTE = 0.1  # of the time in kernels, to judge a GPU by

_PREFLIGHT = "gpuprof preflight tests the GPUs themselves"
_NO_COMPUTE = f"too few of the kernels are known to be compute, and others may be waiting ({_PREFLIGHT})"
_NOT_COMPUTE = f"only kernels that are not known to be compute take longer on one rank ({_PREFLIGHT})"
_UNKNOWN_LOAD = "one rank computes for longer, but each has batches of its own and the traces give no sizes"
_UNPAIRED = "the kernels in which the ranks meet do not pair off, so a tracer may have lost some"
_ONLY_BEHIND = "one host runs behind the others, but takes no longer than they do over any part of a step"
_OTHER_KERNELS = (
    "one rank's trace has more kernels, not slower ones: it does more, or its peers' tracers lost some"
)


class _Parts(NamedTuple):
    """Matrices of ranks by the stretches between two cuts."""

    length_ns: Column
    wait_ns: Column
    work_ns: Column
    compute_ns: Column
    uneven_ns: Column
    least_lag_ns: Column
    most_lag_ns: Column
    step: Column


def compare_traces(captures: list[list[TraceActivity]]) -> Comparison | None:
    """Each capture has one trace for each of the same ranks. None if they share no collective."""
    lost = {trace.rank.number for traces in captures for trace in traces if len(trace.losses.lost)}
    doubt = f"the tracer lost kernels of rank {as_ranges(lost)}" if lost else None
    matched = [
        (traces, rows) for traces in map(with_all_waits, captures) if (rows := _match(traces)) is not None
    ]
    if not matched and not doubt and all(map(may_be_replicas, captures)):
        return None
    if not matched or not all(pair_off(traces, rows) for traces, rows in matched):
        return Comparison([Assessment(trace.rank, TRACES, doubt=doubt or _UNPAIRED) for trace in captures[0]])
    by_step = [_cut_at_steps(traces, rows) for traces, rows in matched]
    is_by_step = sum(parts.step.shape[1] for parts in by_step) >= FEWEST_STEPS
    cut = by_step if is_by_step else [_cut_evenly(traces, rows) for traces, rows in matched]
    offsets = np.cumsum(
        [[0] * len(captures[0]), *([len(t.steps) for t in traces] for traces, _ in matched)], 0
    )
    cut = [
        parts._replace(step=parts.step + offset[:, None]) for parts, offset in zip(cut, offsets, strict=False)
    ]
    by_rank = list(zip(*(traces for traces, _ in matched), strict=True))
    comparison = _compare(by_rank, _Parts(*map(np.hstack, zip(*cut, strict=True))), is_by_step)
    for index, assessment in enumerate(comparison.assessments):
        if assessment.doubt and doubt:
            comparison.assessments[index] = replace(assessment, doubt=f"{assessment.doubt} ({doubt})")
    return comparison


def _compare(by_rank: list[tuple[TraceActivity, ...]], parts: _Parts, is_by_step: bool) -> Comparison:
    has_gpu = any(trace.gpu for traces in by_rank for trace in traces)
    on_device, _ = judge_group(over_peers(parts.compute_ns), _typical(parts.compute_ns), DEVICE_THRESHOLD)
    in_any_kernel, _ = judge_group(over_peers(parts.work_ns), _typical(parts.work_ns), DEVICE_THRESHOLD)
    of_device_ns, length_ns = over_peers(parts.work_ns).clip(min=0), np.median(parts.length_ns, axis=0)
    lag_ns = (-over_peers(parts.wait_ns) - of_device_ns).clip(parts.least_lag_ns, parts.most_lag_ns)
    on_host = behind = judge_group(lag_ns, length_ns, HOST_THRESHOLD)[0]
    if is_by_step and has_gpu:
        lag_ns, on_host = judge_hosts(by_rank, parts.step, lag_ns, length_ns)
    overall, rotating_ns = judge_group(lag_ns + of_device_ns, length_ns, HOST_THRESHOLD)
    steps = [Steps.join([trace.steps for trace in traces]) for traces in by_rank]
    least_busy_ns = (parts.work_ns + parts.wait_ns).sum(axis=1).min()
    is_blind = has_gpu and _typical(parts.compute_ns).sum() < _LEAST_COMPUTE * least_busy_ns
    comparison = Comparison(rotating_ns=rotating_ns if is_by_step else None)
    for index, (device, host) in enumerate(zip(on_device, on_host, strict=True)):
        rank = by_rank[index][0].rank
        numbers = steps[index].number[parts.step[index]] if is_by_step else None
        if numbers is not None:
            comparison.excesses[rank] = Excess(numbers, lag_ns[index] + of_device_ns[index], length_ns)
        suspected = [host] if is_blind else [device, host]
        late = max((one for one in suspected if one.pattern), key=lambda one: one.excess_ns, default=None)
        if late is None:
            # A delay may fall in too few of the parts to move their median.
            is_rare = host.share >= HOST_THRESHOLD and not (is_by_step and rotating_ns)
            is_clear = device.is_clear and host.is_clear and not is_rare
            doubts = {
                _NO_COMPUTE: is_blind,
                _NOT_COMPUTE: in_any_kernel[index].pattern,
                _ONLY_BEHIND: behind[index].pattern,
            }
            doubt = next((words for words, holds in doubts.items() if holds), None)
            comparison.assessments.append(
                not_slow(rank, TRACES, overall[index]._replace(is_clear=is_clear), doubt)
            )
            continue
        load = more_load(steps, list(parts.step), index, late)
        if late is device:
            load = load or _uneven_load(parts, index, late)
            if not load and (doubt := _doubt_of_device(by_rank, parts, index)):
                comparison.assessments.append(not_slow(rank, TRACES, overall[index], doubt))
                continue
            what, reason = "its kernels outside collectives run longer than its peers' by", load
        else:
            what = "it reaches collectives later than its peers by"
            reason = load or _where(by_rank, index, late if is_by_step else None)
        cause = "load" if load else "device" if late is device else "host"
        comparison.assessments.append(slow(rank, TRACES, late, cause, numbers, what, reason))
    return comparison


def _typical(by_rank: Column) -> Column:
    return np.asarray(np.sort(by_rank, axis=0)[(len(by_rank) - 1) // 2])


def _uneven_load(parts: _Parts, index: int, late: Lateness) -> str | None:
    more_even_ns = (over_peers(parts.compute_ns) - over_peers(parts.uneven_ns))[index, late.first :].sum()
    compute_ns = _typical(parts.compute_ns)[late.first :].sum()
    even_ns = compute_ns - parts.uneven_ns.min(axis=0)[late.first :].sum()
    if even_ns > compute_ns / 10 and more_even_ns < even_ns * late.share / 4:
        return "only its attention and expert kernels take longer, as when it is given more work"
    return None


def _doubt_of_device(by_rank: list[tuple[TraceActivity, ...]], parts: _Parts, index: int) -> str | None:
    has_own_batches = len({traces[0].rank.replica for traces in by_rank}) > 1
    if has_own_batches and all((trace.steps.batch_size == UNKNOWN).all() for trace in by_rank[index]):
        return _UNKNOWN_LOAD
    total_ns = parts.compute_ns.sum(axis=1)
    peer = next(rank for rank in np.argsort(total_ns)[(len(by_rank) - 1) // 2 :: -1] if rank != index)
    share = total_ns[index] / max(total_ns[peer], 1) - 1
    return None if slowness_per_call(by_rank[index], by_rank[peer]) > share / 2 else _OTHER_KERNELS


def _match(traces: list[TraceActivity]) -> Column | None:
    return match_commonest([t.collectives.name for t in traces], [t.collectives.end_ns for t in traces])


def _cut_at_steps(traces: list[TraceActivity], rows: Column) -> _Parts:
    step = traces[0].collectives.step[rows[0]]
    return _between(traces, rows[:, np.diff(step, append=step[-1] + 1) != 0])


def _cut_evenly(traces: list[TraceActivity], rows: Column) -> _Parts:
    parts = min(_PARTS_WITHOUT_STEPS, rows.shape[1] // _FEWEST_PER_PART)
    if parts < FEWEST_STEPS:  # enough to order the suspects, but not to judge them
        return _whole(traces)
    return _between(traces, rows[:, np.linspace(0, rows.shape[1] - 1, parts + 1).astype(int)])


def _between(traces: list[TraceActivity], cuts: Column) -> _Parts:
    """What comes before a piece's first cut is left out: the ranks' profilers did not start together."""

    def at_cuts(column: str) -> Column:
        return np.array([getattr(t.collectives, column)[own] for t, own in zip(traces, cuts, strict=True)])

    is_in_one_piece = ~np.diff(at_cuts("piece")).any(axis=0)
    totals = map(at_cuts, ("end_ns", *_TOTALS))
    amounts = (np.diff(total)[:, is_in_one_piece].astype(float) for total in totals)
    bounds = (bound[:, is_in_one_piece] for bound in bounds_of_lag([t.collectives for t in traces], cuts))
    return _Parts._make([*amounts, *bounds, at_cuts("step")[:, 1:][:, is_in_one_piece].clip(min=0)])


def _whole(traces: list[TraceActivity]) -> _Parts:
    def at_the_end(column: str) -> Column:
        return np.array([getattr(trace.collectives, column)[-1:] for trace in traces])

    length_ns = at_the_end("end_ns") - [trace.steps.start_ns[:1] for trace in traces]
    amounts = (total.astype(float) for total in (length_ns, *map(at_the_end, _TOTALS)))
    unbounded = np.full((len(traces), 1), np.inf)
    return _Parts._make([*amounts, -unbounded, unbounded, np.zeros((len(traces), 1), int)])


def _where(by_rank: list[tuple[TraceActivity, ...]], index: int, late: Lateness | None) -> str:
    def span_ns(traces: tuple[TraceActivity, ...]) -> dict[str, float]:
        trace = max(traces, key=lambda trace: len(trace.steps))
        spans = trace.idle if trace.gpu else trace.spans
        totals = spans.totals(np.full(len(trace.steps), 1 / len(trace.steps)))
        return {name: ns for name, ns in totals.items() if not waits_for_gpu(name)}

    span, more_ns = largest_excess(list(map(span_ns, by_rank)), index)
    return (
        f"it spends {in_ms(more_ns)} more {place_of(span)}" if late and more_ns > late.excess_ns / 4 else ""
    )
