"""gpuprof diff"""

import re
from dataclasses import replace
from pathlib import Path

import click

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.cli.common import (
    ANY_PATH,
    GRAPH_CAPTURES,
    JSON_FLAG,
    Command,
    long_work,
    print_json,
    show,
    warn_of,
)
from gpuprof_auto.outside.cli.restarts import name_newer_runs

_MOST_ROWS = 10


@click.command(cls=Command)
@click.argument("old", type=ANY_PATH)
@click.argument("new", type=ANY_PATH)
@click.option(
    "--fail-above",
    metavar="3%",
    help="Exit with 1 on a regression above this, and with 3 if one cannot be ruled out.",
)
@JSON_FLAG
@GRAPH_CAPTURES
def diff(
    old: Path, new: Path, fail_above: str | None, as_json: bool, graph_captures: tuple[Path, ...]
) -> None:
    """Say what changed between two runs, at the same stage, batch size and context.

    \b
        gpuprof diff runs/before runs/after --fail-above 3%

    Each is a run directory, a folder of traces, or a trace. It exits with 3 if their loads do not overlap.
    """
    limit = None if fail_above is None else _parse_share(fail_above)
    name_newer_runs([old, new])
    with long_work():
        from gpuprof_auto.outside.diff import gate
        from gpuprof_auto.outside.diff.compare import compare
        from gpuprof_auto.outside.diff.text import diff_text
        from gpuprof_auto.outside.evidence.sources import Sources
        from gpuprof_auto.outside.graphs.library import GraphLibrary

        graphs = GraphLibrary(graph_captures)
        result = compare(before := Sources([old], graphs), after := Sources([new], graphs))
        graphs.check_given()
        result = replace(result, gate=None if limit is None else gate.judge(result, limit))
    warn_of(before.problems + after.problems)
    if as_json:
        print_json(result)
    else:
        show(diff_text(result), _MOST_ROWS)
    if result.gate:
        raise SystemExit({gate.PASSED: 0, gate.FAILED: 1, gate.UNDECIDED: 3}[result.gate.verdict])
    raise SystemExit(0 if result.stages else 3)


def _parse_share(text: str) -> float:
    found = re.fullmatch(r"\s*\+?(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)
    if not found:
        raise InputError(f"--fail-above {text!r}: expected a percentage, such as 3% or 2.5%")
    if 0 < (percent := float(found[1])) < 1 and not found[2]:
        raise InputError(f"--fail-above {text!r} is ambiguous: write {percent:g}% or {100 * percent:g}%")
    return percent / 100
