"""Steps over time, with the stalls above them, and against their size."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpuprof_auto.outside.evidence.steps import DECODE, Steps, medians_by, quantiles_by
from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.page.blocks import (
    Cell,
    Chart,
    Link,
    Place,
    Section,
    Table,
    bar,
    duration,
    in_units,
    number,
    percent,
    shares_table,
)
from gpuprof_auto.outside.page.plots import as_label, axis, local_time, rows_axis, unix_ms_of
from gpuprof_auto.outside.page.work import limit_table
from gpuprof_auto.outside.report.build import Report, Series
from gpuprof_auto.outside.report.finding import Moment
from gpuprof_auto.outside.report.stages import share_of_stage
from gpuprof_auto.outside.report.work import one_step_of
from gpuprof_auto.outside.stalls.answer import Stall, name_of_cause
from gpuprof_auto.outside.traces.columns import Column, groups
from gpuprof_auto.outside.words import capitalized
from gpuprof_auto.settings.windows import STAGES

_FEWEST_STEPS = 8  # for a chart
_MOST_STEPS, _SLICES = 4000, 500
_MOST_MOMENTS, _AROUND_A_MOMENT = 12, 50
_MOST_MARKERS = 60  # of each cause
_MOST_SIZES = 200
_LANE_PX, _STEPS_PX, _AXIS_PX = 22, 270, 50


def step_section(report: Report, series: Series) -> Section:
    blocks: list[Table | Chart] = [_stage_table(report)]
    if _has_charts(series):
        steps = Steps.join([leader.steps for leader in series.leaders])
        blocks += [_over_time(report, series, steps), *_against_size(steps[~steps.is_captured])]
        blocks.append(_graph_table(steps[(steps.stage == DECODE) & steps.is_undisturbed]))
    blocks += [limit_table(limit) for limit in report.limits if limit.stage not in report.work]
    return Section("steps", "Steps", blocks)


def host_section(report: Report) -> Section:
    tables = []
    for name, stage in report.stages.items():
        times_ms, title = stage.host_ms_per_step, f"In {one_step_of(name)}"
        table = shares_table(f"spans-{name}", title, "Span", times_ms, name, sum(times_ms.values()))
        tables.append(
            replace(table, note="Means, without the spans inside each, but with any wait for a GPU.")
        )
    return Section("host", "Host time", tables)


def link_to(moment: Moment, series: Series) -> Link | None:
    """None unless the chart of steps has that moment."""
    if not _has_charts(series):
        return None
    if not _has_clock(series):
        return None if moment.step is None else Link("#step-times", (moment.step - 0.5, moment.step + 0.5))
    if moment.time is None:
        return None
    first_ns = min((one.zero_unix_ns or 0) + int(one.steps.began_ns[0]) for one in series.leaders)
    start_ms = unix_ms_of(moment.time)
    end_ms = start_ms + moment.duration_ms
    return (
        Link("#step-times", (local_time(start_ms), local_time(end_ms)))
        if end_ms >= first_ns / 1e6 - 1
        else None
    )


def _has_charts(series: Series) -> bool:
    return sum(len(leader.steps) for leader in series.leaders) >= _FEWEST_STEPS


def _has_clock(series: Series) -> bool:
    return all(leader.zero_unix_ns is not None for leader in series.leaders)


def _stage_table(report: Report) -> Table:
    rows = []
    for name, stage in report.stages.items():
        sizes, share = stage.batch_size, share_of_stage(report.stages, name)
        spread = f" ({sizes.least:,} to {sizes.most:,})" if sizes and sizes.least < sizes.most else ""
        rows.append(
            [
                Cell(name, aside="under a profiler" if stage.profiled else None),
                number(stage.steps),
                duration(stage.p50_ms),
                duration(stage.p99_ms if stage.steps > 1 else None),
                number(stage.tokens_per_s),
                Cell(f"{sizes.p50:,}{spread}", sizes.p50) if sizes else Cell(),
                percent(stage.acceptance_rate),
                *([percent(share), bar(share, name)] if len(report.stages) > 1 else [Cell(), Cell()]),
            ]
        )
    headers = ["Stage", "Steps", "Median", "p99", "Tokens/s", "Batch", "Drafts accepted", "Share of time", ""]
    return Table("stages", "Stages", headers, rows)


def _over_time(report: Report, series: Series, steps: Steps) -> Chart:
    has_clock, x = _has_clock(series), steps.number.astype(float)
    if has_clock:
        x = np.concatenate([(one.steps.began_ns + (one.zero_unix_ns or 0)) / 1e6 for one in series.leaders])

    def x_of(stall: Stall) -> float:
        return unix_ms_of(stall.time) if has_clock and stall.time else stall.step

    def places(values: list[float]) -> list[Place]:
        return [local_time(value) if has_clock else value for value in values]

    own = [s for s in report.stalls if s.waited_for is None and (s.time or not has_clock)]
    own.sort(key=lambda stall: stall.expected_ms - stall.duration_ms)
    lanes = [alike[:_MOST_MARKERS] for alike in group_by(own, lambda stall: stall.cause)]
    drawn = _steps_to_draw(steps, x, [x_of(s) for s in [*own[:_MOST_MOMENTS], *(lane[0] for lane in lanes)]])
    data = [
        _dots(steps[rows], STAGES[code], places(x[rows].tolist()))
        for code, rows in groups(steps.stage[drawn], drawn)
    ]
    legend = {trace["name"]: trace["name"] for trace in data}
    data += [_markers(lane, row, places([x_of(s) for s in lane])) for row, lane in enumerate(lanes)]
    plot_px = _STEPS_PX + _LANE_PX * len(lanes)
    layout = {
        "height": plot_px + _AXIS_PX,
        "xaxis": {"type": "date"} if has_clock else axis("step", tickformat=",~f"),
        "yaxis": axis("time of a step", type="log", domain=[0, (_STEPS_PX - (12 if lanes else 0)) / plot_px]),
    }
    if lanes:
        names = [name_of_cause(lane[0].cause) for lane in lanes]
        layout["yaxis2"] = rows_axis(names, domain=[_STEPS_PX / plot_px, 1], showgrid=True)
        legend["stall, larger if longer"] = "lost"
    note = " ".join(_notes(report, len(steps), len(drawn), lanes))
    least_span = 2 * _AROUND_A_MOMENT * (float(np.median(steps.cycle_ns)) / 1e6 if has_clock else 1)
    return Chart("step-times", "Steps over time", data, layout, note, legend, least_span=least_span)


def _steps_to_draw(steps: Steps, x: Column, moments: list[float]) -> Column:
    """Real steps, never averages, so that each can be named and no extreme is lost."""
    every = np.arange(len(steps))
    if len(steps) <= _MOST_STEPS:
        return every
    kept, slices = [], ((x - x.min()) / max(np.ptp(x), 1) * (_SLICES - 1)).astype(np.int16)
    for _, rows in groups(steps.stage.astype(np.int16) * _SLICES + slices, every):
        ends = [0, len(rows) // 2, len(rows) - 1]
        kept.append(rows[np.argpartition(steps.time_ns[rows], ends)[ends]])
    order = np.argsort(x, kind="stable")
    for at in np.searchsorted(x[order], moments):
        kept.append(order[max(at - _AROUND_A_MOMENT, 0) : at + _AROUND_A_MOMENT])
    return np.unique(np.concatenate(kept))


def _dots(steps: Steps, stage: str, x: list[Place]) -> dict[str, Any]:
    times_ms = (steps.time_ns / 1e6).round(4).tolist()
    texts = [
        f"{stage} step {step:,}: {in_units(ms)}"
        + (f", batch of {size:,}" if size > 0 else "")
        + (", profiled" if is_captured else "")
        for step, ms, size, is_captured in zip(
            steps.number.tolist(),
            times_ms,
            steps.batch_size.tolist(),
            steps.is_captured.tolist(),
            strict=True,
        )
    ]
    marker = {"color": stage, "size": 5 if len(steps) > 200 else 6, "opacity": 0.75}
    return {"name": stage, "mode": "markers", "marker": marker, "x": x, "y": times_ms, "hovertext": texts}


def _markers(stalls: list[Stall], row: int, x: list[Place]) -> dict[str, Any]:
    sizes = np.interp(np.log10([max(stall.duration_ms, 1) for stall in stalls]), [1, 4], [6, 18])
    return {
        "name": "stalls",
        "mode": "markers",
        "yaxis": "y2",
        "marker": {
            "symbol": "triangle-down",
            "size": sizes.round().tolist(),
            "color": "lost",
            "line": {"width": 0},
        },
        "x": x,
        "y": [row] * len(stalls),
        "hovertext": [
            f"{as_label(capitalized(stall.detail))}<br>step {stall.step:,}, rank {stall.rank}:"
            f" {in_units(stall.duration_ms)}, against {in_units(stall.expected_ms)} expected"
            for stall in stalls
        ],
    }


def _notes(report: Report, steps: int, drawn: int, lanes: list[list[Stall]]) -> Iterator[str]:
    if drawn < steps:
        yield (
            f"{drawn:,} of {steps:,} steps are drawn: the fastest, median and slowest of each stretch, and"
            " those around the longest stalls."
        )
    listed = Counter(stall.cause for stall in report.stalls if stall.waited_for is None)
    if cut := [name_of_cause(lane[0].cause) for lane in lanes if listed[lane[0].cause] > len(lane)]:
        yield f"Shorter stalls are left out: for {', '.join(cut)}, the {_MOST_MARKERS} longest are marked."
    if any(stall.waited_for is not None for stall in report.stalls):
        yield "A rank that only waited for another has no marker."
    if report.conditions:
        yield "What delays steps all through the run is not marked."


def _against_size(steps: Steps) -> Iterator[Chart]:
    for code, rows in groups(steps.stage, np.arange(len(steps))):
        stage, own = STAGES[code], steps[rows]
        noun, sizes = ("batch size", own.batch_size) if code == DECODE else ("tokens", own.tokens)
        sizes, times_ms = sizes[sizes > 0], own.time_ns[sizes > 0] / 1e6
        if len(sizes) < _FEWEST_STEPS or sizes.min() == sizes.max():
            continue
        bins = sizes // (sizes.max() // _MOST_SIZES + 1)
        middles = medians_by(bins, sizes)[1].tolist()
        data = [
            {
                "mode": "lines+markers",
                "line": {"color": stage, "dash": dash, "width": 1.5},
                "marker": {"size": 4},
                "x": middles,
                "y": (ms := quantiles_by(bins, times_ms, share).round(4).tolist()),
                "hovertext": [
                    f"{name} at {size:,.0f}: {in_units(y)}" for size, y in zip(middles, ms, strict=True)
                ],
            }
            for name, share, dash in (("median", 0.5, "solid"), ("p99", 0.99, "dot"))
        ]
        layout = {"xaxis": axis(noun, rangemode="tozero"), "yaxis": {"rangemode": "tozero"}}
        title, note = (
            f"{stage.capitalize()} time by {noun}",
            "The line is the median, and the dotted one p99.",
        )
        yield Chart(f"sizes-{stage}", title, data, layout, note, is_half=True)


def _graph_table(decodes: Steps) -> Table:
    both = {"in a graph": decodes[decodes.graph_replays > 0], "outside": decodes[decodes.graph_replays == 0]}
    times_ms = {name: float(np.median(own.time_ns)) / 1e6 for name, own in both.items() if len(own)}
    rows = [
        [
            Cell(name),
            number(len(both[name])),
            number(int(np.median(both[name].batch_size))),
            duration(ms),
            bar(ms / (max(times_ms.values()) or 1), "decode"),
        ]
        for name, ms in times_ms.items()
    ]
    headers = ["Decode", "Steps", "Median batch", "Median", ""]
    return Table("graphs", "In and out of CUDA graphs", headers, rows if len(rows) > 1 else [], is_half=True)
