"""The report for a terminal."""

from collections.abc import Iterator

from gpuprof_auto.outside.ranks.verdict import SLOW_RANK
from gpuprof_auto.outside.report import history, sections
from gpuprof_auto.outside.report.build import Report
from gpuprof_auto.outside.requests.text import headline, request_table
from gpuprof_auto.outside.tables import Table, bullet

_MOST_GROUPS = 12
_MOST_FRAMES = 5
_LONG_START_MS = 20_000


def first_screen(report: Report) -> Iterator[str | Table]:
    yield report.period.sentence if report.period else ""
    findings = report.findings
    if report.history and report.stages:
        for finding in (finding for finding in findings if finding.is_of_whole_period):
            yield from bullet(finding.sentence, finding.next_step)
        yield "In the latest steps:"
        findings = [finding for finding in findings if not finding.is_of_whole_period]
    for finding in findings:
        yield from bullet(finding.sentence, finding.next_step)
    if report.ranks and report.ranks.verdict != SLOW_RANK:
        yield from bullet(f"Ranks: {' '.join(report.ranks.lines())}")
    if report.requests:
        yield from bullet(headline(report.requests))
    if report.startup and report.startup.total_ms > _LONG_START_MS:
        yield from bullet(f"Start-up took {report.startup.describe()}.")
    yield sections.stage_table(report)
    yield _captured_steps(report)
    if report.history:
        yield history.stage_table(report.history)


def whole_text(report: Report) -> Iterator[str | Table]:
    yield from first_screen(report)
    if report.requests:
        yield request_table(report.requests)
    yield from _stalls(report)
    yield from sections.history_tables(report)
    yield sections.host_table(report)
    yield from sections.trace_tables(report)
    yield from sections.run_tables(report)
    yield sections.file_table(report)


def _captured_steps(report: Report) -> str:
    counts = [
        f"{s.captured_steps:,} {name}"
        for name, s in report.stages.items()
        if s.captured_steps and not s.profiled
    ]
    return (
        f"Captured steps are left out, since the profiler slows them: {', '.join(counts)}." if counts else ""
    )


def _stalls(report: Report) -> Iterator[str]:
    groups = report.stall_groups
    yield "\nStalls" if groups else ""
    for group in groups[:_MOST_GROUPS]:
        yield group.describe()
        yield from (f"    {frame}" for frame in (group.longest.stack or "").splitlines()[:_MOST_FRAMES])
    yield f"... and {len(groups) - _MOST_GROUPS} more kinds" if len(groups) > _MOST_GROUPS else ""
