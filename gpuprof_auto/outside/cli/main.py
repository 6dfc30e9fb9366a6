"""gpuprof. Each command imports its work only as it runs, so that --help answers at once."""

import click

from gpuprof_auto.outside.cli.capture import capture
from gpuprof_auto.outside.cli.common import HELP_FLAGS
from gpuprof_auto.outside.cli.convert import convert
from gpuprof_auto.outside.cli.diff import diff
from gpuprof_auto.outside.cli.doctor import doctor
from gpuprof_auto.outside.cli.env import env
from gpuprof_auto.outside.cli.finish import finish
from gpuprof_auto.outside.cli.merge import merge
from gpuprof_auto.outside.cli.metrics import metrics
from gpuprof_auto.outside.cli.preflight import preflight
from gpuprof_auto.outside.cli.ranks import ranks
from gpuprof_auto.outside.cli.report import report
from gpuprof_auto.outside.cli.requests import requests
from gpuprof_auto.outside.cli.status import status
from gpuprof_auto.outside.cli.stop import stop
from gpuprof_auto.outside.cli.watch import watch


@click.group(
    commands=[
        capture,
        convert,
        diff,
        doctor,
        env,
        finish,
        merge,
        metrics,
        preflight,
        ranks,
        report,
        requests,
        status,
        stop,
        watch,
    ],
    context_settings=HELP_FLAGS,
)
@click.version_option(package_name="gpuprof-auto")
def gpuprof() -> None:
    """Work with runs and traces. To make a run:

    \b
        gpuprof-run --capture prefill:2,decode:5 python serve.py
    """
