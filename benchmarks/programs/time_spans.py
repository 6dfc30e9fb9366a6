"""Runs in SGLang's environment, and prints the nanoseconds that each kind of span adds to a call."""

import contextlib
import json
import os
import statistics
import sys
import timeit

import torch
from sglang.srt.utils import nvtx_utils

import gpuprof_auto

CALLS = 5000
ROUNDS = 101

if "GPUPROF_DIR" in os.environ:
    gpuprof_auto.instrument()


class Scheduler:
    def bare(self, batch: object) -> None:
        pass

    # A probe's wrapper is the one that this decorator makes.
    gpuprof = gpuprof_auto.scheduler_nvtx_method("scheduler.run_batch")(bare)
    sglang = nvtx_utils.scheduler_nvtx_method("scheduler.run_batch")(bare)


def call_ns(method: str) -> float:
    timer = timeit.Timer(f"scheduler.{method}(None)", globals={"scheduler": Scheduler()})
    with torch.profiler.profile() if sys.argv[1] == "profiler" else contextlib.nullcontext():
        return timer.timeit(CALLS) / CALLS * 1e9


rounds = [{method: call_ns(method) for method in ("bare", "gpuprof", "sglang")} for _ in range(ROUNDS)]
print(json.dumps({name: statistics.median(r[name] - r["bare"] for r in rounds) for name in rounds[0]}))
