"""gpuprof status"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.cli.common import Command, long_work, printable, warn_of
from gpuprof_auto.outside.cli.restarts import follow_live_run
from gpuprof_auto.outside.words import in_time

if TYPE_CHECKING:
    from gpuprof_auto.outside.live.serving import SchedulerStatus
    from gpuprof_auto.outside.live.status import RankStatus, Status

_TROUBLES = {
    "stopped": "is stopped by a signal",
    "not_responding": "is not responding: it is frozen, or in a call that holds the GIL",
    "stuck": (
        "is in a long step. This is not yet a hang: its size or long work, such as compilation, may"
        " explain it"
    ),
}
_HELD_BY = {"limit": " behind the limit on running requests", "cache": " for room in the KV cache"}


@click.command(cls=Command)
@click.argument("run", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--watch", is_flag=True, help="Show it again every second, until the run ends.")
@click.option("--check", is_flag=True, help="Print only a hang, and exit with 1 while there is one.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object; with --watch, one a line.")
def status(run: tuple[Path, ...], watch: bool, check: bool, as_json: bool) -> None:
    """Show what each rank of a run is doing now, and which one a hang is waiting for.

    \b
        gpuprof status gpuprof-runs/20261225-184410 --watch
        gpuprof status node0/ node1/ --check

    Give one folder for each host. Rates and step times are those of the last ten seconds.
    """
    if watch and check:
        raise InputError("--check answers once, so it does not go with --watch")
    with long_work(), suppress(KeyboardInterrupt) if watch else nullcontext():
        from gpuprof_auto.outside.evidence.sources import Sources
        from gpuprof_auto.outside.hangs.find import hangs_of, present_hang
        from gpuprof_auto.outside.live.status import read_status

        directories = list(dict.fromkeys(map(follow_live_run, run)))
        if check and not as_json:  # reads no step log while all is well
            hang = present_hang(Sources([directory.path for directory in directories]))
            click.echo(printable("\n".join(hang.lines())) if hang else "no hang")
            raise SystemExit(int(hang is not None))
        problems: list[str] = []
        while True:
            is_marked_ended = all(directory.marked_exit_status() is not None for directory in directories)
            known, problems = problems, []
            found = read_status(directories, problems)
            warn_of(problem for problem in problems if problem not in known)
            if as_json:
                click.echo(json.dumps(msgspec.to_builtins(found), indent=None if watch else 2))
            else:
                if watch and sys.stdout.isatty():
                    click.clear()
                click.echo(printable("\n".join(_describe(found))))
                if found.ranks and not any(rank.alive for rank in found.ranks):
                    hangs = hangs_of(Sources([directory.path for directory in directories]))
                    for fatal in (hang for hang in hangs if hang.ended_the_run):
                        click.echo(printable("\n".join(["", *fatal.lines()])))
            if check:
                raise SystemExit(int(found.hang is not None))
            if not watch or (
                (found.ranks or is_marked_ended) and not any(rank.alive for rank in found.ranks)
            ):
                return
            time.sleep(1)


def _describe(found: "Status") -> Iterator[str]:
    if found.hang:
        yield from (*found.hang.lines(), "")
    if found.startup and found.startup.doing:
        yield f"start-up, {in_time(found.startup.total_ms * 1e6)} after the launch: {found.startup.doing}"
    if not found.ranks:
        yield "no worker has started yet"
    for scheduler in found.schedulers:
        where = f" of pid {scheduler.pid} on {scheduler.host}" if len(found.schedulers) > 1 else ""
        yield f"requests{where}: {'; '.join(_describe_requests(scheduler))}"
    for rank in found.ranks:
        yield from _describe_rank(rank)
    for state, trouble in _TROUBLES.items():
        if state != "stuck" or not found.hang:
            yield from (f"rank {rank.rank} {trouble}" for rank in found.ranks if rank.state == state)


def _describe_requests(scheduler: "SchedulerStatus") -> Iterator[str]:
    yield (
        f"{scheduler.running:,} running, {scheduler.waiting:,}"
        f" waiting{_HELD_BY.get(scheduler.held_by or '', '')}"
    )
    if scheduler.cache_use is not None:
        yield f"KV cache {scheduler.cache_use:.0%} full"
    if (p50_ms := scheduler.ttft_ms.p50) is not None and (p99_ms := scheduler.ttft_ms.p99) is not None:
        yield (
            f"first token p50 {in_time(p50_ms * 1e6)}, p99 {in_time(p99_ms * 1e6)}"
            f" ({scheduler.first_tokens:,} in the last minute)"
        )


def _describe_rank(rank: "RankStatus") -> Iterator[str]:
    state = rank.state.replace("_", " ")
    yield f"rank {rank.rank} ({rank.label}, pid {rank.pid} on {rank.host}): {state}, step {rank.step}"
    for name, stage in rank.stages.items():
        tokens = "" if stage.tokens_per_s is None else f", {stage.tokens_per_s:,.0f} tokens/s"
        yield (
            f"  {name}: {stage.steps_per_s:g} steps/s{tokens}; p50 {stage.p50_ms:.1f} ms, p99"
            f" {stage.p99_ms:.1f} ms"
        )
    if rank.gpu:
        yield f"  GPU: {rank.gpu.description}"
    if rank.armed_windows:
        yield f"  armed: {', '.join(rank.armed_windows)}"
    if rank.open_spans:
        yield "  open: " + " > ".join(f"{span.name} {span.age_s:.3f} s" for span in rank.open_spans)
