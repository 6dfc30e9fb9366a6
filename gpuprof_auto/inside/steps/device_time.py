"""Each step's time on the GPU, from a pair of pooled events that is read once the GPU has passed it."""

from collections import deque
from typing import Any

from gpuprof_auto.inside import core

_MOST_PENDING = 64


class DeviceTimer:
    """It never waits for the GPU. `device` is `torch.cuda` or its like."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._is_capturing = getattr(device, "is_current_stream_capturing", bool)
        self._spare: dict[int, list[Any]] = {}  # by GPU: an event belongs to the first that records it
        self._pending: deque[tuple[core.Step, int, Any, Any]] = deque()
        self.has_work_probes = False

    def mark(self, step: core.Step, is_work_probe: bool) -> None:
        """The first mark of a step is its start, and the latest its end, each on the current stream.

        Once a `device_work` probe has been reached, only those mark: the step's own stream may be idle.
        """
        if is_work_probe and not self.has_work_probes:
            self.has_work_probes, step.device_marks = True, None
        if len(self._pending) >= _MOST_PENDING or self._is_capturing():
            return
        gpu = self._device.current_device()
        marks = step.device_marks = step.device_marks or [gpu]
        if marks[0] == gpu:
            if len(marks) < 3:
                spare = self._spare.get(gpu)
                marks.append(spare.pop() if spare else self._device.Event(enable_timing=True))
            marks[-1].record()

    def collect(self, ended: core.Step | None) -> list[tuple[core.Step, int]]:
        """The steps that the GPU has finished since, with their nanoseconds."""
        if ended is not None and len(ended.device_marks or ()) == 3:
            gpu, start, end = ended.device_marks
            self._pending.append((ended, gpu, start, end))
        pending, finished = self._pending, []
        if pending and not self._is_capturing():  # even a query voids a graph capture
            while pending and pending[0][3].query() and pending[0][2].query():
                step, gpu, start, end = pending.popleft()
                finished.append((step, round(start.elapsed_time(end) * 1e6)))
                self._spare.setdefault(gpu, []).extend((start, end))
                step.device_marks = None
        return finished
