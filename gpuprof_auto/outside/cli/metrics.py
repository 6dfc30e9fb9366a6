"""gpuprof metrics"""

import os
from pathlib import Path

import click

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.cli.common import ANY_PATH, Command, long_work, warn_of
from gpuprof_auto.outside.cli.restarts import follow_live_run
from gpuprof_auto.outside.files import check_metrics_file


@click.command(cls=Command)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=ANY_PATH)
@click.option("-o", "--output", metavar="FILE", type=ANY_PATH, help="Replace this file, all at once.")
def metrics(runs: tuple[Path, ...], output: Path | None) -> None:
    """Print a run's metrics as Prometheus text.

    \b
        gpuprof metrics gpuprof-runs/20261225-184410 -o /var/lib/node_exporter/gpuprof.prom

    To keep such a file fresh, give --metrics-file to gpuprof-run or gpuprof watch.
    """
    if output:
        check_metrics_file(output)
    with long_work():
        from gpuprof_auto.outside.evidence.sources import Sources
        from gpuprof_auto.outside.history.refresh import refresh
        from gpuprof_auto.outside.metrics import metrics_text, write_metrics

        found = []
        for run in {run.path.resolve(): run for run in map(follow_live_run, runs)}.values():
            if not run.exists():
                raise InputError(f"{run.path} has no {run.processes.name}/ left to count from")
            sources = Sources([run.path])
            # So the next call reads only what is new, and no counter goes back as the rings come round.
            is_live = any(not process.had_ended for process in sources.processes)
            is_own = run.processes.stat().st_uid == os.geteuid() and os.access(run.path, os.W_OK)
            found.append((sources, refresh(sources, saves=is_live and is_own)))
        text = metrics_text(found)
    warn_of(problem for sources, _ in found for problem in sources.problems)
    if output:
        write_metrics(output, text)
    else:
        click.echo(text, nl=False)
