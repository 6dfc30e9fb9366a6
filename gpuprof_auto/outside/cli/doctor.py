"""gpuprof doctor"""

import json
from dataclasses import asdict
from itertools import groupby
from typing import Any

import click

from gpuprof_auto.outside.cli.common import Command, environment_with, options_for, printable
from gpuprof_auto.settings.options import OPTIONS, load_settings


@click.command(cls=Command)
@options_for(OPTIONS)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(as_json: bool, **flags: Any) -> None:
    """Check the set-up in seconds, before a long model load.

    \b
        gpuprof doctor --capture decode:5 --activities RPD -o /data/run

    Give it the options that you will give gpuprof-run. It exits with 1 if such a run would go wrong.
    """
    from gpuprof_auto.outside.doctor.checks import run_checks

    environ = environment_with(flags)
    checks = run_checks(load_settings(environ), environ)
    is_fine = all(check.status != "failed" for check in checks)
    if as_json:
        click.echo(json.dumps({"schema": 1, "ok": is_fine, "checks": list(map(asdict, checks))}, indent=2))
    else:
        for section, members in groupby(checks, lambda check: check.section):
            click.echo(section)
            for check in members:
                click.echo(printable(f"  {check.status:<7} {check.name}: {check.detail}"))
    raise SystemExit(0 if is_fine else 1)
