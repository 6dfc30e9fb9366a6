"""Numbers as messages show them."""

from collections.abc import Iterable
from itertools import groupby


def as_ranges(numbers: Iterable[int]) -> str:
    """0,4-7"""
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def as_ms(duration_ns: float) -> float:
    """For JSON."""
    return round(float(duration_ns) / 1e6, 6)


def in_ms(duration_ns: float) -> str:
    ms = duration_ns / 1e6
    return f"{ms:,.{0 if abs(ms) >= 100 else 1 if abs(ms) >= 10 else 2}f} ms"
