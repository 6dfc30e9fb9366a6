"""Times what our wrappers add to a step where it happens, with caches as cold as the engine leaves them.

Every probed call gets a clock outside our wrappers and one inside. Every other block of steps goes around
the wrappers, which gives both the bare step and the cost of the clocks.
"""

import functools

import inspect
import json
import os
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuprof_auto.inside.live.watcher import Watcher
from gpuprof_auto.inside.log import pauses
from gpuprof_auto.inside.probes.scopes import Instrumentation

Function = Callable[..., Any]
BLOCK_STEPS, BLOCKS = 20, 200

now_ns = time.perf_counter_ns
is_bare, added_ns, steps, stepped_ns = False, 0, 0, 0
samples: dict[bool, list[tuple[int, int]]] = {False: [], True: []}
watcher_clock: tuple[int, int, int] | None = None


def clocked(function: Function, sign: int, bare: Function | None = None) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        global added_ns
        began_ns = now_ns()
        try:
            return (bare if is_bare and bare else function)(*args, **kwargs)
        finally:
            added_ns += sign * (now_ns() - began_ns)

    return call


def between_steps(run_batch: Function) -> Function:
    @functools.wraps(run_batch)
    def call(*args: Any, **kwargs: Any) -> Any:
        global is_bare, added_ns, steps, stepped_ns
        if steps % BLOCK_STEPS > 1:  # the first of a block is part one kind, part the other
            samples[is_bare].append((added_ns, now_ns() - stepped_ns))
        added_ns, steps, stepped_ns = 0, steps + 1, now_ns()
        is_bare = steps // BLOCK_STEPS % 2 == 1
        if steps == BLOCK_STEPS * BLOCKS:
            write_result()
        return run_batch(*args, **kwargs)

    return call


def write_result() -> None:
    assert watcher_clock is not None
    clock, cpu_ns, began_ns = watcher_clock
    (ours_ns, _), (clocks_ns, step_ns) = (map(statistics.median, zip(*samples[b], strict=True)) for b in samples)
    watcher_share = (time.clock_gettime_ns(clock) - cpu_ns) / (now_ns() - began_ns)
    result = {"added_ns": ours_ns - clocks_ns, "watcher_ns": watcher_share * step_ns, "step_ns": step_ns}
    Path(os.environ["STEP_COST"]).write_text(json.dumps(result))


def decorate(self: Instrumentation, function: Function, real: Function = Instrumentation.decorate) -> Function:
    if not inspect.isfunction(function) or inspect.iscoroutinefunction(inspect.unwrap(function)):
        return real(self, function)
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
        return real(self, function)
    inner = clocked(function, -1)
    outer = clocked(real(self, inner), 1, bare=inner)
    return between_steps(outer) if function.__name__ == "run_batch" else outer


def run_watcher(self: Watcher, real: Function = Watcher._run) -> None:
    global watcher_clock
    watcher_clock = time.pthread_getcpuclockid(threading.get_ident()), time.thread_time_ns(), now_ns()
    real(self)


def install(*args: Any, **kwargs: Any) -> None:
    Instrumentation.decorate, Watcher._run = decorate, run_watcher
    pauses._on_gc = clocked(pauses._on_gc, 1, bare=lambda phase, info: None)
