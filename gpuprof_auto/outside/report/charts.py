"""Plotly figures, as plain data. None holds more than a few thousand points, however long the run was."""

import html
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.activity import Activity
from gpuprof_auto.outside.evidence.steps import Steps, medians_by, quantiles_by
from gpuprof_auto.outside.history.answer import percentiles_of
from gpuprof_auto.outside.history.summary import Histogram, StallSums, Summary
from gpuprof_auto.outside.period import MINUTE_NS
from gpuprof_auto.outside.report.build import Report, Series
from gpuprof_auto.outside.report.heat import HeatMap
from gpuprof_auto.outside.requests.answer import Requests
from gpuprof_auto.outside.requests.parts import PARTS
from gpuprof_auto.outside.requests.served import Served, between_tokens_ns, first_token_ns
from gpuprof_auto.outside.traces.columns import Column, groups
from gpuprof_auto.outside.words import as_time
from gpuprof_auto.settings.windows import STAGES

_MOST_POINTS = 1500  # of one stage
_MOST_SIZES = 200
_MOST_SPANS = 8
_COLOURS = dict(zip(STAGES, ("#d98a1f", "#2563b0", "#2f9e77", "#7a7f8a"), strict=True))
_CAUSE_COLOURS = {
    "gc": "#d6409f",
    "compile": "#0e9aa7",
    "cpu_starved": "#c0392b",
    "waiting": "#7c4dcc",
    "prefill": _COLOURS["prefill"],
    "capture": _COLOURS["other"],
}
_PART_COLOURS = {
    "front_end": "#0e9aa7",
    "queued": "#a7adb8",
    "prefill": _COLOURS["prefill"],
    "decode": _COLOURS["decode"],
    "other_prefills": "#f0cf9a",
    "preempted": "#7c4dcc",
    "stalled": "#c0392b",
}


class Chart(NamedTuple):
    title: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]


def draw_charts(report: Report, series: Series) -> Iterator[Chart]:
    if series.summaries:
        yield from _whole_life(report, series.summaries)
    if report.requests and series.served:
        yield _waterfall(report.requests, series.served)
        yield _distribution("Time to the first token", first_token_ns(series.served.lives))
        yield _distribution(
            "Time between tokens, each request's mean", between_tokens_ns(series.served.lives)
        )
    if series.leaders:
        steps = Steps.join([leader.steps for leader in series.leaders])
        yield _over_time(report, series.leaders, steps)
        yield _against_batch(steps[~steps.is_captured])
        yield _time_per_stage(report)
    if len(series.heat.ranks) > 1:
        yield _ranks(series.heat)


def _whole_life(report: Report, summaries: list[Summary]) -> Iterator[Chart]:
    """A point for each summary."""

    def line(name: str, colour: str, values: Sequence[float | None], dash: str = "solid") -> dict[str, Any]:
        style = {"line": {"color": colour, "dash": dash, "width": 1.5}, "marker": {"size": 3}}
        return {"name": name, "mode": "lines+markers", "x": times, "y": values, **style}

    def both(name: str, colour: str, histograms: list[Histogram]) -> list[dict[str, Any]]:
        times_ms = [percentiles_of(histogram) for histogram in histograms]
        p50, p99 = [ms.p50 for ms in times_ms], [ms.p99 for ms in times_ms]
        return [line(f"{name} p50", colour, p50), line(f"{name} p99", colour, p99, "dot")] if any(p50) else []

    times = [as_time(summary.since_ns)[:19] for summary in summaries]
    moments = [hang.started.astimezone().isoformat() for hang in report.hangs][-_MOST_SIZES:]
    marks = [(moment, "hang") for moment in moments]
    marks += [(report.lasting_change.since, "lasting change")] if report.lasting_change else []
    layout = {
        "xaxis": {"type": "date"},
        "shapes": [
            {
                "type": "line",
                "x0": at[:19],
                "x1": at[:19],
                "yref": "paper",
                "y0": 0,
                "y1": 1,
                "label": {"text": name},
            }
            | {"line": {"width": 1, "dash": "dash"}}
            for at, name in marks
        ],
    }
    in_ms = layout | {"yaxis": _axis("ms", type="log", tickformat=",~r")}
    steps = [
        both(
            stage,
            _COLOURS[stage],
            [one.stages[stage].histogram if stage in one.stages else {} for one in summaries],
        )
        for stage in STAGES
    ]
    yield Chart("The whole period: step time", [one for lines in steps for one in lines], in_ms)
    first_token = both("first token", _COLOURS["prefill"], [one.requests.first_token for one in summaries])
    between = both("between tokens", _COLOURS["decode"], [one.requests.between_tokens for one in summaries])
    yield Chart("The whole period: requests", first_token + between, in_ms)
    stalls = [
        line(
            cause.replace("_", " "),
            _colour_of(cause),
            [
                round(
                    100 * s.stalls.get(cause, StallSums()).lost_ns / max(s.until_ns - s.since_ns, MINUTE_NS),
                    3,
                )
                for s in summaries
            ],
        )
        for cause in dict.fromkeys(cause for summary in summaries for cause in summary.stalls)
    ]
    yield Chart(
        "The whole period: time lost to stalls", stalls, layout | {"yaxis": _axis("%", rangemode="tozero")}
    )


def _waterfall(requests: Requests, served: Served) -> Chart:
    """Each from its own arrival: the parts before its first token, and then those after."""
    rows = np.argsort(-served.lives.total_ns, kind="stable")[: len(requests.requests)]
    first_ms = served.first_parts_ns[:, rows] / 1e6
    later_ms = (served.parts_ns[:, rows] / 1e6 - first_ms).clip(min=0)
    places, ids = list(range(len(rows))), [_as_text(request.id) for request in requests.requests]
    data: list[dict[str, Any]] = []
    for when, parts_ms in (("before", first_ms), ("after", later_ms)):
        order = PARTS if when == "before" else (*PARTS[1:], PARTS[0])
        for part in (part for part in order if parts_ms[PARTS.index(part)].any()):
            name = part.replace("_", " ")
            data.append(
                {
                    "type": "bar",
                    "orientation": "h",
                    "name": name,
                    "legendgroup": name,
                    "showlegend": all(bar["name"] != name for bar in data),
                    "marker": {"color": _PART_COLOURS[part]},
                    "x": parts_ms[PARTS.index(part)].round(3).tolist(),
                    "y": places,
                    "hovertemplate": f"{name}, {when} the first token: %{{x:,.1f}} ms<extra></extra>",
                }
            )
    y_axis = {"tickvals": places, "ticktext": ids, "autorange": "reversed", "automargin": True}
    layout: dict[str, Any] = {"barmode": "stack", "xaxis": _axis("ms since it arrived"), "yaxis": y_axis}
    layout |= {"height": 120 + 18 * len(rows), "legend": {"traceorder": "normal"}}
    return Chart("The slowest requests", data, layout)


def _distribution(title: str, times_ns: Column) -> Chart:
    """The share of requests that took no longer, which needs no choice of bins and keeps the slowest."""
    times_ms = np.sort(times_ns[times_ns > 0]) / 1e6
    from_top = np.geomspace(1, max(len(times_ms), 1), _MOST_SIZES).astype(int)
    rows = np.unique(
        np.r_[np.linspace(0, len(times_ms) - 1, _MOST_SIZES).astype(int), len(times_ms) - from_top]
    )
    rows = rows[: len(times_ms)]
    line = {
        "name": "requests",
        "mode": "lines+markers",
        "line": {"shape": "hv", "color": _COLOURS["decode"]},
        "marker": {"size": 4},
        "x": times_ms[rows].round(3).tolist(),
        "y": (100 * (rows + 1) / max(len(times_ms), 1)).round(4).tolist(),
        "hovertemplate": "%{y:.4~g}% took at most %{x:,.1f} ms<extra></extra>",
    }
    layout = {"xaxis": _axis("ms", rangemode="tozero"), "yaxis": _axis("% of requests", rangemode="tozero")}
    return Chart(title, [line] if len(times_ms) else [], layout | {"showlegend": False})


def _over_time(report: Report, leaders: list[Activity], steps: Steps) -> Chart:
    has_clock = all(leader.zero_unix_ns is not None for leader in leaders)
    x = steps.number.astype(float)
    if has_clock:
        x = np.concatenate([(leader.steps.start_ns + (leader.zero_unix_ns or 0)) / 1e6 for leader in leaders])
    zone = datetime.fromtimestamp(x[0] / 1e3).astimezone().utcoffset()
    local_ms = zone.total_seconds() * 1e3 if zone and has_clock else 0  # Plotly knows no time zones
    data = []
    for code, rows in groups(steps.stage, np.arange(len(steps))):
        stage, time_ms = STAGES[code], steps.time_ns[rows] / 1e6
        if len(rows) <= _MOST_POINTS:
            data.append(_points(stage, stage, x[rows] + local_ms, time_ms))
            continue
        bins = ((x[rows] - x.min()) / max(np.ptp(x), 1) * _MOST_POINTS).astype(int)
        middles = medians_by(bins, x[rows])[1] + local_ms
        data.append(_points(f"{stage}, median", stage, middles, quantiles_by(bins, time_ms, 0.5)))
        data.append(_points(f"{stage}, slowest", stage, middles, quantiles_by(bins, time_ms, 1), opacity=0.3))
    stalls = [stall for stall in report.stalls if stall.waited_for is None and (stall.time or not has_clock)]
    for cause in dict.fromkeys(stall.cause for stall in stalls):
        alike = [stall for stall in stalls if stall.cause == cause]
        data.append(
            {
                "name": f"stall: {cause}",
                "mode": "markers",
                "marker": {"symbol": "x-thin", "size": 9, "line": {"width": 2, "color": _colour_of(cause)}},
                "x": [stall.time[:23] if stall.time and has_clock else stall.step for stall in alike],
                "y": [stall.duration_ms for stall in alike],
                "text": [_as_text(stall.describe()) for stall in alike],
                "hoverinfo": "text",
            }
        )
    x_axis = {"type": "date"} if has_clock else _axis("step")
    return Chart(
        "Step latency over time",
        data,
        {"xaxis": x_axis, "yaxis": _axis("ms", type="log", dtick="D2", tickformat=",~r")},
    )


def _against_batch(steps: Steps) -> Chart:
    data, sized = [], steps[steps.batch_size > 0]
    for code, rows in groups(sized.stage, np.arange(len(sized))):
        stage, size, time_ms = STAGES[code], sized.batch_size[rows], sized.time_ns[rows] / 1e6
        bins = size // (size.max() // _MOST_SIZES + 1)
        for name, share, dash in (("p50", 0.5, "solid"), ("p99", 0.99, "dot")):
            line = _points(
                f"{stage} {name}", stage, medians_by(bins, size)[1], quantiles_by(bins, time_ms, share)
            )
            data.append(line | {"mode": "lines+markers", "line": {"dash": dash, "width": 1.5}})
    layout = {"xaxis": _axis("batch size", rangemode="tozero"), "yaxis": _axis("ms", rangemode="tozero")}
    return Chart("Latency against batch size", data, layout)


def _time_per_stage(report: Report) -> Chart:
    seconds: dict[str, dict[str, float]] = {}
    for name, stage in report.stages.items():
        for place, (span, ms) in enumerate(stage.host_ms_per_step.items()):
            by_stage = seconds.setdefault(span if place < _MOST_SPANS else "(other spans)", {})
            by_stage[name] = by_stage.get(name, 0) + ms * stage.steps / 1e3
    data = [
        {"type": "bar", "name": _as_text(span), "x": list(by_stage), "y": list(by_stage.values())}
        for span, by_stage in seconds.items()
    ]
    return Chart("Time per stage, by span", data, {"barmode": "stack", "yaxis": _axis("seconds on the host")})


def _ranks(heat: HeatMap) -> Chart:
    steps, percent = heat.percent_over_median()
    cells = {
        "type": "heatmap",
        "x": steps,
        "y": [_as_text(rank.name) for rank in heat.ranks],
        "z": np.where(np.isnan(percent), np.array(None), percent.round(1)).tolist(),
        "zmin": -25,
        "zmax": 25,
        "colorscale": [[0, "#2563b0"], [0.5, "#f4f4f2"], [1, "#c0392b"]],
        "colorbar": {"ticksuffix": "%"},
    }
    layout = {"xaxis": _axis("step"), "yaxis": {"autorange": "reversed", "automargin": True}}
    return Chart("Each rank's own time, against the median rank's", [cells], layout)


def _points(name: str, stage: str, x: Column, y: Column, opacity: float = 0.8) -> dict[str, Any]:
    marker = {"color": _COLOURS[stage], "size": 5, "opacity": opacity}
    return {"name": name, "mode": "markers", "marker": marker, "x": x.tolist(), "y": y.round(3).tolist()}


def _as_text(name: str) -> str:
    """Plotly reads some tags in its labels, and does not decode quotes."""
    return html.escape(name, quote=False)


def _colour_of(cause: str) -> str:
    return _CAUSE_COLOURS.get(cause, "#111")


def _axis(title: str, **more: str) -> dict[str, Any]:
    return {"title": {"text": title}, **more}
