"""The kernels in which ranks wait for each other.

Some say so by name. So does any other that starts at different times on two ranks, yet ends together.
"""

from collections.abc import Iterator

import numpy as np

from gpuprof_auto.outside.evidence.kernels import Kernels
from gpuprof_auto.outside.evidence.kinds import is_compute, is_named_as_wait
from gpuprof_auto.outside.evidence.steps import medians_by
from gpuprof_auto.outside.ranks.lateness import FEWEST_STEPS
from gpuprof_auto.outside.ranks.matching import match, match_commonest
from gpuprof_auto.outside.traces.columns import Column, groups

_TOGETHER = 1 / 3  # the ends differ by less than this share of what the starts do
_LEAST_WAIT = 0.01  # of a rank's time in kernels
_MOST_TRIED = 6


def find_waits(by_rank: list[Kernels]) -> list[Column]:
    """A mask for each rank. The host's collectives count only where no kernel waits."""
    named = [kernels.on_gpu & kernels.named(is_named_as_wait) for kernels in by_rank]
    known = [kernels[mask] for kernels, mask in zip(by_rank, named, strict=True)]
    rows = match_commonest([np.array(k.names, object)[k.name] for k in known], [k.end_ns for k in known])
    if rows is None:
        found = max(
            (_waits_between(by_rank, m) for m in _possible_meetings(by_rank)), key=_weight, default={}
        )
    else:
        found = _waits_between(by_rank, [kernels[own] for kernels, own in zip(known, rows, strict=True)])
    waits = [mask | kernels.named(found.__contains__) for kernels, mask in zip(by_rank, named, strict=True)]
    return waits if any(mask.any() for mask in waits) else [~kernels.on_gpu for kernels in by_rank]


def _waits_between(by_rank: list[Kernels], meetings: list[Kernels]) -> dict[str, float]:
    """The time waited, by name. `meetings` are kernels that end together, and so tie the ranks' clocks."""
    times = [_times_by_name(*own, meetings[0]) for own in zip(by_rank, meetings, strict=True)]
    least_ns = _LEAST_WAIT * min(sum(np.diff(pairs).sum() for pairs in own.values()) for own in times)
    found = {}
    for name, first in times[0].items():
        if all(len(own.get(name, ())) == len(first) for own in times):
            every = np.array([own[name] for own in times])
            length_ns = every[..., 1] - every[..., 0]
            # Each rank is set against the one that waits least, since only some of them may meet in it.
            shortest = length_ns.sum(axis=1).argmin()
            apart_ns, differs_ns = abs(every - every[shortest]), abs(length_ns - length_ns[shortest])
            waited_ns = differs_ns.sum(axis=1, where=apart_ns[..., 1] < _TOGETHER * apart_ns[..., 0])
            if (waited_ns > np.maximum(differs_ns.sum(axis=1) / 2, least_ns)).any():
                found[name] = float(waited_ns.sum())
    return found


def _times_by_name(kernels: Kernels, meetings: Kernels, first_ranks: Kernels) -> dict[str, Column]:
    """Rows of a start and an end, on the first rank's clock, from the first meeting to the last."""
    own_ns, zero_ns = meetings.end_ns - meetings.end_ns[0], meetings.end_ns[0]
    pieces, ahead_ns, _ = medians_by(meetings.piece, own_ns - (first_ranks.end_ns - first_ranks.end_ns[0]))
    kernels = kernels[kernels.on_gpu & (kernels.end_ns > zero_ns) & (kernels.end_ns <= meetings.end_ns[-1])]
    times_ns = np.c_[kernels.start_ns, kernels.end_ns] - zero_ns
    times_ns = times_ns - ahead_ns[np.searchsorted(pieces, kernels.piece).clip(max=len(pieces) - 1), None]
    return {kernels.names[name]: rows for name, rows in groups(kernels.name, times_ns)}


def _possible_meetings(by_rank: list[Kernels]) -> Iterator[list[Kernels]]:
    """With no collective known by name, the kernels whose lengths differ most between the ranks are tried."""
    lengths = [
        {own.names[name]: ns for name, ns in groups(own.name, own.end_ns - own.start_ns)}
        for own in (kernels[kernels.on_gpu] for kernels in by_rank)
    ]
    differs_ns = {
        name: np.ptp([own[name].mean() for own in lengths]) * len(first)
        for name, first in lengths[0].items()
        if all(len(own.get(name, ())) >= FEWEST_STEPS for own in lengths)
    }
    for name in sorted(differs_ns, key=lambda name: -differs_ns[name])[:_MOST_TRIED]:
        rows = match([np.flatnonzero(k.named(name.__eq__)) for k in by_rank], [k.end_ns for k in by_rank])
        if rows is not None:
            meetings = [kernels[own] for kernels, own in zip(by_rank, rows, strict=True)]
            if not _start_together(meetings) and name in _waits_between(by_rank, meetings):
                yield meetings


def _start_together(meetings: list[Kernels]) -> bool:
    """By the clocks as they are, which ranks of one node share."""
    starts_ns, ends_ns = (np.ptp([getattr(m, t) for m in meetings], axis=0) for t in ("start_ns", "end_ns"))
    return bool(starts_ns.sum(dtype=float) < _TOGETHER * ends_ns.sum(dtype=float))


def _weight(waits: dict[str, float]) -> float:
    """Without one clock, a slow kernel and the wait for it mirror each other, so their names must decide."""
    return sum(ns * (1 if is_compute(name) else 4) for name, ns in waits.items())
