"""gpuprof requests"""

from pathlib import Path

import click

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.cli.common import (
    ANY_PATH,
    JSON_FLAG,
    Command,
    long_work,
    print_json,
    say,
    show,
    warn_of,
)
from gpuprof_auto.outside.cli.periods import asked_period, period_options
from gpuprof_auto.outside.cli.restarts import name_newer_runs

_MOST_LISTED = 10_000


@click.command(cls=Command)
@click.argument("paths", metavar="RUN...", nargs=-1, required=True, type=ANY_PATH)
@click.option(
    "--slowest", metavar="N", type=click.IntRange(min=1), default=20, help="How many to list. Default: 20."
)
@click.option("--id", "request_id", metavar="ID", help="Only this request, by the id that its client knows.")
@period_options
@JSON_FLAG
def requests(
    paths: tuple[Path, ...], slowest: int, request_id: str | None, as_json: bool, **when: str | None
) -> None:
    """Say why requests were slow: where each spent its time, and what held it up.

    \b
        gpuprof requests gpuprof-runs/20261225-184410
        gpuprof requests node0/ node1/ --id chatcmpl-8f3a

    It works while the server runs. It exits with 3 if the run has no record of requests.
    """
    name_newer_runs(paths)
    with long_work():
        from gpuprof_auto.outside.evidence.sources import Sources
        from gpuprof_auto.outside.history.coverage import RANKS_AND_REQUESTS_LIMITS, select_period
        from gpuprof_auto.outside.report.history import request_table
        from gpuprof_auto.outside.requests.answer import describe_requests
        from gpuprof_auto.outside.requests.served import read_served
        from gpuprof_auto.outside.requests.text import requests_text

        sources = Sources(paths)
        sources, _, answer_period, _, history = select_period(
            sources, asked_period(sources, **when), RANKS_AND_REQUESTS_LIMITS
        )
        served = read_served(sources)
        rows = None if request_id is None else served.rows_with_id(request_id)
        if rows is not None and len(served) and not len(rows):
            since = f" since {answer_period.every_step_since}" if answer_period and history else ""
            raise InputError(
                f"no request{since} has the id {request_id!r}; without --id, the slowest are listed with"
                " theirs"
            )
        if min(slowest, len(served if rows is None else rows)) > _MOST_LISTED:
            raise InputError(f"--slowest {slowest}: at most {_MOST_LISTED:,} requests can be listed")
        answer = describe_requests(served, sources, slowest, rows)
    warn_of([*sources.problems, *(answer.notes if answer.count else ())])
    history = history if history and history.requests.count and rows is None else None
    if as_json:
        print_json(answer, period=answer_period, history=history and history.requests)
    elif answer.count or history:
        parts = [*(requests_text(answer, shows_tails=rows is None) if answer.count else ())]
        if history:
            parts.append(request_table(history))
        show([*parts, answer_period.sentence if answer_period else ""], slowest)
    if not answer.count and not history:
        say("; ".join(answer.notes))
        raise SystemExit(3)
