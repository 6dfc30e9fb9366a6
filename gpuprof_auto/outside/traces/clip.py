"""Cutting a trace down to a stretch of time."""

import re
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.traces.model import COUNTER, Trace

_FOREVER_NS = 2**63 - 1


class Bound(NamedTuple):
    """A percentage of the trace, or microseconds on its own clock."""

    value: Fraction
    is_percentage: bool


class TimeRange(NamedTuple):
    start_ns: int = -_FOREVER_NS
    end_ns: int = _FOREVER_NS


WHOLE = TimeRange()


def parse_bound(name: str, given: str | float | None) -> Bound | None:
    if given is None or given == "":
        return None
    match = re.fullmatch(
        r"(-?(?:\d{1,19}\.?\d{0,19}|\.\d{1,19})(?:e[+-]?\d)?)\s*(%|us|)", str(given).strip().lower()
    )
    if not match or (match[2] == "%" and not 0 <= Fraction(match[1]) <= 100):
        raise InputError(
            f"bad {name} {given!r}: expected 0% to 100%, or microseconds on the trace's own clock"
        )
    return Bound(Fraction(match[1]), match[2] == "%")


def resolve_window(trace: Trace, start: Bound | None, end: Bound | None) -> TimeRange:
    """Percentages leave out the counters, which may be sampled long before anything runs."""
    is_activity = trace.where(lambda kind: kind.phase != COUNTER)
    first_ns, last_ns = trace.time_range_ns(is_activity if is_activity.any() else None)

    def time_ns(bound: Bound | None, whole: int, unbounded: int) -> int:
        if bound is None or bound == Bound(Fraction(whole), True):
            return unbounded
        return round(
            first_ns + (last_ns - first_ns) * bound.value / 100 if bound.is_percentage else bound.value * 1000
        )

    window = TimeRange(time_ns(start, 0, -_FOREVER_NS), time_ns(end, 100, _FOREVER_NS))
    if window != WHOLE and max(window.start_ns, first_ns) >= min(window.end_ns, last_ns):
        raise InputError(
            f"nothing lies in that window: the trace runs from {_us(first_ns)} to {_us(last_ns)} us"
        )
    # A bound beyond the trace is no bound, and need not fit in 64 bits.
    return TimeRange(
        window.start_ns if window.start_ns > first_ns else -_FOREVER_NS,
        window.end_ns if window.end_ns < last_ns else _FOREVER_NS,
    )


def clip(trace: Trace, window: TimeRange) -> Trace:
    """What lasts into the window is cut at its edges."""
    if window == WHOLE:
        return trace
    start_ns, end_ns = window
    events = trace.events
    lasts_into = (events.end_ns > start_ns) & (events.start_ns < end_ns)
    is_point_inside = (events.duration_ns == 0) & (events.start_ns >= start_ns) & (events.start_ns <= end_ns)
    events = events[lasts_into | is_point_inside]
    events.duration_ns += events.start_ns
    np.minimum(events.duration_ns, end_ns, out=events.duration_ns)
    np.maximum(events.start_ns, start_ns, out=events.start_ns)
    events.duration_ns -= events.start_ns
    return replace(trace, events=events)


def _us(time_ns: int) -> str:
    return f"{'-' if time_ns < 0 else ''}{abs(time_ns) // 1000}.{abs(time_ns) % 1000:03}"
