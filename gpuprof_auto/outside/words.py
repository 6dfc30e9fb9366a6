"""Numbers as messages show them."""

from collections.abc import Iterable
from datetime import datetime
from itertools import groupby


def as_ranges(numbers: Iterable[int]) -> str:
    """0,4-7"""
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(words: Iterable[str]) -> str:
    """a, b and c"""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def name_ranks(numbers: Iterable[int]) -> str:
    distinct = set(numbers)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {as_ranges(distinct)}"


def capitalized(text: str) -> str:
    """Unlike str.capitalize, it keeps the capitals of GPU and MoE."""
    return text[:1].upper() + text[1:]


def name_of_records(kind: str) -> str:
    return kind.replace("idle_spans", "spans between steps").replace("request_events", "requests")


def as_ms(duration_ns: float) -> float:
    """For JSON."""
    return round(float(duration_ns) / 1e6, 6)


def as_time(unix_ns: int) -> str:
    """For JSON, in the local time zone."""
    return datetime.fromtimestamp(unix_ns / 1e9).astimezone().isoformat(timespec="milliseconds")


def moment(unix_ns: int) -> datetime:
    return datetime.fromisoformat(as_time(unix_ns))


def in_time(duration_ns: float) -> str:
    seconds = duration_ns / 1e9
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 300:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:,.{0 if seconds >= 100 else 1}f} s" if seconds >= 1 else in_ms(duration_ns)


def in_ms(duration_ns: float) -> str:
    ms = duration_ns / 1e6
    return f"{ms:,.{0 if abs(ms) >= 100 else 1 if abs(ms) >= 10 else 2}f} ms"


def in_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def in_flops(count: float) -> str:
    return (
        f"{count / 1e12:,.1f} TFLOP"
        if count >= 1e12
        else f"{count / 1e9:,.{1 if count >= 1e9 else 3}f} GFLOP"
    )
