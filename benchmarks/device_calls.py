"""What timing a step on the GPU costs its host, beside a bare pair of events. `make test-gpu` runs it."""

import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch

from benchmarks.ratios import Ratio, print_ratios
from gpuprof_auto.inside.steps.device_time import DeviceTimer

STEPS = 2000


def median_us(step: Callable[[], object]) -> float:
    times_ns = []
    for _ in range(STEPS):
        began_ns = time.perf_counter_ns()
        step()
        times_ns.append(time.perf_counter_ns() - began_ns)
        torch.cuda.synchronize()
    return statistics.median(times_ns) / 1000


def measure() -> Ratio:
    torch.cuda.synchronize()
    timer, source = DeviceTimer(torch.cuda), SimpleNamespace(has_work_probes=True)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timed_step() -> None:
        step = SimpleNamespace(source=source, device_marks=None, start_ns=0, end_ns=0)
        timer.mark(step, is_work_probe=True)
        timer.mark(step, is_work_probe=True)
        timer.collect(step)

    def bare_step() -> None:
        start.record()
        end.record()

    return Ratio("The device calls of a step", median_us(timed_step), median_us(bare_step), "us")


if __name__ == "__main__":
    sys.exit(not print_ratios("Two events", [measure()]))
