"""The report as one page that needs no network."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from gpuprof_auto.outside.files import appear_by_rename
from gpuprof_auto.outside.history import text as history
from gpuprof_auto.outside.report import sections
from gpuprof_auto.outside.report.build import Report, Series
from gpuprof_auto.outside.report.charts import draw_charts
from gpuprof_auto.outside.requests.text import request_table
from gpuprof_auto.outside.tables import format_cell


def write_page(path: Path, title: str, report: Report, series: Series) -> None:
    templates = Environment(
        loader=PackageLoader(__package__, "templates"), autoescape=True, undefined=StrictUndefined
    )
    tables = [request_table(report.requests)] if report.requests else []
    tables += [history.stage_table(report.history)] if report.history else []
    tables += [
        *sections.history_tables(report),
        sections.host_table(report),
        *sections.trace_tables(report),
        *sections.run_tables(report),
    ]
    page = templates.get_template("page.html").render(
        title=title,
        report=report,
        stages=sections.stage_table(report),
        charts=[chart for chart in draw_charts(report, series) if chart.data],
        tables=[*tables, *([report.ranks.table()] if report.ranks else [])],
        files=sections.file_table(report),
        format_cell=format_cell,
        plotly=get_plotlyjs(),
    )
    with appear_by_rename(path) as temporary:
        temporary.write_text(page, "utf-8", "backslashreplace")
