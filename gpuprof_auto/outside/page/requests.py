"""How long requests took, and on what the slowest spent it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpuprof_auto.outside.page.blocks import Bar, Cell, Chart, Section, Table, duration, in_units, number
from gpuprof_auto.outside.page.plots import axis
from gpuprof_auto.outside.requests.answer import Request, Requests
from gpuprof_auto.outside.requests.parts import PARTS
from gpuprof_auto.outside.requests.served import ServedRequests, between_tokens_ns, first_token_ns
from gpuprof_auto.outside.requests.text import headline
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import capitalized

_MOST_POINTS = 200
_COLOURS = {
    "front_end": "front-end",
    "queued": "idle",
    "prefill": "prefill",
    "decode": "decode",
    "other_prefills": "other-prefills",
    "preempted": "preempted",
    "stalled": "lost",
}
_MEASURES = {"ttft": "First token", "tpot": "Between tokens"}


def request_section(requests: Requests, served: ServedRequests) -> Section:
    blocks: list[Table | Chart] = [
        _distribution("first-token", "Time to the first token", first_token_ns(served.lives)),
        _distribution("between-tokens", "Time between tokens", between_tokens_ns(served.lives)),
        _tail_table(requests),
        _waterfall(requests, served),
    ]
    return Section("requests", "Requests", blocks, [headline(requests), *map(capitalized, requests.notes)])


def request_table(
    id: str, requests: Sequence[Request], parts_ms: Sequence[Sequence[tuple[str, float]]], note: str
) -> Table:
    longest_ms = max((request.total_ms for request in requests), default=0)
    rows = [
        [
            Cell(
                request.id,
                aside=f"cause: {_words(request.cause)}" if request.finish == "finished" else request.finish,
                more=f"It arrived at {request.arrived[:19].replace('T', ' ')}. {request.sentence}",
            ),
            number(request.prompt_tokens),
            number(request.output_tokens),
            duration(request.ttft_ms),
            duration(request.total_ms),
            _stacked(parts, longest_ms),
        ]
        for request, parts in zip(requests, parts_ms, strict=True)
    ]
    headers = ["Request", "Prompt", "Output", "First token", "Total", "Spent on"]
    return Table(id, "The slowest requests", headers, rows, note, _legend(map(dict, parts_ms)))


def _waterfall(requests: Requests, served: ServedRequests) -> Table:
    rows = np.argsort(-served.lives.total_ns, kind="stable")[: len(requests.requests)]
    first_ms = served.first_parts_ns[:, rows].T / 1e6
    later_ms = (served.parts_ns[:, rows].T / 1e6 - first_ms).clip(min=0)
    parts_ms = []
    for first, later in zip(first_ms.tolist(), later_ms.tolist(), strict=True):
        before, (delivery, *after) = (list(zip(PARTS, ms, strict=True)) for ms in (first, later))
        parts_ms.append([(part, ms) for part, ms in (*before, *after, delivery) if ms])
    note = "Each bar runs from the request's arrival: the parts before its first token, and then those after."
    return request_table("slowest", requests.requests, parts_ms, note)


def _tail_table(requests: Requests) -> Table:
    rows, every = [], []
    for tail in requests.tails:
        slowest = "slowest" if tail.requests == 1 else f"slowest {tail.requests:,}"
        for who, ms, parts_ms in (
            ("median", tail.median_ms, tail.median_parts_ms),
            (slowest, tail.slowest_ms, tail.slowest_parts_ms),
        ):
            bars = _stacked(parts_ms.items(), max(tail.slowest_ms, tail.median_ms))
            rows.append([Cell(f"{_MEASURES[tail.measure]}, {who}"), duration(ms), bars])
            every.append(parts_ms)
    title = "The slowest against the median"
    return Table("tails", title, ["Requests", "Time", "Spent on"], rows, legend=_legend(every))


def _stacked(parts_ms: Iterable[tuple[str, float]], full_ms: float) -> Cell:
    return Cell(
        bars=[
            Bar(ms / full_ms, _COLOURS[part], f"{_words(part)}: {in_units(ms)}")
            for part, ms in parts_ms
            if ms > 0 and full_ms
        ]
    )


def _legend(parts_ms: Iterable[Mapping[str, float]]) -> dict[str, str]:
    used = {part for own in parts_ms for part, ms in own.items() if ms}
    return {_words(part): _COLOURS[part] for part in PARTS if part in used}


def _words(part: str) -> str:
    return part.replace("_", " ")


def _distribution(id: str, title: str, times_ns: Column) -> Chart:
    """The share of requests that took no longer, which needs no choice of bins and keeps the slowest."""
    times_ms = np.sort(times_ns[times_ns > 0]) / 1e6
    if not (count := len(times_ms)):
        return Chart(id, title, [], {})
    from_top = np.geomspace(1, count, _MOST_POINTS).astype(int)
    rows = np.unique(np.r_[np.linspace(0, count - 1, _MOST_POINTS).astype(int), count - from_top])
    x, y = times_ms[rows].round(4).tolist(), (100 * (rows + 1) / count).round(4).tolist()
    line = {
        "mode": "lines+markers",
        "line": {"shape": "hv", "color": "ink", "width": 1.5},
        "marker": {"size": 3},
        "x": x,
        "y": y,
        "hovertext": [f"{share:.5g}% took at most {in_units(ms)}" for ms, share in zip(x, y, strict=True)],
    }
    layout = {
        "xaxis": {"type": "log"} if x[-1] > 20 * x[0] else {"rangemode": "tozero"},
        "yaxis": axis("requests that took no longer", ticksuffix="%", rangemode="tozero"),
    }
    return Chart(id, title, [line], layout, is_half=True, duration_axes=("xaxis",))
