"""gpuprof status"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuprof_auto.outside.cli.common import Command, long_work, printable, warn_of
from gpuprof_auto.outside.cli.runs import follow_live_run

if TYPE_CHECKING:
    from gpuprof_auto.outside.live.status import RankStatus

_TROUBLES = {
    "stopped": "is stopped by a signal",
    "not_responding": "is not responding: it is frozen, or in a call that holds the GIL",
    "stuck": "is stuck in a step, or waits there for another rank",
}


@click.command(cls=Command)
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--watch", is_flag=True, help="Show it again every second, until the run ends.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object; with --watch, one a line.")
def status(run: Path, watch: bool, as_json: bool) -> None:
    """Show what each rank of a run is doing now.

    \b
        gpuprof status gpuprof-runs/20261225-184410 --watch

    Rates and latencies are those of the last ten seconds.
    """
    with long_work(), suppress(KeyboardInterrupt):
        from gpuprof_auto.outside.live.status import read_status

        directory = follow_live_run(run)
        problems: list[str] = []
        while True:
            is_marked_ended = directory.marked_exit_status() is not None
            known, problems = problems, []
            ranks = read_status(directory, problems)
            warn_of(problem for problem in problems if problem not in known)
            if as_json:
                click.echo(
                    json.dumps({"schema": 1, "ranks": list(map(asdict, ranks))}, indent=None if watch else 2)
                )
            else:
                if watch and sys.stdout.isatty():
                    click.clear()
                click.echo(printable("\n".join(_describe(ranks))))
            if not watch or ((ranks or is_marked_ended) and not any(rank.alive for rank in ranks)):
                return
            time.sleep(1)


def _describe(ranks: list["RankStatus"]) -> Iterator[str]:
    if not ranks:
        yield "no worker has started yet"
    for rank in ranks:
        state = rank.state.replace("_", " ")
        yield f"rank {rank.rank} ({rank.label}, pid {rank.pid} on {rank.host}): {state}, step {rank.step}"
        if rank.stage_mix:
            mix = ", ".join(f"{share:.0%} {stage}" for stage, share in rank.stage_mix.items())
            yield f"  {rank.steps_per_s:g} steps/s; {mix}; p50 {rank.p50_ms:.1f} ms, p99 {rank.p99_ms:.1f} ms"
        if rank.armed_windows:
            yield f"  armed: {', '.join(rank.armed_windows)}"
        if rank.open_spans:
            yield "  open: " + " > ".join(f"{span.name} {span.age_s:.3f} s" for span in rank.open_spans)
    for state, trouble in _TROUBLES.items():
        yield from (f"rank {rank.rank} {trouble}" for rank in ranks if rank.state == state)
