"""Which sections a page has, in which order, and writing them."""

from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuprof_auto.outside.evidence.activity import LogActivity
from gpuprof_auto.outside.files import appear_by_rename
from gpuprof_auto.outside.page.blocks import Chart, Section
from gpuprof_auto.outside.page.cards import cards_of
from gpuprof_auto.outside.page.files import file_section
from gpuprof_auto.outside.page.history import history_section
from gpuprof_auto.outside.page.overview import commands_of, facts_of
from gpuprof_auto.outside.page.ranks import rank_section
from gpuprof_auto.outside.page.requests import request_section
from gpuprof_auto.outside.page.run import capture_section, health_section, startup_section
from gpuprof_auto.outside.page.stalls import hang_section, stall_section
from gpuprof_auto.outside.page.steps import host_section, step_section
from gpuprof_auto.outside.page.work import work_sections
from gpuprof_auto.outside.report.build import Report, Series

_PLOTLY_TAG = b'<script id="plotly">'  # filled in as bytes, since decoding its megabytes takes time


def write_page(path: Path, title: str, report: Report, series: Series) -> None:
    page = render_page(path.parent, title, report, series).encode("utf-8", "backslashreplace")
    before, tag, after = page.partition(_PLOTLY_TAG)
    with appear_by_rename(path) as temporary:
        temporary.write_bytes(b"".join([before, tag, _plotly_script(), after]) if tag else page)


def render_page(folder: Path, title: str, report: Report, series: Series) -> str:
    sections = [
        replace(section, blocks=blocks)
        for section in [*_sections(report, series), file_section(report, series, folder)]
        if (blocks := list(filter(None, section.blocks)))
    ]
    every_block = [block for section in sections for block in section.blocks]
    charts = {block.id: vars(block) for block in every_block if isinstance(block, Chart)}
    templates = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # each template runs once
    )
    return templates.get_template("page.html").render(
        title=title,
        report=report,
        facts=facts_of(report, series),
        commands=commands_of(series),
        cards=cards_of(report, series, {one.id for one in (*sections, *every_block)}),
        sections=sections,
        charts=charts,
    )


def _sections(report: Report, series: Series) -> list[Section]:
    """A run opens on its requests and its time, and bare traces on what is inside a step."""
    over_time = [hang_section(report, series)]
    if series.summaries:
        over_time.append(history_section(report, series.summaries))
    if report.requests and series.served:
        over_time.append(request_section(report.requests, series.served))
    over_time += [step_section(report, series), stall_section(report, series)]
    ranks = [rank_section(report.ranks, series)] if report.ranks and report.ranks.ranks else []
    work = list(work_sections(report, series))
    is_run = series.summaries or any(isinstance(leader, LogActivity) for leader in series.leaders)
    return [
        *([*over_time, *ranks, *work] if is_run else [*work, *ranks, *over_time]),
        host_section(report),
        health_section(report, series),
        startup_section(report),
        capture_section(report),
    ]


def _plotly_script() -> bytes:
    return (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
