"""gpuprof stop"""

from pathlib import Path

import click

from gpuprof_auto.outside.cli.common import Command, long_work, say
from gpuprof_auto.outside.cli.restarts import follow_live_run


@click.command(cls=Command)
@click.argument("run", type=click.Path(path_type=Path))
def stop(run: Path) -> None:
    """End every window of a live run early, keeping what was recorded. The server keeps serving.

    \b
        gpuprof stop gpuprof-runs/20261225-184410
    """
    from gpuprof_auto.outside.finish.finish import finish_run
    from gpuprof_auto.outside.live import orders

    directory = follow_live_run(run)
    with long_work():
        had_windows, still_have = orders.stop(directory)
        if not had_windows:
            say("no capture is running or waiting")
            return
        finish_run(directory, ended=False)
    if still_have:
        say(f"{orders.describe_ranks(still_have)} will stop at the next step")
    say(f"stopped; what was recorded is in {directory.path}")
