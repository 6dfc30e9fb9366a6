"""Time that a thread spends waiting: for other ranks, or for a free core."""

import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import update_wrapper
from time import monotonic_ns
from typing import Any

from gpuprof_auto.inside import core, torch_api
from gpuprof_auto.inside.core.conditions import NO_LOG_YET
from gpuprof_auto.inside.core.names import names
from gpuprof_auto.inside.steps.expected import ExpectedTimes
from gpuprof_auto.rundir.step_log import COLLECTIVE_WAIT, CPU_WAIT, PAUSES, SPANS

_SHORTEST_COLLECTIVE_NS = 20_000  # NCCL's wait only orders two streams, and would fill the ring
_SHORTEST_CPU_WAIT_NS = 500_000
READ_EVERY_NS = 50_000_000
_OVERRUN = 1.5  # times the expected time

_COLLECTIVE_NAME, _CPU_NAME = names.code(COLLECTIVE_WAIT, "wait"), names.code(CPU_WAIT)


@dataclass
class _Collectives:
    """Those that the host has waited for."""

    latest_ns: int = 0
    calls: dict[str, int] = field(default_factory=dict)  # by the function that waited


collectives = _Collectives()


def watch_collectives(torch: Any, undo: ExitStack) -> None:
    """Every blocking call of torch.distributed ends in `Work.wait`, which Dynamo never looks at."""
    if not torch.distributed.is_available():
        return
    work = torch.distributed.Work
    original = vars(work)["wait"]

    # pybind11 tells a subclass's call of super() by this frame's name and its first argument.
    def wait(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch_api.is_dynamo_tracing():
            return original(self, *args, **kwargs)
        began_ns = monotonic_ns()
        result = original(self, *args, **kwargs)
        if (now_ns := monotonic_ns()) - began_ns >= _SHORTEST_COLLECTIVE_NS and not core.holds(NO_LOG_YET):
            caller = (sys._getframe().f_back or sys._getframe()).f_code.co_name
            collectives.latest_ns, collectives.calls[caller] = now_ns, collectives.calls.get(caller, 0) + 1
            core.log_span(SPANS, _COLLECTIVE_NAME, began_ns)
        return result

    torch_api.keep_dynamo_out_of(wait.__code__, with_callees=True)
    work.wait = update_wrapper(wait, original)
    undo.callback(setattr, work, "wait", original)


class RunQueue:
    """Linux totals the time that a thread was ready to run but had no core. This tells it from sleep.

    The stepping thread reads that itself: a descriptor that another one opened could change the number
    that the program gets next.
    """

    def __init__(self, progress: core.Progress, expected: ExpectedTimes) -> None:
        self._progress, self._expected = progress, expected
        self._thread = self._total_ns = self._read_ns = 0

    def step_was_off_cpu(self, step: core.Step) -> None:
        is_due = step.end_ns - self._read_ns >= READ_EVERY_NS
        if is_due or 0 < _OVERRUN * self._expected.of(step) < step.end_ns - step.start_ns - 1e6:
            self._progress.off_cpu_ns = step.off_cpu_ns
            self.log_wait(step.thread)

    def log_wait(self, thread: int) -> None:
        """All of it since the last call, as one pause that ends now."""
        self._read_ns = monotonic_ns()
        try:
            file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)  # pathlib would double the cost
            try:
                total_ns = int(os.read(file, 64).split()[1])
            finally:
                os.close(file)
        except OSError:  # this kernel does not count
            return
        waited_ns = total_ns - self._total_ns if thread == self._thread else 0
        self._thread, self._total_ns = thread, total_ns
        if waited_ns >= _SHORTEST_CPU_WAIT_NS:
            core.log_span(PAUSES, _CPU_NAME, self._read_ns - waited_ns)
