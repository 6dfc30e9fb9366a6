"""gpuprof report"""

import re
from pathlib import Path

import click

from gpuprof_auto.outside.cli.common import (
    ANY_PATH,
    GRAPH_CAPTURES,
    JSON_FLAG,
    PATHS,
    Command,
    long_work,
    print_json,
    say,
    show,
    warn_of,
)
from gpuprof_auto.outside.cli.periods import asked_period, period_options
from gpuprof_auto.outside.cli.restarts import name_newer_runs
from gpuprof_auto.outside.files import check_output

_MOST_ROWS = 12


def _parse_peak(text: str) -> float:
    if not re.fullmatch(r"([1-9]\d{0,2}(,\d{3})+|\d{1,9})(\.\d+)?", text.strip()) or not float(
        text.replace(",", "")
    ):
        raise click.BadParameter(f"expected a number above 0, such as 4800, not {text!r}")
    return float(text.replace(",", ""))


@click.command(cls=Command)
@PATHS
@JSON_FLAG
@click.option("--html", metavar="FILE", type=ANY_PATH, help="Also write a page with charts.")
@period_options
@GRAPH_CAPTURES
@click.option(
    "--model", metavar="CONFIG", type=ANY_PATH, help="The model's config.json or folder, for a bare trace."
)
@click.option("--device", metavar="NAME", help="The GPU, such as H200, where the input does not say.")
@click.option("--peak-gbps", metavar="N", type=_parse_peak, help="Its memory bandwidth, in GB/s.")
@click.option(
    "--peak-tflops", metavar="N", type=_parse_peak, help="Its dense TFLOP/s, in the model's precision."
)
@click.option(
    "--tp",
    metavar="N",
    type=click.IntRange(1, 4096),
    help="The tensor-parallel size, where the traces do not say.",
)
def report(
    paths: tuple[Path, ...],
    as_json: bool,
    html: Path | None,
    graph_captures: tuple[Path, ...],
    model: Path | None,
    device: str | None,
    peak_gbps: float | None,
    peak_tflops: float | None,
    tp: int | None,
    **when: str | None,
) -> None:
    """Say where the time went, by stage, and why steps stalled.

    \b
        gpuprof report gpuprof-runs/20261225-184410
        gpuprof report gpuprof-runs/20261225-184410 --since 'tue 03:10' --until 'tue 03:15'
        gpuprof report /tmp/sglang-traces --html report.html
        gpuprof report decode.json.gz --graph-capture capture.json.gz --model Qwen3-8B/

    A PATH is a run directory, a folder of traces, or a torch, RPD, rocpd or Nsight file. It exits with 3 if
    there is nothing to report on.
    """
    name_newer_runs(paths)
    with long_work():
        from gpuprof_auto.outside.evidence.sources import Sources
        from gpuprof_auto.outside.graphs.library import GraphLibrary
        from gpuprof_auto.outside.history.coverage import select_period
        from gpuprof_auto.outside.limits.answer import Given
        from gpuprof_auto.outside.limits.config import read_config
        from gpuprof_auto.outside.report.build import build_report
        from gpuprof_auto.outside.report.text import whole_text

        given = Given(read_config(model) if model else None, device, peak_gbps, peak_tflops, tp)
        sources = Sources(paths, GraphLibrary(graph_captures))
        if html:
            check_output(html, [*sources.files, *graph_captures, *filter(None, [model])])
        result, series = build_report(select_period(sources, asked_period(sources, **when)), given)
        sources.graphs.check_given()
        if html:
            from gpuprof_auto.outside.page.write import write_page

            write_page(html, ", ".join(map(str, paths)), result, series)
            say(f"wrote {html}")
    warn_of(
        [*result.notes, *(f"{trace.file}: {repair}" for trace in result.traces for repair in trace.repairs)]
    )
    if as_json:
        print_json(result)
    else:
        show(whole_text(result), _MOST_ROWS)
    raise SystemExit(0 if result.stages or result.work or result.history or result.hangs else 3)
