"""gpuprof-run"""

from typing import Any, NoReturn

import click

from gpuprof_auto.outside.cli.common import HELP_FLAGS, Command, environment_with, options_for
from gpuprof_auto.settings.options import OPTIONS


@click.command(cls=Command, context_settings={**HELP_FLAGS, "allow_interspersed_args": False})
@options_for(OPTIONS)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.version_option(package_name="gpuprof-auto")
def gpuprof_run(command: tuple[str, ...], **flags: Any) -> NoReturn:
    """Run a program under the profiler, with no change to its code.

    \b
        gpuprof-run --capture prefill:2,decode:5 python serve.py

    A STAGE is prefill, decode, mixed, other or any. The keys are start_step, min_batch, min_tokens, slower,
    repeat, max_seconds, max_pieces and max_pause. Each option only sets the variable in brackets, so either
    will do.
    """
    from gpuprof_auto.outside.cli.launching import launch

    launch(command, environment_with(flags))
