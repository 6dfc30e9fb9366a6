"""One refresh of a run's history and metrics."""

import math
from pathlib import Path

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.history.refresh import refresh
from gpuprof_auto.outside.history.store import Store
from gpuprof_auto.outside.metrics import metrics_text, write_metrics
from gpuprof_auto.rundir.layout import RunDirectory


def refresh_run(run: RunDirectory, metrics_file: Path | None, most_s: float = math.inf) -> None:
    sources = Sources([run.path])
    try:
        refresh(sources, most_s=most_s)
    finally:  # on a full disk, there is still the hang verdict to give
        if metrics_file:
            write_metrics(metrics_file, metrics_text([(sources, Store(run, []).read_state())]))
