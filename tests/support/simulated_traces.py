"""Many steps of many ranks, made from the kernels of one step."""

from typing import NamedTuple

import msgspec
import numpy as np

from gpuprof_auto.outside.traces.collectives import is_collective
from tests.support.programs import Trace
from tests.support.simulated_logs import SCHEDULE
from tests.support.traces import event

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"


class Kernel(NamedTuple):
    name: str
    us: float
    launch_us: float  # after the first kernel's launch


LAYERS = [
    Kernel(name, us, 5 * (3 * layer + n))
    for layer in range(6)
    for n, (name, us) in enumerate({"cutlass_gemm": 900, "flash_attention": 600, ALL_REDUCE: 30}.items())
]


def kernels_of(path):
    """Those of a real trace. One without collectives gets an all-reduce after every 25 kernels."""
    trace = Trace(path)
    calls = {e["args"].get("correlation"): e["ts"] for e in trace.slices("cuda_runtime")}
    found = sorted(
        (calls.get(k["args"].get("correlation"), k["ts"]), k["ts"], k["name"], k["dur"])
        for k in trace.slices("kernel")
    )
    has_collectives = any(is_collective(name) for _, _, name, _ in found)
    kernels = []
    for index, (launched, _, name, us) in enumerate(found):
        launch_us = launched - found[0][0]
        kernels.append(Kernel(name, min(us, 30) if is_collective(name) else us, launch_us))
        kernels += [Kernel(ALL_REDUCE, 15, launch_us)] * (not has_collectives and index % 25 == 24)
    return kernels


def step_us(kernels):
    end = 0
    for kernel in kernels:
        end = max(end, kernel.launch_us) + kernel.us
    return end


def write_ranks(folder, kernels, gpu_factor, schedule_us, seed=0, batch=32, slowed=lambda name: True):
    """`gpu_factor` and `schedule_us` are matrices of ranks by steps. Ranks leave a collective together."""
    random, (ranks, steps) = np.random.default_rng(seed), gpu_factor.shape
    host = np.zeros(ranks)
    events = [[] for _ in range(ranks)]

    def add(name, start, end, cat, **args):
        place = {"pid": 0, "tid": 7} if cat == "kernel" else {}
        for own, began, ended in zip(events, start.tolist(), end.tolist(), strict=True):
            own.append(event(name, began, round(ended - began, 3), cat, **place, **args))

    for step in range(steps):
        began = gpu = host + schedule_us[:, step]
        add(SCHEDULE, host + 1, began - 1, "user_annotation")
        pace, noise = random.lognormal(0, 0.02, ranks), random.lognormal(0, 0.03, (len(kernels), ranks))
        for index, (name, us, launch_us) in enumerate(kernels):
            launched = began + 1 + launch_us * pace + index / 100
            start = np.maximum(gpu, launched + 2)
            if is_collective(name):
                gpu = np.full(ranks, start.max() + us)
            else:
                gpu = start + us * noise[index] * (gpu_factor[:, step] if slowed(name) else 1)
            correlation = step * len(kernels) + index + 1
            add("cudaLaunchKernel", launched, launched + 0.005, "cuda_runtime", correlation=correlation)
            add(name, start, gpu, "kernel", correlation=correlation)
        add("cudaStreamSynchronize", launched + 1, gpu + 1, "cuda_runtime")
        add(f"step[DECODE bs={batch}]", began, host := gpu + 2, "user_annotation")

    folder.mkdir(parents=True, exist_ok=True)
    for rank, (own, clock_us) in enumerate(
        zip(events, random.uniform(1e6, 1e9, ranks).tolist(), strict=True)
    ):
        for one in own:
            one["ts"] = round(one["ts"] + clock_us, 3)
        document = {"distributedInfo": {"rank": rank, "world_size": ranks}, "traceEvents": own}
        (folder / f"id-TP-{rank}-DECODE.trace.json").write_bytes(msgspec.json.encode(document))
    return folder
