"""What one kind of evidence says about one rank, and how that is put into words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.steps import Steps
from gpuprof_auto.outside.ranks.lateness import FEWEST_STEPS, Lateness, Others
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import counted, in_ms

LOGS, TRACES, PREFLIGHT = "step logs", "traces", "preflight"
TOO_FEW = f"too few steps, or too noisy: it takes at least {FEWEST_STEPS} that agree"

_LEAST_MORE_LOAD = 0.04


class Excess(NamedTuple):
    """How much later than its peers a rank was, by step."""

    numbers: Column
    late_ns: Column
    step_ns: Column


@dataclass(frozen=True)
class Assessment:
    rank: JobRank
    source: str
    share: float = 0  # of a step; orders the suspects
    is_slow: bool = False
    doubt: str | None = None  # why it is neither slow nor cleared
    cause: str | None = None
    cost_ns: float | None = None
    pattern: str | None = None
    since_step: int | None = None
    evidence: str = ""

    @property
    def is_healthy(self) -> bool:
        return not self.is_slow and self.doubt is None


@dataclass
class Comparison:
    """What comparing one group of ranks gave."""

    assessments: list[Assessment] = field(default_factory=list)
    rotating_ns: float | None = None
    excesses: dict[JobRank, Excess] = field(default_factory=dict)


def not_slow(rank: JobRank, source: str, late: Lateness, doubt: str | None = None) -> Assessment:
    return Assessment(rank, source, late.share, doubt=doubt or (None if late.is_clear else TOO_FEW))


def slow(
    rank: JobRank,
    source: str,
    late: Lateness,
    cause: str | None,
    numbers: Column | None,
    what: str,
    reason: str | None = None,
) -> Assessment:
    """`numbers` are those of the steps that were compared; None if the trace marks no steps.

    The evidence is `what`, then the amount, then `reason`.
    """
    since = int(numbers[late.first]) if numbers is not None and late.pattern == "since" else None
    amount = f"{late.share:.0%}" if numbers is None else f"{in_ms(late.excess_ns)} a step ({late.share:.0%})"
    when = {
        "since": f" from step {since} on" if since else " of late",
        "intermittent": " on average, in bursts",
    }
    amount += when.get(late.pattern or "", "") + (f": {reason}" if reason else "")
    basis = source if numbers is None else f"{source}, {counted(len(numbers) - late.first, 'step')}"
    return Assessment(
        rank,
        source,
        late.share,
        is_slow=True,
        cause=cause,
        cost_ns=None if numbers is None else late.excess_ns,
        pattern=late.pattern,
        since_step=since,
        evidence=f"{what} {amount} [{basis}]",
    )


def more_load(group: Sequence[Steps], rows: Sequence[Column], index: int, late: Lateness) -> str | None:
    """Words for a rank's extra work, if that is enough to account for its lateness."""
    for field_name, noun in (("tokens", "tokens"), ("context", "context"), ("batch_size", "requests")):
        sizes = np.array(
            [getattr(s, field_name)[r[late.first :]].mean() for s, r in zip(group, rows, strict=True)]
        )
        if sizes.min() >= 0 and sizes[index]:
            of_peers = float(Others(sizes[:, None]).median_without(sizes[index : index + 1])[0])
            if not of_peers:
                return f"most of its peers are given no {noun}"
            more = float(sizes[index]) / of_peers - 1
            if more >= _LEAST_MORE_LOAD and late.share <= 1.25 * more + 0.02:
                return f"it is given {more:.0%} more {noun}"
    return None


def largest_excess(by_rank: Sequence[Mapping[str, float]], index: int) -> tuple[str, float]:
    """The name under which a rank spends most more than its peers, and how much more."""
    peers = [times for other, times in enumerate(by_rank) if other != index][:64]
    excess = {name: own - median(peer.get(name, 0) for peer in peers) for name, own in by_rank[index].items()}
    return max(excess.items(), key=lambda item: item[1], default=("", 0))
