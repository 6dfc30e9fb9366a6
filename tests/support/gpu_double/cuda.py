"""One process's GPUs, with the functions of torch.cuda, and a trace of what they did."""

import time
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.gpu_double.timeline import COLLECTIVE, EVENT, KERNEL, WAIT, Timeline, Work

MOST_QUEUED = 1000
EARLY_START_NS = 2000


class RealClock:
    now_ns = staticmethod(time.monotonic_ns)

    def sleep(self, ns):
        time.sleep(max(ns, 0) / 1e9)

    def wait_for_other_ranks(self):
        time.sleep(2e-4)


class SimulatedClock:
    """Time passes only in `sleep`. The ranks take turns, and each has launched before any waits."""

    def __init__(self):
        self.ns = 10**12

    def now_ns(self):
        return self.ns

    def sleep(self, ns):
        self.ns += max(int(ns), 0)

    def wait_for_other_ranks(self):
        raise AssertionError("a rank waits for one whose turn is still to come")


@dataclass(frozen=True)
class Kernel:
    name: str
    length_ns: int
    is_collective: bool = False


@dataclass(frozen=True)
class Stream:
    gpu: "Gpu"
    device: int
    number: int = 0

    def __str__(self):
        return f"{self.device}:{self.number}"

    def wait_event(self, event):
        self.gpu.enqueue(WAIT, self, awaited=event.number)


class Event:
    def __init__(self, gpu):
        self._gpu, self._work, self._device = gpu, None, None

    def record(self, stream=None):
        gpu = self._gpu
        gpu.called("record")
        stream = stream or gpu.current_stream()
        if self._device not in (None, stream.device):
            raise RuntimeError("the event belongs to another device")
        self._device, self.number = stream.device, len(gpu.work)
        self._work = gpu.enqueue(EVENT, stream)

    def query(self):
        self._gpu.called("query")
        return self._work is None or self._gpu.has_passed(self._work)

    def synchronize(self):
        self._gpu.wait_for(self._work)

    def elapsed_time(self, end):
        self._gpu.called("elapsed_time")
        if not (self._gpu.has_passed(self._work) and self._gpu.has_passed(end._work)):
            raise RuntimeError("the device is not ready")
        return (end._work.end_ns - self._work.end_ns) * (1 + self._gpu.drift) / 1e6


class Gpu:
    def __init__(self, timeline=None, rank=0, clock=None):
        self.timeline, self.rank, self.clock = timeline or Timeline(), rank, clock or RealClock()
        self.work = self.timeline.work[rank]
        self.device, self.contexts, self.calls = 0, {0}, Counter()
        self.free_bytes, self.is_capturing, self.drift = 80_000_000_000, False, 0.0
        self.starts_early = False  # in the trace, the kernel after a collective begins soon after that does
        self.loses_graph_kernels = False
        self._streams, self._latest, self._queued = {}, {}, deque()
        self._captured = []
        self._host_calls = []  # a name, a start, an end, and the work that it launched

    def called(self, name):
        assert not self.is_capturing, f"{name} voids a graph capture"
        self.calls[name] += 1

    def Event(self, enable_timing=False):
        self.calls["Event"] += 1
        return Event(self)

    def current_device(self):
        self.calls["current_device"] += 1
        return self.device

    def current_stream(self, device=None):
        self.calls["current_stream"] += 1
        device = self.device if device is None else device
        return self._streams.get(device) or Stream(self, device)

    def is_current_stream_capturing(self):
        self.calls["is_current_stream_capturing"] += 1
        return self.is_capturing

    def mem_get_info(self, device=None):
        self.contexts.add(self.device if device is None else device)
        return self.free_bytes, 80_000_000_000

    def synchronize(self, device=None):
        self.called("synchronize")
        self.contexts.add(device := self.device if device is None else device)
        for stream, work in list(self._latest.items()):
            if stream.device == device:
                self.wait_for(work)

    @contextmanager
    def stream(self, stream):
        before, self._streams[stream.device] = self._streams.get(stream.device), stream
        yield
        self._streams[stream.device] = before

    @contextmanager
    def on_device(self, device):
        before, self.device = self.device, device
        yield
        self.device = before

    @contextmanager
    def graph(self):
        """Launches inside it run nothing. It yields their kernels, for `replay`."""
        self._note_call("cudaStreamBeginCapture")
        self.is_capturing, self._captured = True, []
        yield self._captured
        self.is_capturing = False
        self._note_call("cudaStreamEndCapture")

    def launch(self, kernel, host_ns=0, device=None):
        self._launch("cudaLaunchKernel", [kernel], host_ns, device)

    def replay(self, kernels, host_ns=0):
        self._launch("cudaGraphLaunch", kernels, host_ns, None)

    def enqueue(self, kind, stream, **fields):
        self.contexts.add(stream.device)
        self._latest[stream] = work = Work(kind, str(stream), self.clock.now_ns(), **fields)
        self.timeline.add(self.rank, work)
        return work

    def has_passed(self, work):
        if work.end_ns is None:
            self.timeline.advance()
        return work.end_ns is not None and work.end_ns <= self.clock.now_ns()

    def wait_for(self, work):
        began_ns = self.clock.now_ns()
        self._synchronize(work)
        self._host_calls.append(("cudaStreamSynchronize", began_ns, self.clock.now_ns(), []))

    def _synchronize(self, work):
        """Named as torch's is, which shows in a stack."""
        self._block_until(work)

    def _block_until(self, work):
        while not self.has_passed(work):
            if work.end_ns is None:
                self.clock.wait_for_other_ranks()
            else:
                self.clock.sleep(work.end_ns - self.clock.now_ns())

    def trace(self, first_ns, last_ns, zero_ns, pid, tid):
        """Kineto's events for the calls in that time."""
        self.timeline.advance()
        events, before = [], None

        def add(category, name, start_ns, end_ns, pid, tid, link):
            times = {"ts": (start_ns - zero_ns) / 1000, "dur": (end_ns - start_ns) / 1000}
            where = {"pid": pid, "tid": tid, "args": {"correlation": link}}
            events.append({"ph": "X", "cat": category, "name": name, **times, **where})

        for link, (call, start_ns, end_ns, launched) in enumerate(self._host_calls, 1):
            if first_ns <= start_ns <= last_ns:
                add("cuda_runtime", call, start_ns, end_ns, pid, tid, link)
                for work in [] if self.loses_graph_kernels and call == "cudaGraphLaunch" else launched:
                    began_ns, (device, stream) = work.start_ns, map(int, work.stream.split(":"))
                    if self.starts_early and before and before.kind == COLLECTIVE and work.kind == KERNEL:
                        began_ns = min(began_ns, max(before.start_ns, work.launched_ns) + EARLY_START_NS)
                    add("kernel", work.name, began_ns, work.end_ns, device, 7 + stream, link)
                    before = work
        return events

    def _note_call(self, call):
        began_ns = self.clock.now_ns()
        self.clock.sleep(1000)
        self._host_calls.append((call, began_ns, self.clock.now_ns(), []))

    def _launch(self, call, kernels, host_ns, device):
        """`host_ns` is the host's own work, which comes before the call."""
        self.clock.sleep(host_ns)
        if self.is_capturing:
            self._captured += kernels
            self._note_call(call)
            return
        device, began_ns = self.device if device is None else device, self.clock.now_ns()
        stream = self._streams.get(device) or Stream(self, device)
        if len(self._queued) == MOST_QUEUED:
            self._block_until(self._queued.popleft())
        launched = [
            self.enqueue(
                COLLECTIVE if k.is_collective else KERNEL, stream, name=k.name, length_ns=k.length_ns
            )
            for k in kernels
        ]
        self._queued.append(launched[-1])
        self._host_calls.append((call, began_ns, self.clock.now_ns(), launched))
