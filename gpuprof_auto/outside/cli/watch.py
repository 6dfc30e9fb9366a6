"""gpuprof watch"""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.cli.common import (
    ANY_PATH,
    Command,
    environment_with,
    keep_libraries_light,
    options_for,
    say,
)
from gpuprof_auto.outside.files import check_metrics_file, lock_for_life
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.settings.options import WATCH_OPTIONS, load_settings

_GONE_S = 5  # a program may hand over to a process that has yet to start


@click.command(cls=Command)
@click.argument("folder", metavar="RUN", type=ANY_PATH)
@options_for(WATCH_OPTIONS)
def watch(folder: Path, **flags: Any) -> None:
    """Do the launcher's work for a run that has none: traces, history, metrics, GPU health and hangs.

    \b
        gpuprof watch /runs/llm --metrics-file /var/lib/node_exporter/gpuprof.prom &
        GPUPROF_DIR=/runs/llm vllm serve Qwen/Qwen3-8B

    It waits for a live run there, and finishes it when its processes have ended. It never signals them.
    """
    from gpuprof_auto.outside.cli.ending import end_run, end_run_after_sigterm
    from gpuprof_auto.outside.monitor.duties import monitoring
    from gpuprof_auto.outside.runs.manifest import read_manifest
    from gpuprof_auto.outside.runs.restarts import live_run

    settings, run = load_settings(environment_with(flags)), RunDirectory(folder.absolute())
    if settings.metrics_file:
        check_metrics_file(settings.metrics_file)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder: give the one that GPUPROF_DIR names")
    keep_libraries_light()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not _is_live(live_run(run)):
            say(f"waiting for a run in {run.path}")
        while not _is_live(live_run(run)):
            time.sleep(0.5)
    except KeyboardInterrupt:
        return
    read_manifest(run := live_run(run))
    if run.has_launcher():
        raise InputError(f"a launcher or another gpuprof watch already does this work for {run.path}")
    lock_for_life(run.launcher_lock)
    say(f"watching {run.path}")
    got_sigterm = True
    with monitoring(run, settings, say), suppress(KeyboardInterrupt):
        _wait_for_end(run)
        got_sigterm = False
    if _is_live(run):
        say(f"stopped watching; the run goes on. Afterwards: {run.command('finish')}")
    elif got_sigterm:
        end_run_after_sigterm(run, None, settings)
    else:
        end_run(run, closing=settings)


def _wait_for_end(run: RunDirectory) -> None:
    seen_s = time.monotonic()
    while time.monotonic() - seen_s < _GONE_S:
        time.sleep(1)
        if _is_live(run):
            seen_s = time.monotonic()


def _is_live(run: RunDirectory) -> bool:
    from gpuprof_auto.outside.runs.heartbeat import may_be_alive

    return any(may_be_alive(folder, time.time_ns()) for folder in run.process_folders())
