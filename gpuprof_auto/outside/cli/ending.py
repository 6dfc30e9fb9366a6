"""How a run ends: under the launcher, under gpuprof watch, and under gpuprof finish."""

import math
import time
from contextlib import suppress
from functools import partial

from gpuprof_auto.outside.cli.common import as_text, long_work, say, say_lines
from gpuprof_auto.outside.finish.finish import finish_locked_run, finish_run
from gpuprof_auto.outside.finish.summary import summarize
from gpuprof_auto.outside.forks import TimedFork
from gpuprof_auto.outside.monitor.disk import make_room
from gpuprof_auto.outside.runs.manifest import Manifest, read_manifest
from gpuprof_auto.outside.runs.processes import read_processes
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.settings.options import Settings

_HISTORY_S = 1
_BEFORE_THE_PAGE_S, _AFTER_SIGTERM_S = 2.5, 4  # whoever sent SIGTERM sends SIGKILL next


def end_run(run: RunDirectory, returncode: int | None = None, closing: Settings | None = None) -> None:
    """`closing` is given when the program has just ended: someone waits, so the page must be quick."""
    with long_work():
        if closing and closing.keep_disk_bytes:
            finish_run(run, returncode, ended=False)  # so that the last captures count
            with suppress(OSError):
                make_room(run, closing.keep_disk_bytes)
        manifest = finish_run(run, returncode)
        _close_history(run, closing)
    say_lines(summarize(run, manifest))
    with long_work():
        screen = _write_report(run, manifest, closing, got_sigterm=False)
    _say_report(run, screen)


def end_run_after_sigterm(run: RunDirectory, returncode: int | None, closing: Settings) -> None:
    """A fork does the long work while the page is written, and is stopped if it is not done in time."""
    began_s = time.monotonic()
    with long_work():
        finishing = TimedFork(partial(finish_run, run, returncode))
        _close_history(run, closing)
        finishing.has_ended_by(began_s + _BEFORE_THE_PAGE_S)
        screen = _write_report(run, read_manifest(run), closing, got_sigterm=True)
        if finishing.has_ended_by(began_s + _AFTER_SIGTERM_S):
            manifest = read_manifest(run)
        else:
            finishing.stop()
            manifest = finish_locked_run(run, returncode, writes_traces=False)
    say_lines(summarize(run, manifest))
    _say_report(run, screen)


def _say_report(run: RunDirectory, screen: str | None) -> None:
    if screen is not None:
        say(f"wrote {run.report}; for the tables: {run.command('report')}\n{screen}")


def _close_history(run: RunDirectory, closing: Settings | None) -> None:
    metrics_file = closing.metrics_file if closing else None
    if metrics_file or run.history_state.exists():
        from gpuprof_auto.outside.monitor.refreshing import refresh_run

        try:
            refresh_run(run, metrics_file, _HISTORY_S if closing else math.inf)
        except OSError as error:
            say(f"warning: the history or the metrics could not be written: {error.strerror} [no-history]")


def _write_report(
    run: RunDirectory, manifest: Manifest, closing: Settings | None, got_sigterm: bool
) -> str | None:
    """Returns its first screen, or None if there is nothing to report on."""
    if not manifest.nsys_reports and not any(log.totals() for log in read_processes(run)):
        return None
    from gpuprof_auto.outside.evidence.sources import Sources
    from gpuprof_auto.outside.history.coverage import EXIT_LIMITS, REPORT_LIMITS, select_period
    from gpuprof_auto.outside.page.write import write_page
    from gpuprof_auto.outside.period import WHOLE_RUN
    from gpuprof_auto.outside.report.build import build_report
    from gpuprof_auto.outside.report.text import first_screen

    limits = EXIT_LIMITS._replace(keeps_last_captures=not got_sigterm) if closing else REPORT_LIMITS
    report, series = build_report(select_period(Sources([run.path]), WHOLE_RUN, limits))
    write_page(run.report, run.path.name, report, series)
    return as_text(first_screen(report))
