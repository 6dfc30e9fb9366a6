"""Who is waited for. Both pictures show the figures by which the verdict was reached, and no others."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.page.blocks import (
    Cell,
    Chart,
    Link,
    Section,
    Table,
    bar,
    duration,
    in_units,
    percent,
)
from gpuprof_auto.outside.page.plots import (
    MOST_ROWS,
    as_label,
    axis,
    heat_of_losses,
    height_of_rows,
    rows_axis,
)
from gpuprof_auto.outside.ranks.assessments import Excess
from gpuprof_auto.outside.ranks.verdict import NOT_ENOUGH_EVIDENCE, RankVerdict, Verdict
from gpuprof_auto.outside.report.build import Series
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.traces.columns import Column

_MOST_COLUMNS, _FEWEST_COLUMNS, _LEAST_STEPS_IN_A_COLUMN = 120, 16, 8
_FULL_SHARE = 0.3
_EXTREME_STEPS, _MOST_EXTREMES = 5, 20  # a wait as long as so many usual steps is marked
_CAUSES = {"device": "its GPU", "host": "its host", "load": "its load"}


def rank_section(verdict: Verdict, series: Series) -> Section:
    blocks: list[Table | Chart] = [_lateness(series.excesses, verdict)] if series.excesses else []
    return Section("ranks", "Ranks", [*blocks, _suspects(verdict, series)], verdict.lines())


def link_to_slowest(verdict: Verdict, series: Series) -> Link:
    worst = verdict.ranks[0]
    excess = next((own for rank, own in series.excesses.items() if _is_of(rank, worst)), None)
    step = (
        int(excess.numbers[excess.late_ns.argmax()])
        if excess and worst.pattern == "rare"
        else worst.since_step
    )
    return Link("#lateness", None if step is None else (step - 0.5, step + 0.5))


def _is_of(rank: JobRank, entry: RankVerdict) -> bool:
    is_same_place = (rank.number, str(rank.place)) == (entry.rank, entry.path)
    return is_same_place and (not rank.is_named or rank.label == entry.label)


def _suspects(verdict: Verdict, series: Series) -> Table:
    ranks, communication_ms = series.sources.ranks, _communication_ms(series)
    most = max(_FULL_SHARE, *(entry.excess_share for entry in verdict.ranks))
    has_many_hosts = len({entry.host for entry in verdict.ranks}) > 1
    rows = []
    for entry in verdict.ranks:
        rank = next(one for one in ranks if _is_of(one, entry))
        rows.append(
            [
                Cell(rank.name, aside=entry.host if has_many_hosts else None, more=entry.evidence),
                Cell(f"slow: {_CAUSES.get(entry.cause or '', 'cause unknown')}" if entry.slow else ""),
                duration(entry.cost_ms_per_step or None),
                duration(communication_ms.get(rank)),
                percent(entry.excess_share),
                bar(max(entry.excess_share, 0) / most, "lost" if entry.slow else "other"),
            ]
        )
    headers = ["Rank", "Verdict", "Cost a step", "In collectives, a step", "Behind its peers", ""]
    note = "A rank that the others wait for spends least time in collectives." if communication_ms else ""
    return Table("suspects", "Ranks, the most suspect first", headers, rows, note)


def _communication_ms(series: Series) -> dict[JobRank, float]:
    found = {}
    for own in group_by(series.traces, lambda trace: trace.rank):
        times_ns = np.concatenate([[], *(t.gpu.communication_ns for t in own if t.gpu and t.has_steps)])
        if times_ns.any():
            found[own[0].rank] = float(times_ns.mean()) / 1e6
    return found


def _lateness(excesses: Mapping[JobRank, Excess], verdict: Verdict) -> Chart:
    suspects = (rank for entry in verdict.ranks for rank in excesses if _is_of(rank, entry))
    ranks = sorted(islice(suspects, MOST_ROWS), key=lambda rank: rank.order)
    numbers = np.unique(np.concatenate([excesses[rank].numbers for rank in ranks]))
    count = int(np.clip(len(numbers) // _LEAST_STEPS_IN_A_COLUMN, _FEWEST_COLUMNS, _MOST_COLUMNS))
    firsts = np.unique(numbers[np.arange(count) * len(numbers) // count])
    edges = (np.r_[firsts, numbers[-1] + 1] - 0.5).tolist()
    cells = heat_of_losses(edges, [_shares(excesses[rank], firsts) for rank in ranks], _FULL_SHARE)
    cells["hovertemplate"] = "around step %{x:,.0f}: late by %{z:.1%} of the time<extra></extra>"
    extremes = _extremes(ranks, excesses)
    layout = {
        "height": height_of_rows(len(ranks)),
        "xaxis": axis("step", tickformat=",~f", showgrid=False, range=[edges[0], edges[-1]]),
        "yaxis": rows_axis([rank.name for rank in ranks]),
    }
    note = "The share of the time by which each rank was later than its peers, so that they waited for it."
    if len(ranks) < len(excesses):
        note += f" These are the {len(ranks)} most suspect of {len(excesses):,}."
    if extremes["x"]:
        note += f" Diamonds are the longest single waits, {_MOST_EXTREMES} at most."
    if verdict.verdict == NOT_ENOUGH_EVIDENCE:
        note += " This is not enough evidence, so a row without colour does not clear its rank."
    least_span = 12 * (edges[-1] - edges[0]) / len(firsts)
    title = "Who is waited for"
    return Chart("lateness", title, [cells, extremes], layout, note, duration_axes=(), least_span=least_span)


def _shares(excess: Excess, firsts: Column) -> list[float | None]:
    """Sums, in which noise cancels and one long wait does not."""
    column = np.searchsorted(firsts, excess.numbers, "right") - 1
    late_ns, whole_ns = (np.bincount(column, ns, len(firsts)) for ns in (excess.late_ns, excess.step_ns))
    return [
        round(min(max(late / whole, 0), 1), 3) if whole else None
        for late, whole in zip(late_ns.tolist(), whole_ns.tolist(), strict=True)
    ]


def _extremes(ranks: list[JobRank], excesses: Mapping[JobRank, Excess]) -> dict[str, Any]:
    found = []
    for row, excess in enumerate(excesses[rank] for rank in ranks):
        long = np.flatnonzero(excess.late_ns >= _EXTREME_STEPS * np.median(excess.step_ns))
        for at in long[np.argsort(-excess.late_ns[long])[:_MOST_EXTREMES]]:
            found.append((float(excess.late_ns[at]) / 1e6, row, int(excess.numbers[at])))
    found = sorted(found, reverse=True)[:_MOST_EXTREMES]
    longest_of_row = {row: ms for ms, row, _ in reversed(found)}
    sizes = [round(7 + 11 * (ms / found[0][0]) ** 0.5) for ms, _, _ in found]
    return {
        "mode": "markers+text",
        "marker": {
            "symbol": "diamond",
            "size": sizes,
            "color": "lost",
            "opacity": 1,
            "line": {"color": "ink", "width": 1.5},
        },
        "text": [in_units(ms) if ms == longest_of_row[row] else "" for ms, row, _ in found],
        "textposition": "middle left",
        "textfont": {"color": "ink"},
        "x": [step for _, _, step in found],
        "y": [row for _, row, _ in found],
        "hovertext": [
            f"step {step:,}: its peers waited {in_units(ms)} for {as_label(ranks[row].name)}"
            for ms, row, step in found
        ],
    }
