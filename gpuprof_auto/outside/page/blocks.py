"""What a page is made of. A colour is the name of one in page.css, where each has one meaning."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuprof_auto.outside.words import in_time

_FRAME = re.compile(r"/([^/]+/[^/]+\.py\(\d+\): [^/]+)$")

Place = str | float  # on a chart's x axis: a local time, or a number


class Link(NamedTuple):
    href: str
    zoom: tuple[Place, Place] | None = None  # of the chart that it leads to


class Bar(NamedTuple):
    share: float  # of its cell's width
    colour: str
    label: str = ""


@dataclass(frozen=True)
class Cell:
    text: str = ""
    value: float | None = None  # makes it a number, and sorts it
    bars: Sequence[Bar] = ()
    aside: str | None = None  # a second line
    more: str | None = None  # shown on demand
    link: Link | None = None


@dataclass(frozen=True)
class Table:
    id: str
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    legend: Mapping[str, str] = field(default_factory=dict)  # colours by their words
    is_half: bool = False  # it may stand beside another
    first_rows: int = 10  # the others are shown on demand
    is_searched: bool = False  # even if it is short

    @property
    def columns(self) -> list[int]:
        """Those that hold anything."""
        return [n for n in range(len(self.headers)) if any(row[n].text or row[n].bars for row in self.rows)]

    def kind_of(self, column: int) -> str:
        if any(row[column].bars for row in self.rows):
            return "bars"
        return "number" if any(row[column].value is not None for row in self.rows) else "text"

    def __bool__(self) -> bool:
        return bool(self.rows)


@dataclass(frozen=True)
class Chart:
    """A Plotly figure, of a few thousand points at most."""

    id: str
    title: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]
    note: str = ""
    legend: Mapping[str, str] = field(default_factory=dict)
    is_half: bool = False
    duration_axes: Sequence[str] = ("yaxis",)  # in ms; page.js writes their ticks with units
    least_span: float = 0  # of x, when it is zoomed to a moment

    def __bool__(self) -> bool:
        return bool(self.data)


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    blocks: Sequence[Table | Chart]
    lines: Sequence[str] = ()


def duration(ms: float | None) -> Cell:
    return Cell() if ms is None else Cell(in_units(ms), ms)


def number(value: float | None, unit: str = "") -> Cell:
    if value is None:
        return Cell()
    digits = 0 if value == int(value) or abs(value) >= 100 else 1 if abs(value) >= 1 else 2
    return Cell(f"{value:,.{digits}f} {unit}".strip(), value)


def percent(share: float | None) -> Cell:
    return Cell() if share is None else Cell(in_percent(share), share)


def bar(share: float, colour: str) -> Cell:
    return Cell(value=share, bars=[Bar(share, colour)])


def in_percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0.001 <= abs(share) < 0.0995 else f"{share:.0%}".replace("-0%", "0%")


def in_units(ms: float) -> str:
    if 0 < ms < 0.9995:
        return f"{ms * 1e3:.3g} µs"
    return in_time(ms * 1e6) if ms else "0"


def shares_table(
    id: str, title: str, noun: str, times_ms: Mapping[str, float], colour: str, total_ms: float | None
) -> Table:
    """The longest first, each with its share of the total if there is one."""
    longest_ms = max(times_ms.values(), default=0) or 1
    rows = [
        [
            _name(name),
            duration(ms),
            percent(ms / total_ms if total_ms else None),
            bar(ms / longest_ms, colour),
        ]
        for name, ms in sorted(times_ms.items(), key=lambda item: -item[1])
    ]
    return Table(id, title, [noun, "Time", "Share", ""], rows, is_half=True, first_rows=8)


def _name(name: str) -> Cell:
    """A Python frame goes by its file and the folder of that."""
    frame = _FRAME.search(name)
    return Cell(frame[1], more=name) if frame else Cell(name)
