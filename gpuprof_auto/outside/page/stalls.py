"""Hangs and stalls, as tables that lead to their moments."""

from collections.abc import Callable, Sequence
from datetime import datetime

from gpuprof_auto.outside.page import steps
from gpuprof_auto.outside.page.blocks import Cell, Link, Section, Table, bar, duration, number, percent
from gpuprof_auto.outside.report.build import Report, Series
from gpuprof_auto.outside.report.finding import Moment
from gpuprof_auto.outside.stalls.answer import Stall, name_of_cause
from gpuprof_auto.outside.words import as_ranges, capitalized, in_time

_MOST_ROWS = 200


def hang_section(report: Report, series: Series) -> Section:
    rows = []
    for hang in report.hangs:
        started, length_ms = hang.started.astimezone(), hang.since_s * 1e3
        end = "still hangs" if hang.ended is None else "the run ended" if hang.ended_the_run else "it went on"
        rows.append(
            [
                Cell(capitalized(hang.sentence), aside=f"Next: {hang.next_step}", more=hang.stack),
                Cell(
                    f"{started:%F %T}",
                    link=steps.link_to(Moment(started.isoformat(), None, length_ms), series),
                ),
                duration(length_ms),
                Cell(end),
            ]
        )
    return Section(
        "hangs", "Hangs", [Table("hang-list", "", ["What happened", "Since", "For", "Then"], rows)]
    )


def stall_section(report: Report, series: Series) -> Section:
    own = [stall for stall in report.stalls if stall.waited_for is None]
    longest = sorted(own, key=lambda stall: stall.expected_ms - stall.duration_ms)[:_MOST_ROWS]
    note = f"These are the {_MOST_ROWS} longest." if len(own) > len(longest) else ""
    tables = [
        _condition_table(report),
        _cause_table(report),
        stall_table("stall-list", longest, lambda moment: steps.link_to(moment, series), note),
        _front_end_table(report),
    ]
    return Section("stalls", "Stalls", tables)


def stall_table(
    id: str, stalls: Sequence[Stall], link_to: Callable[[Moment], Link | None], note: str = ""
) -> Table:
    times = [datetime.fromisoformat(stall.time).astimezone() if stall.time else None for stall in stalls]
    pattern = "%T" if len({time.date() for time in times if time}) == 1 else "%F %T"
    rows = [
        [
            Cell(capitalized(stall.detail), aside=_circumstances(stall), more=stall.stack),
            Cell(f"{time:{pattern}}", time.timestamp()) if time else Cell(),
            Cell(f"{stall.step:,}", stall.step, link=link_to(stall.moment)),
            number(stall.rank),
            duration(stall.duration_ms),
            duration(stall.expected_ms),
        ]
        for stall, time in zip(stalls, times, strict=True)
    ]
    return Table(id, "The longest stalls", ["Cause", "Time", "Step", "Rank", "Took", "Expected"], rows, note)


def _circumstances(stall: Stall) -> str:
    parts = [f"{name_of_cause(cause)} {in_time(ms * 1e6)}" for cause, ms in stall.parts_ms.items()]
    words = [
        f"Lost to {', '.join(parts)}." if len(parts) > 1 else "",
        stall.gpu and f"Meanwhile {stall.gpu}.",
    ]
    return " ".join(filter(None, words))


def _cause_table(report: Report) -> Table:
    most_ms = max((group.lost_ms for group in report.stall_groups), default=0) or 1
    rows = [
        [
            Cell(capitalized(group.longest.detail)),
            Cell(as_ranges(group.ranks), group.ranks[0]),
            number(group.count),
            duration(group.longest.duration_ms),
            duration(group.lost_ms),
            bar(group.lost_ms / most_ms, "lost" if group.longest.waited_for is None else "idle"),
        ]
        for group in report.stall_groups
    ]
    note = "Ranks that stall together lose the time once, so the figures are of the rank that lost most."
    headers = ["Cause", "Ranks", "Stalls", "Longest", "Lost", ""]
    return Table("causes", "By cause", headers, rows, note if report.ranks else "")


def _condition_table(report: Report) -> Table:
    rows = [
        [
            Cell(capitalized(one.detail)),
            Cell(as_ranges(one.ranks), one.ranks[0]),
            duration(one.lost_ms),
            percent(one.share_of_steps),
            bar(one.share_of_steps, "lost" if one.waited_for is None else "idle"),
        ]
        for one in report.conditions
    ]
    return Table("conditions", "All through the run", ["Cause", "Ranks", "Lost", "Steps delayed", ""], rows)


def _front_end_table(report: Report) -> Table:
    rows = [
        [Cell(one.process), number(one.count), duration(one.longest_ms), duration(one.total_ms)]
        for one in report.front_end_pauses
    ]
    title = "Garbage collection in processes that run no steps"
    return Table("front-end", title, ["Process", "Pauses", "Longest", "In all"], rows)
