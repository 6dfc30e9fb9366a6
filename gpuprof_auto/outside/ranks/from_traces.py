"""Ranks that meet in collectives, by their traces.

Each rank's time is cut at the ends of matching collectives, so no two clocks are ever compared.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.activity import Traced
from gpuprof_auto.outside.evidence.kinds import waits_for_gpu
from gpuprof_auto.outside.evidence.spans import place_of
from gpuprof_auto.outside.evidence.steps import Steps
from gpuprof_auto.outside.merge.clocks import best_slip
from gpuprof_auto.outside.ranks import lateness
from gpuprof_auto.outside.ranks.lateness import FEWEST_STEPS, Lateness, judge_group, over_peers
from gpuprof_auto.outside.ranks.launches import bounds_of_lag
from gpuprof_auto.outside.ranks.opinions import TRACES, Hearing, largest_excess, more_load, not_slow, slow
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import in_ms

_PARTS_WITHOUT_STEPS = 6
_FEWEST_PER_PART = 4  # collectives
_TOTALS = ("total_wait_ns", "total_compute_ns", "total_uneven_ns")


class _Parts(NamedTuple):
    """Matrices of ranks by the stretches between two cuts."""

    length_ns: Column
    wait_ns: Column
    compute_ns: Column
    uneven_ns: Column
    least_lag_ns: Column
    most_lag_ns: Column
    step: Column


def compare_traces(captures: list[list[Traced]]) -> Hearing | None:
    """Each capture has one trace for each of the same ranks. None if they share no collective."""
    matched = [(traces, rows) for traces in captures if (rows := _match(traces)) is not None]
    if not matched:
        return None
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
    return _hear(by_rank, _Parts(*map(np.hstack, zip(*cut, strict=True))), is_by_step)


def _hear(by_rank: list[tuple[Traced, ...]], parts: _Parts, is_by_step: bool) -> Hearing:
    more_compute_ns = over_peers(parts.compute_ns)
    compute_ns = np.sort(parts.compute_ns, axis=0)[(len(by_rank) - 1) // 2]
    on_device, _ = judge_group(more_compute_ns, compute_ns, lateness.DEVICE_THRESHOLD)
    of_device_ns, length_ns = more_compute_ns.clip(min=0), np.median(parts.length_ns, axis=0)
    lag_ns = (-over_peers(parts.wait_ns) - of_device_ns).clip(parts.least_lag_ns, parts.most_lag_ns)
    on_host, _ = judge_group(lag_ns, length_ns, lateness.HOST_THRESHOLD)
    overall, rotating_ns = judge_group(lag_ns + of_device_ns, length_ns, lateness.HOST_THRESHOLD)
    steps = [Steps.join([trace.steps for trace in traces]) for traces in by_rank]
    more_uneven_ns = over_peers(parts.uneven_ns)
    hearing = Hearing(rotating_ns=rotating_ns if is_by_step else None)
    for index, (device, host) in enumerate(zip(on_device, on_host, strict=True)):
        member = by_rank[index][0].member
        late = max(
            (one for one in (device, host) if one.pattern), key=lambda one: one.excess_ns, default=None
        )
        if late is None:
            # A delay once a step may fall in too few of the parts to move their median.
            is_clear = (
                device.is_clear and host.is_clear and (is_by_step or host.share < lateness.HOST_THRESHOLD)
            )
            hearing.opinions.append(not_slow(member, TRACES, overall[index]._replace(is_clear=is_clear)))
            continue
        load = more_load(steps, list(parts.step), index, late)
        if late is device:
            more_even_ns = (more_compute_ns[index] - more_uneven_ns[index])[late.first :]
            even_ns = (compute_ns - parts.uneven_ns.min(axis=0))[late.first :]
            if (
                not load
                and even_ns.sum() > compute_ns[late.first :].sum() / 10
                and (more_even_ns.sum() < even_ns.sum() * late.share / 4)
            ):
                load = "only its attention and expert kernels take longer, as when it is given more work"
            what, reason = "its kernels outside collectives run longer than its peers' by AMOUNT", load
        else:
            what = "it reaches collectives later than its peers by AMOUNT"
            reason = load or _where(by_rank, index, late if is_by_step else None)
        cause = "load" if load else "device" if late is device else "host"
        numbers = steps[index].number[parts.step[index]] if is_by_step else None
        hearing.opinions.append(
            slow(member, TRACES, late, cause, numbers, what + f": {reason}" * bool(reason))
        )
    return hearing


def _match(traces: list[Traced]) -> Column | None:
    """Ranks by matching collectives, as rows of each rank's own. Only the commonest kind is needed."""
    counts = [Counter(trace.collectives.name.tolist()) for trace in traces]
    name = max(counts[0], key=lambda name: min(count[name] for count in counts), default=None)
    rows = [np.flatnonzero(trace.collectives.name == name) for trace in traces]
    if not all(map(len, rows)):
        return None
    ends = [trace.collectives.end_ns[own] for trace, own in zip(traces, rows, strict=True)]
    slips = [best_slip(ends[0], own) for own in ends]
    shared = np.arange(max(slips), min(len(own) + slip for own, slip in zip(rows, slips, strict=True)))
    return (
        np.array([own[shared - slip] for own, slip in zip(rows, slips, strict=True)]) if len(shared) else None
    )


def _cut_at_steps(traces: list[Traced], rows: Column) -> _Parts:
    step = traces[0].collectives.step[rows[0]]
    return _between(traces, rows[:, np.diff(step, append=step[-1] + 1) != 0])


def _cut_evenly(traces: list[Traced], rows: Column) -> _Parts:
    parts = min(_PARTS_WITHOUT_STEPS, rows.shape[1] // _FEWEST_PER_PART)
    if parts < FEWEST_STEPS:  # enough to order the suspects, but not to judge them
        return _whole(traces)
    return _between(traces, rows[:, np.linspace(0, rows.shape[1] - 1, parts + 1).astype(int)])


def _between(traces: list[Traced], cuts: Column) -> _Parts:
    """What comes before a piece's first cut is left out: the ranks' profilers did not start together."""

    def at_cuts(column: str) -> Column:
        return np.array([getattr(t.collectives, column)[own] for t, own in zip(traces, cuts, strict=True)])

    is_in_one_piece = ~np.diff(at_cuts("piece")).any(axis=0)
    totals = map(at_cuts, ("end_ns", *_TOTALS))
    amounts = (np.diff(total)[:, is_in_one_piece].astype(float) for total in totals)
    bounds = (bound[:, is_in_one_piece] for bound in bounds_of_lag([t.collectives for t in traces], cuts))
    return _Parts._make([*amounts, *bounds, at_cuts("step")[:, 1:][:, is_in_one_piece].clip(min=0)])


def _whole(traces: list[Traced]) -> _Parts:
    def at_the_end(column: str) -> Column:
        return np.array([getattr(trace.collectives, column)[-1:] for trace in traces])

    length_ns = at_the_end("end_ns") - [trace.steps.start_ns[:1] for trace in traces]
    amounts = (total.astype(float) for total in (length_ns, *map(at_the_end, _TOTALS)))
    unbounded = np.full((len(traces), 1), np.inf)
    return _Parts._make([*amounts, -unbounded, unbounded, np.zeros((len(traces), 1), int)])


def _where(by_rank: list[tuple[Traced, ...]], index: int, late: Lateness | None) -> str:
    def span_ns(traces: tuple[Traced, ...]) -> dict[str, float]:
        trace = max(traces, key=lambda trace: len(trace.steps))
        spans = trace.idle if trace.gpu else trace.spans
        totals = spans.totals(np.full(len(trace.steps), 1 / len(trace.steps)))
        return {name: ns for name, ns in totals.items() if not waits_for_gpu(name)}

    span, more_ns = largest_excess(list(map(span_ns, by_rank)), index)
    return (
        f"it spends {in_ms(more_ns)} more {place_of(span)}" if late and more_ns > late.excess_ns / 4 else ""
    )
