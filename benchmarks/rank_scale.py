"""What `gpuprof ranks` costs on simulated step logs of 10,000 steps, for 1,024 ranks beside 128."""

import sys
import tempfile
from pathlib import Path

from benchmarks.processes import Cost, cost_of
from benchmarks.ratios import Ratio, print_ratios
from tests.support.programs import BIN
from tests.support.simulated_logs import in_lockstep, jittered, write_ranks

STEPS = 10_000


def cost_of_judging(ranks: int) -> Cost:
    forward, schedule = jittered(10, (ranks, STEPS)), jittered(1, (ranks, STEPS), seed=1)
    schedule[ranks // 3] += 2
    with tempfile.TemporaryDirectory() as name:
        run = write_ranks(Path(name), in_lockstep(forward, schedule))
        return cost_of(BIN / "gpuprof", "ranks", run, status=1)


if __name__ == "__main__":
    few, many = cost_of_judging(128), cost_of_judging(1024)
    ratios = [
        Ratio("1,024 ranks: CPU", many.cpu_s, few.cpu_s, "s", below=round(8 * 1.25 * few.cpu_s)),
        Ratio("1,024 ranks: memory", many.peak_mb, few.peak_mb, "MB", below=2000),
    ]
    sys.exit(not print_ratios("With 128 ranks", ratios))
