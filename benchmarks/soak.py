"""Real SGLang for 20 minutes under concurrent requests, with a live capture every 10 seconds.

A failed request or capture ends it. The argument, if any, is another number of minutes.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.ratios import Ratio, print_ratios
from tests.engines import sglang
from tests.engines.servers import traffic
from tests.support.models import save_tiny_llama
from tests.support.programs import RunFolder

PERIOD_S = 10
WINDOWS = (["decode:5"], ["prefill:1,decode:3", "--light"], ["any:4", "--record-shapes"])


class Use(NamedTuple):
    memory_mb: float
    open_files: int


def use_of(process: psutil.Process) -> Use:
    """Without mapped files: the step log is one, of a fixed size, and its pages are touched as it fills."""
    memory = process.memory_info()
    return Use((memory.rss - memory.shared) / 1e6, process.num_fds())


def soak(folder: Path, minutes: float) -> dict[str, list[Use]]:
    run, model = RunFolder(folder / "run"), save_tiny_llama(folder / "model")
    with sglang.serving("1.0.1", model, folder, launcher=["gpuprof-run", "-o", run.directory]) as server:
        pids = {"The scheduler": run.status()[0]["pid"], "The launcher": server.process.pid}
        uses: dict[str, list[Use]] = {name: [] for name in pids}
        with traffic(lambda: len(server.generate([5, 6, 7], 50)) == 50, clients=4) as answered:
            for _, windows in zip(range(round(minutes * 60 / PERIOD_S)), cycle(WINDOWS)):
                next_s = time.monotonic() + PERIOD_S
                run.gpuprof("capture", *windows)
                time.sleep(max(next_s - time.monotonic(), 0))
                for name, pid in pids.items():
                    uses[name].append(use_of(psutil.Process(pid)))
        server.stop()
    assert not run.manifest["hangs"], run.manifest["hangs"]
    assert not run.warnings and {status for status, _ in run.captured()} == {"complete"}
    print(f"{len(answered):,} requests and {len(run.captured())} captures, none failed, and no hang\n")
    return uses


def growth(name: str, uses: list[Use]) -> Iterator[Ratio]:
    """Medians of the last quarter against the second, by when the profiler has made its buffers."""
    quarter = len(uses) // 4
    early, late = (
        Use(*map(statistics.median, zip(*part, strict=True)))
        for part in (uses[quarter : 2 * quarter], uses[-quarter:])
    )
    yield Ratio(
        f"{name}: memory", late.memory_mb, early.memory_mb, "MB", below=round(1.02 * early.memory_mb + 1)
    )
    yield Ratio(f"{name}: open files", late.open_files, early.open_files, "files", below=early.open_files + 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        measured = soak(Path(name), float(sys.argv[1]) if sys.argv[1:] else 20)
    ratios = [ratio for process, uses in measured.items() for ratio in growth(process, uses)]
    sys.exit(not print_ratios("Ten minutes earlier", ratios))
