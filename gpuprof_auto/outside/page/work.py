"""What the traces show of a stage: the GPU's time, its kernels, operators and layers, and its limit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpuprof_auto.outside.evidence.activity import TraceActivity
from gpuprof_auto.outside.evidence.kinds import COMMUNICATION, kind_of_work
from gpuprof_auto.outside.limits.answer import MEMORY, Limit
from gpuprof_auto.outside.page.blocks import (
    Bar,
    Cell,
    Chart,
    Section,
    Table,
    bar,
    duration,
    in_units,
    number,
    percent,
    shares_table,
)
from gpuprof_auto.outside.page.plots import as_label, axis, height_of_rows, rows_axis
from gpuprof_auto.outside.page.short_names import short_names
from gpuprof_auto.outside.report.build import Report, Series
from gpuprof_auto.outside.report.work import WHOLE_TRACE, Gpu, Kernel, Work, one_step_of
from gpuprof_auto.outside.words import capitalized, in_bytes, in_flops
from gpuprof_auto.settings.windows import STAGES

_MOST_DRAWN = 2000  # kernels
_KINDS = {"moe": "MoE", "kv cache": "KV cache"}


def id_of(part: str, stage: str) -> str:
    return f"{part}-{stage.replace(' ', '-')}"


def work_sections(report: Report, series: Series) -> Iterator[Section]:
    for stage, work in report.work.items():
        own = _Stage(stage, work)
        limits = [limit_table(limit) for limit in report.limits if limit.stage == stage]
        blocks: list[Table | Chart] = [own.gpu_time(work.gpu)] if work.gpu else []
        blocks += [*limits, own.timeline(series.traces), own.kinds()]
        if work.gpu and not work.lacks_kernels:
            blocks.append(own.idle(work.gpu))
        blocks += [own.kernels(), own.operators(), own.layers(), own.one_layer()]
        lines = []
        if work.steps > 1:
            noun = "traces" if stage == WHOLE_TRACE else "traced steps"
            lines.append(f"Means of {work.steps:,} {noun}, counting those of every rank.")
        if work.lacks_kernels:
            lines.append("Kernels are missing, so these times are too low and the idle time is not known.")
        if work.gpu and not report.limits and stage not in (WHOLE_TRACE, "other"):
            lines.append("For its distance to the hardware's limit, give --model CONFIG.")
        yield Section(id_of("work", stage), f"Inside {one_step_of(stage)}", blocks, lines)


def limit_table(limit: Limit) -> Table:
    def row(name: str, share: float | None) -> list[Cell]:
        bars = [] if share is None else [Bar(min(share, 1), limit.stage), Bar(max(1 - share, 0), "calm")]
        return [Cell(name), percent(share), Cell(value=share, bars=bars)]

    note = (
        f"On one rank, a step reads {in_bytes(limit.bytes)} and does"
        f" {in_flops(limit.flops)}, in {in_units(limit.measured_ms)}."
    )
    if limit.least_ms is not None:
        peak = "bandwidth" if limit.bound == MEMORY else "compute"
        note += f" The {peak} of {limit.device or 'the device'} allows {in_units(limit.least_ms)}."
    note += "".join(f" {capitalized(one)}." for one in limit.notes)
    id, title = id_of("limit", limit.stage), f"Distance of {limit.stage} to the limit"
    if limit.share_of_peak is None:
        per_s = 1e3 / max(limit.measured_ms, 1e-9)
        rates = {"Reading memory": in_bytes(limit.bytes * per_s), "Computing": in_flops(limit.flops * per_s)}
        rows = [[Cell(work), Cell(f"{rate}/s")] for work, rate in rates.items()]
        return Table(id, title, ["Work", "Rate reached"], rows, note, is_half=True)
    rows = [row("The whole step", limit.share_of_peak)]
    rows += [row(_name_of(kind), share) for kind, share in limit.share_of_peak_by_kind.items()]
    return Table(id, title, ["Work", "Share of peak", ""], rows, note, is_half=True)


def _name_of(kind: str) -> str:
    return capitalized(_KINDS.get(kind, kind))


class _Stage:
    def __init__(self, stage: str, work: Work) -> None:
        self._stage, self._work = stage, work
        self._colour = "other" if stage == WHOLE_TRACE else stage
        self._total_ms = sum(work.ms_by_kind.values()) or 1
        names = [kernel.name for kernel in (*work.kernels, *work.layer)]
        self._short: Mapping[str, str] = short_names(names) if work.gpu else {}

    def gpu_time(self, gpu: Gpu) -> Table:
        parts = [
            ("Compute and copies", gpu.busy_ms - gpu.exposed_communication_ms, self._colour),
            ("Communication with no compute beside it", gpu.exposed_communication_ms, COMMUNICATION),
            ("Idle", 0 if self._work.lacks_kernels else gpu.idle_ms, "idle"),
        ]
        whole_ms = gpu.busy_ms + gpu.idle_ms
        rows = [
            [Cell(name), duration(ms), percent(ms / whole_ms), bar(ms / whole_ms, colour)]
            for name, ms, colour in parts
            if ms > 0
        ]
        return Table(self._id("gpu"), "The GPU's time", ["Spent on", "Time", "Share", ""], rows, is_half=True)

    def kinds(self) -> Table:
        longest_ms = max(self._work.ms_by_kind.values(), default=0)
        rows = [
            [Cell(_name_of(kind)), *self._time(ms, longest_ms, kind)]
            for kind, ms in self._work.ms_by_kind.items()
        ]
        return Table(
            self._id("kinds"), "Work by kind", ["Kind", "Time", "Share", ""], rows, is_half=True, first_rows=8
        )

    def idle(self, gpu: Gpu) -> Table:
        title = "Where the host was while the GPU idled"
        return shares_table(self._id("idle"), title, "Code", gpu.idle_ms_by_operator, "idle", gpu.idle_ms)

    def kernels(self) -> Table:
        return self._kernel_table("kernels", "Kernels" if self._work.gpu else "Operators", self._work.kernels)

    def one_layer(self) -> Table:
        table = self._kernel_table("layer", "One layer's kernels, in order", self._work.layer)
        return replace(table, note="The calls and the time are those of all layers.", first_rows=30)

    def operators(self) -> Table:
        longest_ms = max((one.ms_per_step for one in self._work.operators), default=0)
        kinds = {kernel.operator: kernel.kind for kernel in reversed(self._work.kernels)}
        rows = [
            [
                Cell(
                    one.name,
                    more="\n".join(f"{in_units(ms)}: {shapes}" for shapes, ms in one.ms_by_shapes.items()),
                ),
                number(one.kernels_per_step),
                *self._time(one.ms_per_step, longest_ms, kinds.get(one.name, "")),
            ]
            for one in self._work.operators
        ]
        headers = ["Operator", "Kernels", "Time", "Share", ""]
        return Table(self._id("operators"), "Operators, by their kernels' time", headers, rows)

    def layers(self) -> Table:
        times_ms = self._work.ms_by_layer
        total_ms = self._total_ms if self._work.gpu else None  # a host's layers hold more than operators
        table = shares_table(self._id("layers"), "Layers", "Layer", times_ms, self._colour, total_ms)
        return replace(table, note="Each with all that is inside it.", is_half=False)

    def timeline(self, traces: Sequence[TraceActivity]) -> Chart:
        """Of the first rank's median step."""
        id, title = self._id("timeline"), "Kernels in time"
        trace, step = next(self._typical_steps(traces), (None, 0))
        if trace is None:
            return Chart(id, title, [], {})
        every = trace.kernels[trace.kernels.on_gpu & (trace.kernels.step == step)]
        kernels = every[np.arange(len(every.name)) < _MOST_DRAWN]
        known = {kernel.name: kernel.kind for kernel in self._work.kernels}
        names = [kernels.names[code] for code in kernels.name.tolist()]
        kinds = [known.get(name) or kind_of_work(name) for name in names]
        lanes = [kind for kind in dict.fromkeys([*self._work.ms_by_kind, *kinds]) if kind in kinds]
        short = {**short_names(set(names) - set(self._short)), **self._short}
        times_ms = ((kernels.end_ns - kernels.start_ns) / 1e6).tolist()
        zero_ns = int(trace.steps.began_ns[step])
        bars = {
            "type": "bar",
            "orientation": "h",
            "base": ((kernels.start_ns - zero_ns) / 1e6).tolist(),
            "x": times_ms,
            "y": [lanes.index(kind) for kind in kinds],
            "width": 0.7,
            "marker": {
                "color": (colours := [self._colour_of(kind) for kind in kinds]),
                "line": {"color": colours, "width": 0.3},
            },
            "hovertext": [
                f"{as_label(short[n])}: {in_units(ms)}" for n, ms in zip(names, times_ms, strict=True)
            ],
        }
        is_cut = len(every.name) > _MOST_DRAWN
        end_ms = (int(kernels.end_ns[-1] if is_cut else trace.steps.done_ns[step]) - zero_ns) / 1e6
        layout = {
            "height": height_of_rows(len(lanes)),
            "barmode": "overlay",
            "xaxis": axis("since its start", range=[0, end_ms]),
            "yaxis": rows_axis([_name_of(kind) for kind in lanes]),
        }
        which = "The trace" if self._stage == WHOLE_TRACE else "The median step"
        note = f"{which} of {trace.rank.name}."
        if is_cut:
            note += f" Only the first {_MOST_DRAWN:,} of its {len(every.name):,} kernels are drawn."
        return Chart(id, title, [bars] if names else [], layout, note, duration_axes=("xaxis",))

    def _typical_steps(self, traces: Sequence[TraceActivity]) -> Iterator[tuple[TraceActivity, int]]:
        for trace in (one for one in traces if one.gpu and one.has_steps != (self._stage == WHOLE_TRACE)):
            rows = np.flatnonzero(self._work.lacks_kernels | ~trace.lacks_kernels)
            if trace.has_steps:
                rows = rows[trace.steps.stage[rows] == STAGES.index(self._stage)]
            if len(rows):
                yield trace, int(rows[np.argsort(trace.steps.time_ns[rows])[len(rows) // 2]])

    def _kernel_table(self, part: str, title: str, kernels: list[Kernel]) -> Table:
        longest_ms = max((kernel.ms_per_step for kernel in kernels), default=0)
        rows = []
        for kernel in kernels:
            short = self._short.get(kernel.name, kernel.name)
            more = [
                kernel.name if short != kernel.name else None,
                kernel.shapes and f"Shapes: {kernel.shapes}",
            ]
            rows.append(
                [
                    Cell(
                        short,
                        aside=kernel.operator and f"from {kernel.operator}",
                        more="\n".join(filter(None, more)),
                    ),
                    Cell(_name_of(kernel.kind)),
                    number(kernel.calls_per_step),
                    *self._time(kernel.ms_per_step, longest_ms, kernel.kind),
                ]
            )
        headers = ["Kernel" if self._work.gpu else "Operator", "Kind", "Calls", "Time", "Share", ""]
        return Table(self._id(part), title, headers, rows, is_searched=True)

    def _time(self, ms: float, longest_ms: float, kind: str) -> list[Cell]:
        return [
            duration(ms),
            percent(ms / self._total_ms),
            bar(ms / (longest_ms or 1), self._colour_of(kind)),
        ]

    def _colour_of(self, kind: str) -> str:
        return COMMUNICATION if kind == COMMUNICATION else self._colour

    def _id(self, part: str) -> str:
        return id_of(part, self._stage)
