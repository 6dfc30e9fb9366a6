"""gpuprof report"""

from pathlib import Path

import click

from gpuprof_auto.outside.cli.common import (
    ANY_PATH,
    JSON_FLAG,
    PATHS,
    Command,
    long_work,
    print_json,
    say,
    show,
    warn_of,
)
from gpuprof_auto.outside.cli.runs import name_newer_runs
from gpuprof_auto.outside.files import check_output

_MOST_ROWS = 12


@click.command(cls=Command)
@PATHS
@JSON_FLAG
@click.option("--html", metavar="FILE", type=ANY_PATH, help="Also write a page with charts.")
def report(paths: tuple[Path, ...], as_json: bool, html: Path | None) -> None:
    """Say where the time went, by stage, and why steps stalled.

    \b
        gpuprof report gpuprof-runs/20261225-184410
        gpuprof report /tmp/sglang-traces --html report.html

    A PATH is a run directory, a folder of traces, or a torch, RPD or Nsight file. It exits with 3 if there is
    nothing to report on.
    """
    name_newer_runs(paths)
    with long_work():
        from gpuprof_auto.outside.evidence.sources import Sources
        from gpuprof_auto.outside.report.build import build_report
        from gpuprof_auto.outside.report.text import whole_text

        sources = Sources(paths)
        if html:
            check_output(html, sources.files)
        result, series = build_report(sources)
        if html:
            from gpuprof_auto.outside.report.page import write_page

            write_page(html, ", ".join(map(str, paths)), result, series)
            say(f"wrote {html}")
    warn_of(
        [*result.notes, *(f"{trace.file}: {repair}" for trace in result.traces for repair in trace.repairs)]
    )
    if as_json:
        print_json(result)
    else:
        show(whole_text(result), _MOST_ROWS)
    raise SystemExit(0 if result.stages or result.work else 3)
