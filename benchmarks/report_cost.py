"""What a report costs: on traces beside HolisticTraceAnalysis, and on a million steps beside ten thousand.

The argument is a real torch trace, from which the ranks are made.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.large_traces import write_ranks
from benchmarks.processes import cost_of, median_cost_of
from benchmarks.ratios import Ratio, print_ratios
from benchmarks.trace_tools import RANK_MEGABYTES
from tests.engines.downloads import ENVIRONMENTS
from tests.support.browser import opened
from tests.support.programs import BIN
from tests.support.simulated_logs import Log, jittered

LOAD_WITH_HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
assert len(TraceAnalysis(trace_dir=sys.argv[1]).t.traces) == 8
"""


def on_traces(folder: Path, source: Path) -> Ratio:
    write_ranks(folder, source, 8, RANK_MEGABYTES)
    theirs = cost_of(ENVIRONMENTS / "hta/bin/python", "-c", LOAD_WITH_HTA, folder)
    ours = median_cost_of(BIN / "gpuprof", "report", folder)
    return Ratio("Report on 8 ranks, 366 MB: CPU", ours.cpu_s, theirs.cpu_s, "s", most_ratio=1 / 8)


def seconds_for_a_page(folder: Path, steps: int) -> tuple[float, float]:
    """To write it, and to draw it."""
    random = np.random.default_rng(0)
    batch = random.integers(1, 256, steps)
    forward = jittered(5 + 0.05 * batch, steps) * np.where(random.random(steps) < 0.002, 5, 1)
    run, page = Log(forward, columns={"batch_size": batch}).write(folder), folder / "page.html"
    writing = cost_of(BIN / "gpuprof", "report", run, "--html", page)
    began = time.perf_counter()
    with opened(page):
        return writing.cpu_s, time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        traces = on_traces(Path(name, "traces"), Path(sys.argv[1]))
        short, long = (seconds_for_a_page(Path(name, str(steps)), steps) for steps in (10**4, 10**6))
    pages = [
        Ratio("Write the page of 1,000,000 steps: CPU", long[0], short[0], "s", below=10),
        Ratio("Start Chromium and draw it", long[1], short[1], "s", below=round(2 * short[1], 1)),
    ]
    is_met = print_ratios("HolisticTraceAnalysis, loading only", [traces])
    sys.exit(not (print_ratios("With 10,000 steps", pages) and is_met))
