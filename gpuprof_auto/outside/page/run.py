"""What surrounds the steps: the GPUs' health, the start-up, and our own captures."""

from dataclasses import replace

from gpuprof_auto.outside.health.answer import find_faults
from gpuprof_auto.outside.page.blocks import (
    Cell,
    Section,
    Table,
    bar,
    duration,
    in_units,
    number,
    percent,
    shares_table,
)
from gpuprof_auto.outside.report.build import Report, Series
from gpuprof_auto.outside.report.phases import slowest_phases


def health_section(report: Report, series: Series) -> Section:
    faulty = {fault.rank_name for fault in find_faults(report.gpus, series.sources.ranks)}
    rows = []
    for name, gpu in sorted(
        report.gpus.items(), key=lambda item: (item[0] not in faulty, len(item[0]), item[0])
    ):
        share = gpu.mean_clock_mhz / gpu.max_clock_mhz if gpu.max_clock_mhz > 0 else 0
        rows.append(
            [
                Cell(
                    name, aside=f"throttled by {', '.join(gpu.throttled_samples)}" if gpu.throttled else None
                ),
                percent(gpu.throttled / gpu.busy_samples if gpu.throttled else None),
                _reading(gpu.hottest_c, "°C"),
                _reading(gpu.most_power_w, "W"),
                number(gpu.corrected_errors or None),
                number(gpu.uncorrected_errors or None),
                _reading(round(gpu.mean_clock_mhz), "MHz"),
                bar(share, "lost" if name in faulty else "other"),
            ]
        )
    headers = ["GPU of", "Throttled", "Hottest", "Most power", "Corrected errors", "Uncorrected errors"]
    note = "A full bar is the GPU's highest clock."
    return Section(
        "health", "GPU health", [Table("gpus", "", [*headers, "Clock while busy", ""], rows, note)]
    )


def startup_section(report: Report) -> Section:
    tables, lines = [], []
    if startup := report.startup:
        times_ms = {part.name: part.duration_ms for part in startup.parts}
        table = shares_table("startup-parts", "Parts", "Part", times_ms, "other", startup.total_ms)
        tables.append(replace(table, first_rows=20))
        lines.append(
            f"{in_units(startup.total_ms)} from launch to {'now' if startup.doing else 'the first step'}."
        )
    rows = [
        [
            Cell(one.name),
            number(one.rank),
            number(one.times),
            duration(one.duration_ms),
            number(one.taken_gb, "GB"),
        ]
        for one in slowest_phases(report.phases)
    ]
    headers = ["Phase", "Slowest rank", "Times", "Time", "Memory taken"]
    tables.append(Table("phases", "Phases", headers, rows, is_half=True))
    return Section("startup", "Start-up", tables, lines)


def capture_section(report: Report) -> Section:
    rows = [
        [
            Cell(one.window),
            number(one.rank),
            number(one.steps),
            *map(duration, (one.pause_ms, one.before_ms, one.during_ms, one.after_ms)),
        ]
        for one in report.captures
    ]
    headers = ["Window", "Rank", "Steps", "Pause", "Step before", "During", "After"]
    return Section("captures", "Cost of captures", [Table("capture-costs", "", headers, rows)])


def _reading(value: int, unit: str) -> Cell:
    return number(value if value > 0 else None, unit)
