"""Each step's time on the GPU, from a pair of pooled events that is read once the GPU has passed it."""

from collections import deque
from collections.abc import Callable
from typing import Any

from gpuprof_auto.inside import accelerator
from gpuprof_auto.inside.guard import Fuse

_MOST_PENDING = 64


class DeviceTimer:
    """It never waits for the GPU. `report` gets a step's token and its nanoseconds."""

    def __init__(self, report: Callable[[Any, int], None]) -> None:
        self._report = report
        self._fuse = Fuse("timing steps on the GPU")
        self._spare: dict[int, list[Any]] = {}  # by GPU: an event belongs to the first that records it
        self._pending: deque[tuple[Any, int, Any, Any]] = deque()

    def mark(self, marks: list[Any]) -> None:
        """The first mark of a step is its start, and the latest its end, each on the current stream."""
        self._fuse.call(self._mark, marks)

    def step_ended(self, token: Any, marks: list[Any]) -> None:
        if len(marks) == 3:
            self._pending.append((token, *marks))
        self.collect()

    def collect(self) -> None:
        if self._pending:
            self._fuse.call(self._collect)

    def _mark(self, marks: list[Any]) -> None:
        device = accelerator.module()
        if device is None or len(self._pending) >= _MOST_PENDING or not accelerator.is_real_execution():
            return
        if not marks:
            marks.append(device.current_device())
        if marks[0] == device.current_device():
            if len(marks) < 3:
                spare = self._spare.setdefault(marks[0], [])
                marks.append(spare.pop() if spare else device.Event(enable_timing=True))
            marks[-1].record()

    def _collect(self) -> None:
        if not accelerator.is_real_execution():  # even a query voids a graph capture
            return
        while self._pending and all(event.query() for event in self._pending[0][2:]):
            token, gpu, start, end = self._pending.popleft()
            self._report(token, round(start.elapsed_time(end) * 1e6))
            self._spare[gpu] += start, end
