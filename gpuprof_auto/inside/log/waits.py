"""Time that a thread spends waiting: for other ranks, or for a free core."""

import os
import threading
from contextlib import ExitStack
from functools import update_wrapper
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.log import rings
from gpuprof_auto.rundir.step_log import COLLECTIVE_WAIT, CPU_WAIT

_SHORTEST_COLLECTIVE_NS = 20_000  # NCCL's wait only orders two streams, and would fill the ring
_SHORTEST_CPU_WAIT_NS = 500_000

_collective_name, _cpu_name = rings.name_code(COLLECTIVE_WAIT), rings.name_code(CPU_WAIT)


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
        began_ns = rings.now_ns()
        result = original(self, *args, **kwargs)
        if rings.span_slots is not None and rings.now_ns() - began_ns >= _SHORTEST_COLLECTIVE_NS:
            rings.close((next(rings.span_slots), _collective_name, began_ns))
        return result

    torch_api.keep_dynamo_out_of(wait.__code__, with_callees=True)
    work.wait = update_wrapper(wait, original)
    undo.callback(setattr, work, "wait", original)


class RunQueue:
    """Linux totals the time that a thread was ready to run but had no core. This tells it from sleep."""

    def __init__(self) -> None:
        self._reading = threading.Lock()
        self._thread_id = self._total_ns = 0

    def log_wait_of(self, thread_id: int) -> None:
        """All of it since the last call, as one pause that ends now."""
        if rings.span_slots is None or not self._reading.acquire(blocking=False):
            return
        try:
            # Without pathlib, which would double the cost of the thread that calls this.
            file = os.open(f"/proc/self/task/{thread_id}/schedstat", os.O_RDONLY)
            try:
                total_ns = int(os.read(file, 64).split()[1])
            finally:
                os.close(file)
        except OSError:  # the thread has ended, or this kernel does not count
            pass
        else:
            waited_ns = total_ns - self._total_ns if thread_id == self._thread_id else 0
            self._thread_id, self._total_ns = thread_id, total_ns
            if waited_ns >= _SHORTEST_CPU_WAIT_NS:
                rings.close((next(rings.pause_slots), _cpu_name, rings.now_ns() - waited_ns))
        finally:
            self._reading.release()
