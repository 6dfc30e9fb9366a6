"""gpuprof capture"""

import os
from pathlib import Path
from typing import Any

import click

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.cli.common import Command, long_work, options_for, say, variables_of
from gpuprof_auto.outside.cli.restarts import follow_live_run
from gpuprof_auto.settings.options import LIVE_OPTIONS, load_settings, parse_setting
from gpuprof_auto.settings.windows import parse_windows


@click.command(cls=Command)
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("windows")
@options_for(LIVE_OPTIONS)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Stop after this long, and keep the steps recorded.",
)
def capture(run: Path, windows: str, timeout: float | None, **flags: Any) -> None:
    """Capture steps of a live run, and print the files. The server keeps serving.

    \b
        gpuprof capture gpuprof-runs/20261225-184410 decode:5 --light

    Options that are not given stay as the run began. Ctrl-C ends the capture early. It exits with 3 if a rank
    did not answer or a capture got too few steps.
    """
    from gpuprof_auto.outside.finish.finish import finish_run
    from gpuprof_auto.outside.finish.summary import describe_order
    from gpuprof_auto.outside.live import orders
    from gpuprof_auto.outside.runs.manifest import read_manifest

    if not parse_setting("WINDOWS", windows, parse_windows):
        raise InputError("WINDOWS is empty: expected such as decode:5")
    directory = follow_live_run(run)
    variables = variables_of(flags) | {"GPUPROF_CAPTURE": windows}
    inherited = read_manifest(directory).settings | {"GPUPROF_PROBES": "", "GPUPROF_PROFILE_ID": ""}
    settings = load_settings(inherited | variables)
    with long_work():
        order = orders.arm(directory, settings, variables)
        if order.silent:
            say(f"{orders.describe_ranks(order.silent)} did not answer; the others go ahead")
        say(f"armed {','.join(map(str, settings.windows))} as {order.id}; waiting for the steps")
        try:
            orders.wait_for(directory, order, sum(w.steps * w.repeat for w in settings.windows), timeout)
        except KeyboardInterrupt:
            say("ending the capture early")
        orders.stop(directory, order.id)
        lines, files, is_whole = describe_order(finish_run(directory, ended=False), order.id)
    for line in lines:
        say(line)
    for file in files:
        click.echo(os.fsencode(directory.path / file))
    raise SystemExit(0 if is_whole and not order.silent else 3)
