"""Each step's start and end on the GPU, from pooled events that are read once the GPU has passed them."""

from collections import deque
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any, NamedTuple

from gpuprof_auto.inside import accelerator, core

_MOST_PENDING = 64
_MOST_DRIFT = 2e-4  # between the two clocks


class DeviceStep(NamedTuple):
    """On the host's clock."""

    step: core.Step
    start_ns: int
    end_ns: int
    launched_ns: int  # when the host had launched all of it
    time_ns: int  # from when it could begin: its own start on the host, or the end of the step before


@dataclass(slots=True)
class _Marks:
    gpu: "_Gpu"
    start: Any
    began_ns: int
    found_gpu_idle: bool
    end: Any = None
    launched_ns: int = 0


class _Gpu:
    """One GPU's events, and its clock, which counts from its first event.

    An event is passed after it is recorded and before it is seen to be passed, and an idle GPU passes it at
    once. That ties the two clocks without a sync.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.spare: list[Any] = []  # an event belongs to the first GPU that records it
        self.pending: deque[tuple[core.Step, _Marks]] = deque()
        self._latest: Any = None
        self._latest_ns = self._offset_ns = self._tied_ns = self._done_ns = 0

    def read(self, step: core.Step, marks: _Marks) -> DeviceStep:
        # Short intervals are added up, since a long one is too coarse as a float.
        start_ns = self._latest_ns + (_elapsed_ns(self._latest, marks.start) if self._latest else 0)
        end_ns = start_ns + _elapsed_ns(marks.start, marks.end)
        if marks.found_gpu_idle:
            self._offset_ns -= round(_MOST_DRIFT * (marks.began_ns - self._tied_ns))
            self._tied_ns = marks.began_ns
        offset_ns = max(self._offset_ns, marks.began_ns - start_ns, marks.launched_ns - end_ns)
        self._offset_ns = offset_ns = min(offset_ns, monotonic_ns() - end_ns)
        self.spare += filter(None, (self._latest, marks.start))
        self._latest, self._latest_ns = marks.end, end_ns
        began_ns, self._done_ns = max(step.start_ns, self._done_ns), max(step.end_ns, end_ns + offset_ns)
        return DeviceStep(
            step, start_ns + offset_ns, end_ns + offset_ns, marks.launched_ns, self._done_ns - began_ns
        )


class DeviceTimer:
    """It never waits for the GPU. `device` is `torch.cuda` or its like."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._is_capturing_graph = getattr(device, "is_current_stream_capturing", lambda: False)
        self._gpus: dict[int, _Gpu] = {}
        self._used: dict[int, _Gpu] = {}  # by the current device, which need not be the one in use

    def look_again(self) -> None:
        """The program may have moved to another GPU."""
        self._used.clear()

    def mark(self, step: core.Step, is_work_probe: bool, stream: Any = None) -> None:
        """The first mark of a step is its start, and the latest its end. By default on the current stream.

        Once a `device_work` probe has been reached, only those mark: the step's own stream may be idle.
        """
        if is_work_probe and not step.source.has_work_probes:
            step.source.has_work_probes, step.device_marks = True, None
        if self._is_capturing_graph():
            return
        marks = step.device_marks
        gpu = marks.gpu if marks else self._gpu()
        stream = stream or self._device.current_stream(gpu.index)
        if marks:
            marks.end, marks.launched_ns = marks.end or self._event(gpu), monotonic_ns()
            marks.end.record(stream)
        elif len(gpu.pending) < _MOST_PENDING:
            is_idle = not gpu.pending or gpu.pending[-1][1].end.query()
            step.device_marks = marks = _Marks(gpu, self._event(gpu), monotonic_ns(), is_idle)
            marks.start.record(stream)

    def collect(self, ended: core.Step | None) -> list[DeviceStep]:
        """The steps that the GPU has finished since."""
        if ended is not None and (marks := ended.device_marks) and marks.end:
            marks.gpu.pending.append((ended, marks))
            ended.device_marks = None
        finished = []
        for gpu in list(self._gpus.values()):
            if (
                pending := gpu.pending
            ) and not self._is_capturing_graph():  # even a query voids a graph capture
                while pending and pending[0][1].end.query() and pending[0][1].start.query():
                    finished.append(gpu.read(*pending.popleft()))
        return finished

    def _gpu(self) -> _Gpu:
        if (gpu := self._used.get(current := self._device.current_device())) is None:
            index = accelerator.index()
            gpu = self._used[current] = self._gpus.setdefault(index, _Gpu(index))
        return gpu

    def _event(self, gpu: _Gpu) -> Any:
        return gpu.spare.pop() if gpu.spare else self._device.Event(enable_timing=True)


def _elapsed_ns(start: Any, end: Any) -> int:
    return round(float(start.elapsed_time(end)) * 1e6)
