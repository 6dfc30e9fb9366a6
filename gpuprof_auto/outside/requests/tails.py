"""What separates the slowest 1% of requests from the median one."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuprof_auto.outside.requests import parts
from gpuprof_auto.outside.requests.reasons import explain
from gpuprof_auto.outside.requests.served import ServedRequests, between_tokens_ns, first_token_ns
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ms, counted, in_time

_FEWEST_REQUESTS = 3
_LEAST_RATIO = 1.2  # of the slowest to the median
_LEAST_LOST_NS, _LEAST_LOST_SHARE = 100e6, 0.3
_TITLES = {"ttft": "time to the first token", "tpot": "time between tokens"}


@dataclass(frozen=True)
class Tail:
    measure: str  # ttft or tpot
    requests: int  # among the slowest
    median_ms: float
    slowest_ms: float  # their mean
    cause: str  # the part in which the two differ most
    reason: str | None
    median_parts_ms: dict[str, float]
    slowest_parts_ms: dict[str, float]
    is_avoidable: bool  # much of their time went to neither their own prefill nor their own decode
    sentence: str
    next_step: str | None


def tails_of(served: ServedRequests) -> Iterator[Tail]:
    for measure, times_ns in (
        ("ttft", first_token_ns(served.lives)),
        ("tpot", between_tokens_ns(served.lives)),
    ):
        rows = np.flatnonzero(~np.isnan(times_ns))
        if len(rows) >= _FEWEST_REQUESTS:
            yield _tail(served, measure, rows[np.argsort(times_ns[rows])])


def _tail(served: ServedRequests, measure: str, rows: Column) -> Tail:
    """The median request is the mean of the middle tenth, so that its parts add up and none is a fluke."""
    count, lives = len(rows), served.lives
    slowest, middle = rows[: -(count // 100 or 1) - 1 : -1], rows[count * 45 // 100 : count * 55 // 100 + 1]
    (slow_ns, lost_ns), (usual_ns, _) = (_mean_parts_ns(served, measure, own) for own in (slowest, middle))
    stands_out = slow_ns.sum() >= _LEAST_RATIO * usual_ns.sum()
    part = int((slow_ns - usual_ns if stands_out else slow_ns).argmax())
    alike = slowest[lives.scheduler[slowest] == lives.scheduler[slowest[0]]]
    until_ns = (lives.first_token_ns if measure == "ttft" else lives.left_ns)[alike]
    why = explain(served, alike, part, until_ns, names_others=False)
    is_avoidable = part not in (parts.PREFILL, parts.DECODE) and bool(
        lost_ns[part] >= _LEAST_LOST_NS and slow_ns[part] >= _LEAST_LOST_SHARE * slow_ns.sum()
    )
    who = (
        f"the slowest 1% of {count:,} requests"
        if count >= 100
        else f"the slowest of {counted(count, 'request')}"
    )
    opening = (
        f"The {_TITLES[measure]} is {in_time(slow_ns.sum())} for {who}, and {in_time(usual_ns.sum())} for"
        " the median one."
    )
    if stands_out:
        detail = (
            " Of the difference,"
            f" {in_time(min(slow_ns[part] - usual_ns[part], slow_ns.sum() - usual_ns.sum()))} is spent"
            f" {why.phrase}."
        )
    else:
        detail = f" Of that, {in_time(slow_ns[part])} is spent {why.phrase}." if is_avoidable else ""
    return Tail(
        measure=measure,
        requests=len(slowest),
        median_ms=as_ms(usual_ns.sum()),
        slowest_ms=as_ms(slow_ns.sum()),
        cause=parts.PARTS[part],
        reason=why.reason,
        median_parts_ms=dict(zip(parts.PARTS, map(as_ms, usual_ns), strict=True)),
        slowest_parts_ms=dict(zip(parts.PARTS, map(as_ms, slow_ns), strict=True)),
        is_avoidable=is_avoidable,
        sentence=opening + detail,
        next_step=why.next_step if is_avoidable else None,
    )


def _mean_parts_ns(served: ServedRequests, measure: str, rows: Column) -> tuple[Column, Column]:
    """In the measure's unit, and for a whole request."""
    if measure == "ttft":
        return (served.first_parts_ns[:, rows].mean(axis=1),) * 2
    later_ns = served.parts_ns[:, rows] - served.first_parts_ns[:, rows]
    return (later_ns / (served.lives.output_tokens[rows] - 1)).mean(axis=1), later_ns.mean(axis=1)
