"""What is kept of some time. Two summaries add up to that of both times."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from gpuprof_auto.outside.health.answer import Health
from gpuprof_auto.outside.requests.answer import Request
from gpuprof_auto.outside.stalls.answer import Stall
from gpuprof_auto.outside.traces.columns import Column

MOST_WORST = 3
_MOST_LOADS = 48

# The upper ends of a histogram's bins, 12% apart, from 10 µs to 9,000 s.
_DECADE = (100, 112, 125, 140, 160, 180, 200, 224, 250, 280, 315, 355, 400, 450, 500, 560, 630, 710, 800, 900)
EDGES_NS = np.array([number * 10**power for power in range(2, 11) for number in _DECADE])

Histogram = dict[int, int]  # counts by bin

_Key = TypeVar("_Key")


class _Sums(msgspec.Struct, frozen=True):
    """Adds field by field."""

    def __add__(self, other: Any) -> Any:
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return type(self)(*(_add_by_key(a, b) if isinstance(a, dict) else a + b for a, b in pairs))


class StageSums(_Sums, frozen=True):
    histogram: Histogram
    time_ns: int
    cycle_ns: int  # with the time between steps
    tokens: int
    least_ns: int = 0  # that the hardware allows, for steps that took the next
    measured_ns: int = 0

    @property
    def steps(self) -> int:
        return sum(self.histogram.values())


class LoadSums(_Sums, frozen=True, array_like=True):
    steps: int
    log_ns: float  # of the median, times the steps


class StallSums(_Sums, frozen=True):
    count: int = 0
    lost_ns: int = 0


class RequestSums(_Sums, frozen=True):
    count: int = 0
    aborted: int = 0
    first_token: Histogram = {}
    between_tokens: Histogram = {}
    parts_ns: dict[str, int] = {}


class LatenessSums(_Sums, frozen=True, array_like=True):
    late_ns: int
    compared_ns: int


class Summary(msgspec.Struct, frozen=True, omit_defaults=True):
    """A step or request belongs to the time in which it ended. Times are Unix nanoseconds."""

    since_ns: int
    until_ns: int
    stages: dict[str, StageSums] = {}
    loads: dict[int, LoadSums] = {}  # the commonest in decode, by `Steps.load_bucket`
    stalls: dict[str, StallSums] = {}  # by cause
    worst_stalls: list[Stall] = []
    requests: RequestSums = RequestSums()
    slowest_requests: list[Request] = []
    lateness: dict[str, LatenessSums] = {}  # these two by the rank's name
    gpus: dict[str, Health] = {}
    lost_steps: int = 0  # overwritten before they were counted

    @property
    def is_empty(self) -> bool:
        return self == Summary(self.since_ns, self.until_ns)

    def __add__(self, other: "Summary") -> "Summary":
        loads = sorted(_add_by_key(self.loads, other.loads).items(), key=lambda item: -item[1].steps)
        requests = sorted(self.slowest_requests + other.slowest_requests, key=lambda one: -one.total_ms)
        return Summary(
            min(self.since_ns, other.since_ns),
            max(self.until_ns, other.until_ns),
            _add_by_key(self.stages, other.stages),
            dict(loads[:_MOST_LOADS]),
            _add_by_key(self.stalls, other.stalls),
            worst_of(self.worst_stalls + other.worst_stalls),
            self.requests + other.requests,
            requests[:MOST_WORST],
            _add_by_key(self.lateness, other.lateness),
            _add_by_key(self.gpus, other.gpus),
            self.lost_steps + other.lost_steps,
        )


def worst_of(stalls: list[Stall]) -> list[Stall]:
    """The longest few, and the longest of each other cause."""
    ordered = sorted(stalls, key=lambda stall: stall.expected_ms - stall.duration_ms)
    first_of = {stall.cause: place for place, stall in reversed(list(enumerate(ordered)))}
    return [s for place, s in enumerate(ordered) if place < MOST_WORST or place == first_of[s.cause]]


def histogram_of(times_ns: Column) -> Histogram:
    bins, counts = np.unique(np.searchsorted(EDGES_NS[:-1], times_ns[times_ns >= 0]), return_counts=True)
    return dict(zip(bins.tolist(), counts.tolist(), strict=True))


def quantile_ns(histogram: Histogram, share: float) -> float | None:
    """The middle of its bin, so within 7%."""
    left = share * sum(histogram.values())
    for place in sorted(histogram):
        if (left := left - histogram[place]) <= 0:
            return float(EDGES_NS[max(place - 1, 0) : place + 1].mean())
    return None


def _add_by_key(one: Mapping[_Key, Any], other: Mapping[_Key, Any]) -> dict[_Key, Any]:
    return {**one, **{key: one[key] + value if key in one else value for key, value in other.items()}}
