"""The whole period of a long run, with a point for each summary."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpuprof_auto.outside.history.answer import History, percentiles_of
from gpuprof_auto.outside.history.summary import Histogram, StallSums, Summary
from gpuprof_auto.outside.page.blocks import (
    Cell,
    Chart,
    Link,
    Section,
    Table,
    bar,
    duration,
    in_units,
    number,
)
from gpuprof_auto.outside.page.plots import (
    MOST_ROWS,
    heat_of_losses,
    height_of_rows,
    local_time,
    rows_axis,
    unix_ms_of,
)
from gpuprof_auto.outside.page.requests import request_table
from gpuprof_auto.outside.page.stalls import stall_table
from gpuprof_auto.outside.period import MINUTE_NS
from gpuprof_auto.outside.report.build import Report
from gpuprof_auto.outside.report.finding import Moment
from gpuprof_auto.outside.stalls.answer import name_of_cause
from gpuprof_auto.outside.words import capitalized, counted
from gpuprof_auto.settings.windows import STAGES

_MOST_HANGS = 200
_SUMMARIES_AROUND_A_MOMENT = 16
_FULL_SHARE = 0.3
_PERCENTILES = "The line is the median, and the dotted one p99."


def history_section(report: Report, summaries: list[Summary]) -> Section:
    charts = _Charts(report, summaries)
    blocks: list[Table | Chart] = [charts.steps(), *charts.requests(), charts.stalls(), charts.lateness()]
    if report.history:
        blocks += _tables(report.history)
    return Section(
        "history", "The whole period", blocks, ["From summaries, whose percentiles are good to 7%."]
    )


def link_to(moment: Moment, chart: str = "stalls") -> Link | None:
    if moment.time is None:
        return None
    start_ms = unix_ms_of(moment.time)
    return Link(f"#history-{chart}", (local_time(start_ms), local_time(start_ms + moment.duration_ms)))


class _Charts:
    def __init__(self, report: Report, summaries: list[Summary]) -> None:
        self._summaries = summaries
        self._times = [local_time((one.since_ns + one.until_ns) / 2e6) for one in summaries]
        self._least_span = _SUMMARIES_AROUND_A_MOMENT * max(_length_ns(one) for one in summaries) / 1e6
        marks = [(hang.started.timestamp() * 1e3, "hang", "lost") for hang in report.hangs[-_MOST_HANGS:]]
        if report.lasting_change:
            marks.append((unix_ms_of(report.lasting_change.since), "lasting change", "ink"))
        self._shapes = [_mark(local_time(ms), name, colour) for ms, name, colour in marks]

    def steps(self) -> Chart:
        stages = [stage for stage in STAGES if any(stage in one.stages for one in self._summaries)]
        data = []
        for stage in stages:
            own = [one.stages[stage].histogram if stage in one.stages else {} for one in self._summaries]
            data += self._lines(stage, stage, own)
        return self._of_times("steps", "Step time", data, {stage: stage for stage in stages})

    def requests(self) -> Iterator[Chart]:
        first = self._lines("first token", "ink", [one.requests.first_token for one in self._summaries])
        yield self._of_times("first-token", "Time to the first token", first, {})
        later = self._lines("between tokens", "ink", [one.requests.between_tokens for one in self._summaries])
        yield self._of_times("between-tokens", "Time between tokens", later, {})

    def stalls(self) -> Chart:
        shares = {
            name_of_cause(cause): [
                round(one.stalls.get(cause, StallSums()).lost_ns / _length_ns(one), 5)
                for one in self._summaries
            ]
            for cause in dict.fromkeys(cause for one in self._summaries for cause in one.stalls)
        }
        most = max([0.001, *map(max, shares.values())])
        return self._of_losses("stalls", "Time lost to stalls", shares, min(most, _FULL_SHARE))

    def lateness(self) -> Chart:
        shares = {
            name: [
                round(own.late_ns / max(own.compared_ns, 1), 3) if (own := one.lateness.get(name)) else None
                for one in self._summaries
            ]
            for name in dict.fromkeys(name for one in self._summaries for name in one.lateness)
        }
        latest = sorted(shares, key=lambda name: -sum(filter(None, shares[name])))[:MOST_ROWS]
        shown = {name: own for name, own in shares.items() if name in latest}
        note = f"The {len(shown)} latest of {len(shares):,} ranks." if len(shown) < len(shares) else ""
        return replace(self._of_losses("lateness", "Who was waited for", shown, _FULL_SHARE), note=note)

    def _lines(self, name: str, colour: str, histograms: list[Histogram]) -> list[dict[str, Any]]:
        both = [percentiles_of(histogram) for histogram in histograms]
        lines = (("median", "solid", [ms.p50 for ms in both]), ("p99", "dot", [ms.p99 for ms in both]))
        return [
            {
                "name": f"{name}, {which}",
                "mode": "lines+markers",
                "line": {"color": colour, "dash": dash, "width": 1.5},
                "marker": {"size": 3},
                "x": self._times,
                "y": times_ms,
                "hovertext": [f"{name}, {which}: {in_units(ms or 0)}" for ms in times_ms],
                "hoverinfo": "x+text",
            }
            for which, dash, times_ms in lines
            if any(times_ms)
        ]

    def _of_times(self, id: str, title: str, data: list[dict[str, Any]], legend: dict[str, str]) -> Chart:
        times_ms = [ms for line in data for ms in line["y"] if ms] or [1]
        scale = {"type": "log"} if max(times_ms) > 10 * min(times_ms) else {"rangemode": "tozero"}
        layout = {"xaxis": {"type": "date"}, "yaxis": scale, "shapes": self._shapes}
        return Chart(
            f"history-{id}",
            title,
            data,
            layout,
            _PERCENTILES,
            legend,
            not legend,
            least_span=self._least_span,
        )

    def _of_losses(
        self, id: str, title: str, shares: Mapping[str, Sequence[float | None]], most: float
    ) -> Chart:
        # Plotly widens each cell up to its neighbour, so a time without a summary needs an empty one.
        ends_s = [(round(one.since_ns / 1e9), round(one.until_ns / 1e9)) for one in self._summaries]
        edges_s = sorted({second for both in ends_s for second in both})
        column_of = {since_s: index for index, (since_s, until_s) in enumerate(ends_s) if since_s < until_s}
        rows = [
            [row[column_of[s]] if s in column_of else None for s in edges_s[:-1]] for row in shares.values()
        ]
        data = [heat_of_losses([local_time(s * 1e3) for s in edges_s], rows, most)] if shares else []
        layout = {
            "height": height_of_rows(len(shares)),
            "xaxis": {"type": "date", "showgrid": False},
            "yaxis": rows_axis(list(shares)),
        }
        return Chart(f"history-{id}", title, data, layout, duration_axes=(), least_span=self._least_span)


def _length_ns(summary: Summary) -> int:
    return max(summary.until_ns - summary.since_ns, MINUTE_NS)


def _mark(time: str, name: str, colour: str) -> dict[str, Any]:
    return {
        "type": "line",
        "x0": time,
        "x1": time,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "label": {
            "text": name,
            "textangle": 0,
            "textposition": "start",
            "xanchor": "left",
            "yanchor": "bottom",
        },
        "line": {"width": 1, "dash": "dash", "color": colour},
    }


def _tables(history: History) -> Iterator[Table]:
    stages = [
        [Cell(name), number(one.steps), duration(one.p50_ms), duration(one.p99_ms), number(one.tokens_per_s)]
        for name, one in history.stages.items()
    ]
    yield Table(
        "history-stages", "Stages", ["Stage", "Steps", "Median", "p99", "Tokens/s"], stages, is_half=True
    )
    most_ms = max((group.lost_ms for group in history.stall_groups), default=0) or 1
    causes = [
        [
            Cell(capitalized(name_of_cause(group.cause))),
            number(group.count),
            duration(group.lost_ms),
            bar(group.lost_ms / most_ms, "lost"),
        ]
        for group in history.stall_groups
    ]
    yield Table("history-causes", "Stalls by cause", ["Cause", "Stalls", "Lost", ""], causes, is_half=True)
    yield stall_table("history-longest", history.stalls, link_to)
    slowest = history.requests.requests
    parts_ms = [list(request.parts_ms.items()) for request in slowest]
    yield request_table(
        "history-slowest", slowest, parts_ms, f"Of {counted(history.requests.count, 'request')}."
    )
