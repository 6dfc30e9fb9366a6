"""The traces, as links that still hold when the page and the traces are copied together."""

import os
from pathlib import Path
from urllib.parse import quote

from gpuprof_auto.outside.page.blocks import Cell, Link, Section, Table, duration, number
from gpuprof_auto.outside.readers.archives import file_on_disk
from gpuprof_auto.outside.report.build import Report, Series
from gpuprof_auto.outside.words import as_ranges


def file_section(report: Report, series: Series, folder: Path) -> Section:
    """`folder` is the page's."""

    def link(file: Path, aside: str) -> Cell:
        path = os.path.relpath(file_on_disk(file), folder)
        return Cell(file.name, aside=aside, link=Link(f"./{quote(os.fsencode(path))}"))

    headers = ["File", "Kernels", "GPU busy", "GPU span", "Collectives", "Layers", "Named in graphs"]
    rows = []
    for run in series.sources.runs:
        written = {run.manifest.timeline: "the timeline of steps"}
        written |= {merge.file: f"ranks {as_ranges(merge.ranks)} together" for merge in run.manifest.merges}
        rows += [
            [link(file, what), *[Cell()] * (len(headers) - 1)]
            for name, what in written.items()
            if name and (file := run.directory.path / name).exists()
        ]
    rows += [
        [
            link(Path(trace.file), "; ".join(trace.repairs)),
            number(trace.kernels or None),
            duration(trace.gpu_busy_ms or None),
            duration(trace.gpu_span_ms or None),
            number(trace.collectives or None),
            number(trace.layers),
            Cell(f"{trace.named_graph_kernels:,} of {trace.graph_kernels:,}", trace.named_graph_kernels)
            if trace.graph_kernels
            else Cell(),
        ]
        for trace in report.traces
    ]
    return Section("traces", "Traces", [Table("files", "", headers, rows)])
