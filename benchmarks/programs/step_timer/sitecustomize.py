"""Times what our wrappers add to a step where it happens, with caches as cold as the engine leaves them.

Every probed call gets a clock outside our wrappers and one inside. Every other block of steps goes around
the wrappers, which gives both the bare step and the cost of the clocks. Our second thread would take such a
block for a stall, so it is timed afterwards, with the wrappers on. At the end, the same wrappers run on the
same arguments in a tight loop, for their cost with warm caches: at batch 1, and at a large batch.
"""

import copy
import functools
import inspect
import json
import os
import statistics
import threading
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpuprof_auto.engines import sglang_warmup
from gpuprof_auto.inside import core
from gpuprof_auto.inside.live.watcher import Watcher
from gpuprof_auto.inside.probes.scopes import Instrumentation

Function = Callable[..., Any]
BLOCK_STEPS, STEPS_IN_BLOCKS, ALL_STEPS = 8, 3000, 4500
QUEUES = "_add_request_to_queue"
LONGEST_NS = 500_000  # beyond this, the thread had lost its core

now_ns = time.perf_counter_ns
is_bare, steps, stepped_ns = False, 0, 0
step_ns: defaultdict[str, int] = defaultdict(int)  # by probed function
samples: dict[bool, list[dict[str, int]]] = {False: [], True: []}
queueing_ns: dict[bool, list[int]] = {False: [], True: []}  # of a request that came alone
latest_calls: dict[str, tuple[Any, ...]] = {}
decode_batches: dict[int, Any] = {}  # by size, as they were before their step
empty_functions: dict[str, Function] = {}  # each with the wrappers of the real one
watcher_clock = watcher_began_ns = 0


def clocked(function: Function, sign: int, bare: Function | None = None) -> Function:
    name = function.__name__

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        began_ns = now_ns()
        try:
            return (bare if is_bare and bare else function)(*args, **kwargs)
        finally:
            duration_ns = now_ns() - began_ns
            step_ns[name] += sign * duration_ns
            latest_calls[name] = args, kwargs

    return call


def between_steps(run_batch: Function) -> Function:
    @functools.wraps(run_batch)
    def call(scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        global is_bare, steps, stepped_ns, watcher_began_ns
        is_warm_up = batch.reqs[0].rid.startswith(sglang_warmup.unreal_ids)
        if len(batch.reqs) not in decode_batches and batch.forward_mode.is_decode() and not is_warm_up:
            kept = decode_batches[len(batch.reqs)] = copy.copy(batch)
            kept.reqs = list(batch.reqs)
        if (
            steps % BLOCK_STEPS > 1 and steps < STEPS_IN_BLOCKS
        ):  # the first of a block is part one kind, part the other
            samples[is_bare].append({**step_ns, "all": sum(step_ns.values()), "step": now_ns() - stepped_ns})
        if QUEUES in step_ns and len(batch.reqs) == 1:
            queueing_ns[is_bare].append(step_ns[QUEUES])
        step_ns.clear()
        steps, stepped_ns = steps + 1, now_ns()
        is_bare = steps // BLOCK_STEPS % 2 == 1 and steps < STEPS_IN_BLOCKS
        if steps == STEPS_IN_BLOCKS:
            watcher_began_ns = time.clock_gettime_ns(watcher_clock)
        if steps == ALL_STEPS:
            write_result()
        return run_batch(scheduler, batch, *args, **kwargs)

    return call


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def loop_ns(names: set[str], batch: Any, is_wrapped: bool = True) -> float:
    scheduler = latest_calls["run_batch"][0][0]
    arguments = latest_calls | {"run_batch": ((scheduler, batch), {})}
    calls = [(empty_functions[name] if is_wrapped else do_nothing, *arguments[name]) for name in names]

    def one_step() -> None:
        for function, args, kwargs in calls:
            function(*args, **kwargs)

    return timeit.timeit(one_step, number=1000) * 1e6


def write_result() -> None:
    def median_ns(name: str, bare: bool) -> float:
        return statistics.median(sample.get(name, 0) for sample in samples[bare])

    def mean_ns(bare: bool) -> float:
        return statistics.mean(sample["all"] for sample in samples[bare] if sample["all"] < LONGEST_NS)

    watcher_ns = time.clock_gettime_ns(watcher_clock) - watcher_began_ns
    result = {name: median_ns(name, False) - median_ns(name, True) for name in samples[False][-1]}
    result["step"] = median_ns("step", True)
    result["queueing"] = statistics.median(queueing_ns[False]) - statistics.median(queueing_ns[True])
    result["mean"] = mean_ns(False) - mean_ns(True)
    result["watcher"] = watcher_ns / (ALL_STEPS - STEPS_IN_BLOCKS)
    names, sizes = result.keys() & empty_functions.keys(), (1, max(decode_batches))
    rounds = [
        [loop_ns(names, decode_batches[size]) - loop_ns(names, None, is_wrapped=False) for size in sizes]
        for _ in range(41)
    ]
    for size, added_ns in zip(sizes, zip(*rounds, strict=True), strict=True):
        result[f"warm at {size}"] = statistics.median(added_ns)
    Path(os.environ["STEP_COST"]).write_text(json.dumps(result))


def decorate(
    self: Instrumentation, function: Function, real: Function = Instrumentation.decorate
) -> Function:
    if not inspect.isfunction(function) or inspect.iscoroutinefunction(inspect.unwrap(function)):
        return real(self, function)
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
        return real(self, function)
    empty_functions[function.__name__] = real(self, do_nothing)
    inner = clocked(function, -1)
    outer = clocked(real(self, inner), 1, bare=inner)
    return between_steps(outer) if function.__name__ == "run_batch" else outer


def run_watcher(self: Watcher, real: Function = Watcher._run) -> None:
    global watcher_clock
    watcher_clock = time.pthread_getcpuclockid(threading.get_ident())
    real(self)


Instrumentation.decorate, Watcher._run = decorate, run_watcher
core.on_gc = clocked(core.on_gc, 1, bare=lambda phase, info: None)
