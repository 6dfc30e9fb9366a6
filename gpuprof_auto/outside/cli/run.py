"""gpuprof-run"""

import os
import shlex
import shutil
from typing import Any, NoReturn

import click

from gpuprof_auto.outside.cli.common import (
    HELP_FLAGS,
    Command,
    environment_with,
    options_for,
    say,
)
from gpuprof_auto.outside.cli.ending import end_run
from gpuprof_auto.outside.finish.finish import publishing_meanwhile
from gpuprof_auto.outside.launch.child import Child, exit_like
from gpuprof_auto.outside.launch.environment import prepare_run
from gpuprof_auto.outside.launch.nsys import ChildUnderNsys, find_nsys, nsys_command
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.settings.activities import is_under_nsys
from gpuprof_auto.settings.options import OPTIONS, load_settings


@click.command(cls=Command, context_settings={**HELP_FLAGS, "allow_interspersed_args": False})
@options_for(OPTIONS)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.version_option(package_name="gpuprof-auto")
def gpuprof_run(command: tuple[str, ...], **flags: Any) -> NoReturn:
    """Run a program under the profiler, with no change to its code.

    \b
        gpuprof-run --capture prefill:2,decode:5 python serve.py

    A STAGE is prefill, decode, mixed, other or any. The keys are start_step, min_batch, min_tokens, slower,
    repeat, max_seconds and max_pieces. Each option only sets the variable in brackets, so either will do.
    """
    environ = environment_with(flags)
    settings = load_settings(environ)
    if shutil.which(command[0]) is None:
        is_there = os.sep in command[0] and os.access(command[0], os.F_OK)
        _cannot_start(command[0], "not an executable file" if is_there else None)
    if settings.disable:
        exit_like(_start(command, environ).wait())

    starts_nsys = settings.nsys and not is_under_nsys(environ)
    if starts_nsys:
        find_nsys(environ)
    elif settings.nsys:
        say("already under nsys: NVTX is on, torch's profiler is off, and windows call cudaProfilerStart")
    run, variables = prepare_run(settings, environ, command)
    if settings.windows:
        say(f"writing to {run.path}; capturing {','.join(map(str, settings.windows))}")
    else:
        live = shlex.join(["gpuprof", "capture", str(run.path), "decode:5"])
        say(f"writing to {run.path}; to capture at any time: {live}")
    if starts_nsys:
        nsys = nsys_command(environ, run, bool(settings.windows))
        child: Child = ChildUnderNsys(nsys, run.nsys_log, command, environ | variables)
    else:
        child = _start(command, environ | variables)
    with publishing_meanwhile(run, say):
        returncode = child.wait()
    try:
        _finish(run, child, returncode)
    finally:
        exit_like(returncode)


def _start(command: tuple[str, ...], environ: dict[str, str]) -> Child:
    try:
        return Child(command, environ)
    except OSError as error:
        _cannot_start(command[0], None if isinstance(error, FileNotFoundError) else error.strerror)


def _cannot_start(program: str, reason: str | None) -> NoReturn:
    """Exits as a shell would."""
    say(f"error: {program}: {reason or 'command not found'}")
    raise SystemExit(126 if reason else 127)


def _finish(run: RunDirectory, child: Child, returncode: int) -> None:
    try:
        child.accept_signals()
        end_run(run, returncode)
    except KeyboardInterrupt:
        say(f"interrupted; to get the traces: gpuprof finish {run.path}")
    except Exception as error:
        say(f"could not finish the run ({error}); to try again: gpuprof finish {run.path}")
