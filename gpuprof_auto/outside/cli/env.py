"""gpuprof env"""

import json
import shlex
from typing import Any

import click

from gpuprof_auto.outside.cli.common import Command, environment_with, options_for, say
from gpuprof_auto.settings.options import OPTIONS, load_settings


@click.command(cls=Command)
@options_for(OPTIONS)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, as Ray's env_vars takes.")
def env(as_json: bool, **flags: Any) -> None:
    """Print the variables for workers that gpuprof-run does not launch.

    \b
        eval "$(gpuprof env --capture decode:5)"
        srun python serve.py
        gpuprof finish "$GPUPROF_DIR"

    It creates the run directory, which all the workers must be able to reach.
    """
    from gpuprof_auto.outside.launch.environment import prepare_run
    from gpuprof_auto.outside.launch.nsys import nsys_options

    environ = environment_with(flags)
    settings = load_settings(environ)
    variables = {"GPUPROF_DISABLE": "1"}
    if not settings.disable:
        run, variables = prepare_run(settings, environ, None)
        if settings.nsys:
            say(
                f"start the workers with nsys {shlex.join(nsys_options(run, bool(settings.windows)))} COMMAND"
            )
        say(f"afterwards, get the traces with: {run.command('finish')}")
    if as_json:
        click.echo(json.dumps(variables, indent=2))
    else:
        click.echo("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
