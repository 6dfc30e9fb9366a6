"""What gpuprof-run does. Once the settings are accepted, nothing of ours keeps the program from running."""

import os
import shutil
import signal
from contextlib import suppress
from functools import partial
from typing import NoReturn

from gpuprof_auto.outside.cli.common import keep_libraries_light, say
from gpuprof_auto.outside.cli.ending import end_run, end_run_after_sigterm
from gpuprof_auto.outside.files import check_metrics_file, create_private, lock_for_life
from gpuprof_auto.outside.launch.afterwards import work_afterwards
from gpuprof_auto.outside.launch.child import Child, exit_like
from gpuprof_auto.outside.launch.environment import NoRunDirectory, prepare_run, tell_outer_run
from gpuprof_auto.outside.launch.nsys import ChildUnderNsys, find_nsys, nsys_command
from gpuprof_auto.outside.monitor.duties import monitoring
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.settings.activities import is_under_nsys
from gpuprof_auto.settings.options import Settings, load_settings


def launch(command: tuple[str, ...], environ: dict[str, str]) -> NoReturn:
    settings = load_settings(environ)
    if shutil.which(command[0]) is None:
        is_there = os.sep in command[0] and os.access(command[0], os.F_OK)
        _cannot_start(command[0], "not an executable file" if is_there else None)
    if settings.disable:
        exit_like(_start(command, environ).wait())
    if settings.metrics_file:
        check_metrics_file(settings.metrics_file)
    try:
        run, child = _start_profiled(command, environ, settings)
    except NoRunDirectory as error:
        say(warning := f"warning: the program runs unprofiled: {error} [cannot-write]")
        returncode = _start(command, environ | {"GPUPROF_DISABLE": "1"}).wait()
        say(warning.replace("runs", "ran", 1))
        exit_like(returncode)
    keep_libraries_light()
    with monitoring(run, settings, say):
        returncode = child.wait()
    try:
        with suppress(OSError):
            create_private(run.exit_marker(returncode))
        if failure := work_afterwards(
            partial(_finish, run, returncode, settings, child.got_sigterm), child.inherited
        ):
            _say_unfinished(
                run, signal.strsignal(-failure) if failure < 0 else f"it exited with status {failure}"
            )
    except OSError as error:
        _say_unfinished(run, error.strerror)
    finally:
        exit_like(returncode)


def _start_profiled(
    command: tuple[str, ...], environ: dict[str, str], settings: Settings
) -> tuple[RunDirectory, Child]:
    starts_nsys = settings.nsys and not is_under_nsys(environ)
    if starts_nsys:
        find_nsys(environ)
    elif settings.nsys:
        say("already under nsys: NVTX is on, torch's profiler is off, and windows call cudaProfilerStart")
    run, variables = prepare_run(settings, environ, command)
    lock_for_life(run.launcher_lock)
    tell_outer_run(os.environ, run)
    if settings.windows:
        say(f"writing to {run.path}; capturing {','.join(map(str, settings.windows))}")
    else:
        live = run.command("capture", "decode:5")
        say(f"writing to {run.path}; to capture at any time: {live}")
    if starts_nsys:
        nsys = nsys_command(environ, run, bool(settings.windows))
        return run, ChildUnderNsys(nsys, run.nsys_log, command, environ | variables)
    return run, _start(command, environ | variables)


def _start(command: tuple[str, ...], environ: dict[str, str]) -> Child:
    try:
        return Child(command, environ)
    except OSError as error:
        _cannot_start(command[0], None if isinstance(error, FileNotFoundError) else error.strerror)


def _cannot_start(program: str, reason: str | None) -> NoReturn:
    """Exits as a shell would."""
    say(f"error: {program}: {reason or 'command not found'}")
    raise SystemExit(126 if reason else 127)


def _finish(run: RunDirectory, returncode: int, settings: Settings, got_sigterm: bool) -> None:
    try:
        if run.processes.is_dir():
            end = end_run_after_sigterm if got_sigterm else end_run
            end(run, returncode, settings)
        else:
            say(f"warning: {run.path} is gone, and with it the step logs and captures [cannot-write]")
    except KeyboardInterrupt:
        say(f"interrupted; to get the traces: {run.command('finish')}")
    except Exception as error:
        _say_unfinished(run, str(error) or type(error).__name__)


def _say_unfinished(run: RunDirectory, reason: str | None) -> None:
    say(f"could not finish the run ({reason}); to try again: {run.command('finish')}")
