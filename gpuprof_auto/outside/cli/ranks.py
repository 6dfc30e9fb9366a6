"""gpuprof ranks"""

from pathlib import Path

import click

from gpuprof_auto.outside.cli.common import JSON_FLAG, PATHS, Command, long_work, print_json, show, warn_of
from gpuprof_auto.outside.cli.periods import asked_period, period_options
from gpuprof_auto.outside.cli.restarts import name_newer_runs

_EXIT_STATUS = {"healthy": 0, "slow_rank": 1, "not_enough_evidence": 3}
_MOST_ROWS = 16


@click.command(cls=Command)
@PATHS
@period_options
@JSON_FLAG
def ranks(paths: tuple[Path, ...], as_json: bool, **when: str | None) -> None:
    """Say which rank is slow, and whether its GPU, its host or its load is the cause.

    \b
        gpuprof ranks gpuprof-runs/20261225-184410
        gpuprof ranks node0/ node1/

    A PATH is a run directory, a folder of traces, or a torch, RPD or Nsight file. It exits with 1 if a rank
    is slow, and with 3 if there is not enough evidence.
    """
    name_newer_runs(paths)
    with long_work():
        from gpuprof_auto.outside.evidence.sources import Sources
        from gpuprof_auto.outside.history.coverage import RANKS_AND_REQUESTS_LIMITS, select_period
        from gpuprof_auto.outside.ranks.compare import judge_ranks
        from gpuprof_auto.outside.report.history import describe_lateness

        sources = Sources(paths)
        part, _, answer_period, _, history = select_period(
            sources, asked_period(sources, **when), RANKS_AND_REQUESTS_LIMITS
        )
        verdict = judge_ranks(part)
    warn_of(sources.problems)
    if as_json:
        print_json(verdict, period=answer_period, history=history and {"lateness": history.lateness})
    else:
        earlier = describe_lateness(history) if history else None
        show(
            [
                *verdict.lines(),
                earlier or "",
                answer_period.sentence if answer_period else "",
                verdict.table(),
            ],
            _MOST_ROWS,
        )
    raise SystemExit(_EXIT_STATUS[verdict.verdict])
