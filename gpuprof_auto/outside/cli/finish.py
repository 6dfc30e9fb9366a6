"""gpuprof finish"""

from pathlib import Path

import click

from gpuprof_auto.outside.cli.common import Command
from gpuprof_auto.outside.cli.restarts import name_newer_runs
from gpuprof_auto.rundir.layout import RunDirectory


@click.command(cls=Command)
@click.argument("run", type=click.Path(path_type=Path))
def finish(run: Path) -> None:
    """Write the traces and summary of a run whose launcher was killed or absent.

    \b
        gpuprof finish gpuprof-runs/20261225-184410

    It can be repeated, and never overwrites a trace.
    """
    from gpuprof_auto.outside.cli.ending import end_run

    name_newer_runs([run])
    end_run(RunDirectory(run.absolute()))
