"""Decode steps of varying size, with stalls injected. It times them itself, and prints the truth."""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable

import torch

STEPS, STALL_EVERY = 3000, 25
SECONDS_PER_TOKEN = 1e-5


def compute(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def repeat_for(seconds: float, call: Callable[[], object]) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        call()


def compile_afresh() -> None:
    torch.compile(eval("lambda x: x + 1"), backend="eager")(torch.ones(1))


def signal_rivals(number: int) -> None:
    for rival in rivals:
        rival.send_signal(number)


def step(input_ids: torch.Tensor, seconds: float, trouble: Callable[[], None] = bool) -> None:
    trouble()
    compute(seconds)


def prefill(seconds: float) -> None:
    step(torch.empty(1, round(seconds / SECONDS_PER_TOKEN), dtype=torch.long), seconds)


TROUBLES: dict[str | None, Callable[[float], None]] = {
    None: bool,
    "gc": lambda seconds: repeat_for(seconds, gc.collect),
    "compile": lambda seconds: repeat_for(seconds, compile_afresh),
    "prefill": prefill,
    "cpu_starved": lambda seconds: signal_rivals(signal.SIGCONT),
    "unknown": time.sleep,
}


def decode(cause: str | None) -> dict[str, object]:
    batch = random.randint(2, 128)
    seconds = (0.004 + 0.0001 * batch) * random.lognormvariate(0, 0.03)
    lost_s, trouble = seconds * random.choice([1, 1, 1.5, 3, 10]), TROUBLES[cause]
    ids, began = torch.empty(batch, 1, dtype=torch.long), time.perf_counter()
    if cause == "prefill" or (cause != "cpu_starved" and random.random() < 0.3):  # between two steps
        trouble(lost_s)
        step(ids, seconds)
    else:
        step(ids, seconds, lambda: trouble(lost_s))
    if cause == "cpu_starved":
        signal_rivals(signal.SIGSTOP)
    return {"cause": cause, "slowness": (time.perf_counter() - began) / seconds}


random.seed(int(sys.argv[1]))
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
compile_afresh()
gc.freeze()
gc.disable()
heap = [[number] for number in range(100_000)]
rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
try:
    signal_rivals(signal.SIGSTOP)
    plan, number = {}, 0
    for index in range(1, STEPS + 1):
        cause = None if index % STALL_EVERY else random.choice(list(TROUBLES)[1:])
        number += 1 + (cause == "prefill")
        plan[number] = decode(cause)
finally:
    signal_rivals(signal.SIGKILL)
print(json.dumps(plan))
