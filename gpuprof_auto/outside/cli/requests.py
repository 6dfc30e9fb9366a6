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
from gpuprof_auto.outside.cli.runs import name_newer_runs

_MOST_LISTED = 10_000


@click.command(cls=Command)
@click.argument("paths", metavar="RUN...", nargs=-1, required=True, type=ANY_PATH)
@click.option(
    "--slowest", metavar="N", type=click.IntRange(min=1), default=20, help="How many to list. Default: 20."
)
@click.option("--id", "request_id", metavar="ID", help="Only this request, by the id that its client knows.")
@JSON_FLAG
def requests(paths: tuple[Path, ...], slowest: int, request_id: str | None, as_json: bool) -> None:
    """Say why requests were slow: where each spent its time, and what held it up.

    \b
        gpuprof requests gpuprof-runs/20261225-184410
        gpuprof requests node0/ node1/ --id chatcmpl-8f3a

    It works while the server runs. It exits with 3 if the run has no record of requests.
    """
    name_newer_runs(paths)
    with long_work():
        from gpuprof_auto.outside.evidence.sources import Sources
        from gpuprof_auto.outside.requests.answer import describe_requests
        from gpuprof_auto.outside.requests.served import read_served
        from gpuprof_auto.outside.requests.text import requests_text

        served = read_served(sources := Sources(paths))
        rows = None if request_id is None else served.rows_with_id(request_id)
        if rows is not None and len(served) and not len(rows):
            raise InputError(
                f"no request has the id {request_id!r}; without --id, the slowest are listed with theirs"
            )
        if min(slowest, len(served if rows is None else rows)) > _MOST_LISTED:
            raise InputError(f"--slowest {slowest}: at most {_MOST_LISTED:,} requests can be listed")
        answer = describe_requests(served, sources, slowest, rows)
    warn_of([*sources.problems, *(answer.notes if answer.count else ())])
    if as_json:
        print_json(answer)
    elif answer.count:
        show(requests_text(answer, shows_tails=rows is None), slowest)
    if not answer.count:
        say("; ".join(answer.notes))
        raise SystemExit(3)
