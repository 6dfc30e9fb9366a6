"""The report as tables for the terminal."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.report import history
from gpuprof_auto.outside.report.build import Report
from gpuprof_auto.outside.report.phases import slowest_phases
from gpuprof_auto.outside.report.stages import Sizes
from gpuprof_auto.outside.report.work import WHOLE_TRACE, Kernel, Work, one_step_of
from gpuprof_auto.outside.runs.manifest import Phase
from gpuprof_auto.outside.tables import Cell, Table


def stage_table(report: Report) -> Table:
    rows: list[list[Cell]] = [
        [
            name + (" (profiled)" if stage.profiled else ""),
            stage.steps,
            stage.p50_ms,
            stage.p99_ms,
            stage.tokens_per_s,
            _sizes(stage.batch_size) if stage.batch_size else None,
            None if stage.acceptance_rate is None else f"{stage.acceptance_rate:.0%}",
        ]
        for name, stage in report.stages.items()
    ]
    return Table(
        "Stages", ["stage", "steps", "p50 ms", "p99 ms", "tokens/s", "batch", "drafts accepted"], rows
    )


def host_table(report: Report) -> Table:
    times = {name: stage.host_ms_per_step for name, stage in report.stages.items()}
    return _by_stage("Host time, ms a step, without child spans", "span", times)


def limit_table(report: Report) -> Table:
    rows: list[list[Cell]] = [
        [
            limit.stage,
            limit.device,
            limit.bytes / 1e9,
            limit.flops / 1e9,
            limit.bound,
            limit.least_ms,
            limit.measured_ms,
            limit.share_of_peak and 100 * limit.share_of_peak,
        ]
        for limit in report.limits
    ]
    headers = ["stage", "device", "GB", "GFLOP", "bound by", "least ms", "took ms", "% of peak"]
    return Table("Distance to the limit, for a step on one rank", headers, rows)


def trace_tables(report: Report) -> Iterator[Table]:
    yield limit_table(report)
    for alike in group_by(
        report.work, lambda stage: (stage == WHOLE_TRACE, report.work[stage].lacks_kernels)
    ):
        unit = "ms in the whole trace" if alike[0] == WHOLE_TRACE else "ms a step"
        unit += " (kernels are missing)" if report.work[alike[0]].lacks_kernels else ""
        yield from _work_tables({stage: report.work[stage] for stage in alike}, unit)
    for stage, work in report.work.items():
        place = one_step_of(stage) + (" (kernels are missing)" if work.lacks_kernels else "")
        yield _operator_table(place, work)
        yield _kernel_table(f"Top {'kernel' if work.gpu else 'operator'}s in {place}", work.kernels, work)
        layer = _kernel_table(
            f"One layer's kernels in order, with all layers' time in {place}", work.layer, work
        )
        yield replace(layer, is_whole=True)


def _work_tables(work: Mapping[str, Work], unit: str) -> Iterator[Table]:
    gpus = {stage: one.gpu for stage, one in work.items() if one.gpu}
    rows: list[list[Cell]] = [
        [
            stage,
            g.busy_ms,
            None if work[stage].lacks_kernels else g.idle_ms,
            g.compute_ms,
            g.communication_ms,
            g.exposed_communication_ms,
        ]
        for stage, g in gpus.items()
    ]
    yield Table(f"GPU, {unit}", ["stage", "busy", "idle", "compute", "communication", "exposed"], rows)
    yield _by_stage(
        f"GPU idle, {unit}", "the host was in", {s: g.idle_ms_by_operator for s, g in gpus.items()}
    )
    yield _by_stage(f"Work by kind, {unit}", "kind", {stage: one.ms_by_kind for stage, one in work.items()})
    layers = {stage: one.ms_by_layer for stage, one in work.items()}
    yield _by_stage(f"Layers, {unit}, with all inside each", "layer", layers)


def history_tables(report: Report) -> Iterator[Table]:
    if report.history:
        yield from history.stall_tables(report.history)
        yield history.request_table(report.history)


def run_tables(report: Report) -> Iterator[Table]:
    yield Table(
        "GPU health",
        [
            "GPU of",
            "MHz while busy",
            "highest",
            "seconds throttled",
            "hottest °C",
            "most W",
            "new ECC errors",
        ],
        [
            [
                name,
                *(
                    n if n > 0 else None
                    for n in (
                        round(g.mean_clock_mhz),
                        g.max_clock_mhz,
                        g.throttled,
                        g.hottest_c,
                        g.most_power_w,
                    )
                ),
                g.corrected_errors + g.uncorrected_errors,
            ]
            for name, g in report.gpus.items()
        ],
    )
    if report.startup:
        yield report.startup.table()
    yield _phase_table(report.phases)
    yield Table(
        "The cost of captures, in ms",
        ["window", "rank", "steps", "pause", "step before", "during", "after"],
        [
            [c.window, c.rank, c.steps, c.pause_ms, c.before_ms, c.during_ms, c.after_ms]
            for c in report.captures
        ],
    )
    yield Table(
        "Garbage collection in processes without steps",
        ["process", "pauses", "longest ms", "total ms"],
        [[p.process, p.count, p.longest_ms, p.total_ms] for p in report.front_end_pauses],
    )


def file_table(report: Report) -> Table:
    rows: list[list[Cell]] = [
        [
            t.file,
            t.kernels or None,
            t.gpu_busy_ms or None,
            t.gpu_span_ms or None,
            t.collectives or None,
            t.layers,
            f"{t.named_graph_kernels:,} of {t.graph_kernels:,}" if t.graph_kernels else None,
            "; ".join(t.repairs),
        ]
        for t in report.traces
    ]
    return Table(
        "Traces",
        [
            "file",
            "kernels",
            "GPU busy ms",
            "GPU span ms",
            "collectives",
            "layers",
            "named in graphs",
            "mended",
        ],
        rows,
    )


def _count(mean: float) -> int | float:
    return int(mean) if mean == int(mean) else mean


def _sizes(sizes: Sizes) -> str:
    return str(sizes.p50) + (f" ({sizes.least}-{sizes.most})" if sizes.least < sizes.most else "")


def _by_stage(title: str, noun: str, times: Mapping[str, Mapping[str, float]]) -> Table:
    """Ordered by the largest share that a row has of any stage."""
    shares: dict[str, float] = {}
    for by_name in times.values():
        total = sum(by_name.values()) or 1
        shares |= {name: max(ms / total, shares.get(name, 0)) for name, ms in by_name.items()}
    names = sorted(shares, key=shares.__getitem__, reverse=True)
    return Table(title, [noun, *times], [[name, *(ms.get(name) for ms in times.values())] for name in names])


def _operator_table(place: str, work: Work) -> Table:
    total_ms = sum(work.ms_by_kind.values()) or 1
    return Table(
        f"Top operators in {place}, by their kernels' time",
        ["operator", "kernels", "ms", "%", "its longest shapes"],
        [
            [
                o.name,
                _count(o.kernels_per_step),
                o.ms_per_step,
                100 * o.ms_per_step / total_ms,
                next(iter(o.ms_by_shapes), None),
            ]
            for o in work.operators
        ],
    )


def _kernel_table(title: str, kernels: list[Kernel], work: Work) -> Table:
    total_ms = sum(work.ms_by_kind.values()) or 1
    return Table(
        title,
        ["kernel" if work.gpu else "operator", "kind", "calls", "ms", "%", "launched by"],
        [
            [
                k.short_name,
                k.kind,
                _count(k.calls_per_step),
                k.ms_per_step,
                100 * k.ms_per_step / total_ms,
                k.operator,
            ]
            for k in kernels
        ],
    )


def _phase_table(phases: list[Phase]) -> Table:
    return Table(
        "Phases, and the memory that they took",
        ["phase", "slowest rank", "times", "seconds", "GB taken"],
        [[p.name, p.rank, p.times, p.duration_ms / 1000, p.taken_gb] for p in slowest_phases(phases)],
    )
