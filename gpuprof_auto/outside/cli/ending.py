"""How a run ends, under the launcher and under gpuprof finish."""

from gpuprof_auto.outside.cli.common import as_text, long_work, say, say_lines
from gpuprof_auto.outside.finish.finish import finish_run
from gpuprof_auto.outside.finish.summary import summarize
from gpuprof_auto.rundir.layout import RunDirectory


def end_run(run: RunDirectory, returncode: int | None = None) -> None:
    with long_work():
        manifest = finish_run(run, returncode)
    say_lines(summarize(run, manifest))
    if any(worker.steps for worker in manifest.ranks) or manifest.nsys_reports:
        with long_work():
            screen = _write_report(run)
        say(f"wrote {run.report}; for the tables: gpuprof report {run.path}\n{screen}")


def _write_report(run: RunDirectory) -> str:
    from gpuprof_auto.outside.evidence.sources import Sources
    from gpuprof_auto.outside.report.build import build_report
    from gpuprof_auto.outside.report.page import write_page
    from gpuprof_auto.outside.report.text import first_screen

    report, series = build_report(Sources([run.path]))
    write_page(run.report, run.path.name, report, series)
    return as_text(first_screen(report))
