"""gpuprof preflight"""

import importlib.util
import os

import click

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside import progress
from gpuprof_auto.outside.cli.common import JSON_FLAG, Command, print_json, show
from gpuprof_auto.outside.tables import Table
from gpuprof_auto.preflight.compare import THRESHOLD, Preflight
from gpuprof_auto.preflight.measure import TIMEOUT_S

_UNITS = {
    "matmul": ("TFLOP/s", 1e12),
    "increment": ("GB/s", 1e9),
    "host_to_device": ("GB/s", 1e9),
    "host_cpu": ("loops/s", 1),
}


@click.command(cls=Command)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1, min_open=True),
    default=THRESHOLD,
    help=f"A rank under this share of the fastest's speed is slow. Default: {THRESHOLD}.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=TIMEOUT_S,
    metavar="SECONDS",
    help=f"How long to wait for a rank. Default: {TIMEOUT_S:g}.",
)
@JSON_FLAG
def preflight(threshold: float, timeout: float, as_json: bool) -> None:
    """Benchmark every local device, or every rank of a job, and name the slow ones.

    \b
        gpuprof preflight
        torchrun --nnodes 2 --nproc-per-node 8 ... -m gpuprof_auto preflight

    It exits with 1 if a rank is slow, missing or cannot be measured.
    """
    from gpuprof_auto.preflight.group import measure_launched_ranks, measure_local_devices

    if importlib.util.find_spec("torch") is None:
        raise InputError("preflight needs torch: run it in the server's environment")
    rank, world_size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if rank.isdecimal() and world_size.isdecimal():
        result = measure_launched_ranks(int(rank), int(world_size), threshold, timeout)
        if int(rank) != result.ranks[0].rank:  # torchrun kills all ranks once one fails, the speaker too
            return
    else:
        with progress.shown():
            result = measure_local_devices(
                threshold, timeout, lambda *done: progress.report("measuring", *done)
            )
    if as_json:
        print_json(result)
    else:
        show([_table(result), *result.sentences()])
    raise SystemExit(int(bool(result.missing_ranks) or any(r.slow or r.error for r in result.ranks)))


def _table(result: Preflight) -> Table:
    rows = []
    for rank in result.ranks:
        speeds = [
            f"{rank.relative_speed[test]:.2f} ({rank.rates[test] / scale:,.4g} {unit})"
            if test in rank.rates
            else None
            for test, (unit, scale) in _UNITS.items()
        ]
        clocks = ", ".join(f"{name} {mhz}" for name, mhz in rank.clocks_mhz.items())
        rows.append(
            [rank.rank, rank.host, rank.device, *speeds, clocks, ", ".join(rank.throttle_reasons), rank.uuid]
        )
    return Table(
        "Speed against the fastest", ["rank", "host", "device", *_UNITS, "MHz", "throttled", "UUID"], rows
    )
