"""A sample of the stack of a thread whose step, or the gap after it, is taking too long."""

import sys
import time

from gpuprof_auto.inside import core
from gpuprof_auto.inside.live import stacks
from gpuprof_auto.inside.steps.expected import ExpectedTimes
from gpuprof_auto.rundir.step_log import STACK, STACKS

_OVERRUN = 2  # times the expected time
_SHORTEST_NS = 10_000_000
_WITHOUT_EXPECTATION_NS = 10**9


class OverrunSampler:
    """Samples a step again each time that its age doubles, and the gap after it once."""

    def __init__(self, progress: core.Progress, expected: ExpectedTimes) -> None:
        self._progress, self._expected = progress, expected
        self._sampled: core.Step | None = None
        self._sampled_after: core.Step | None = None
        self._next_age_ns = 0
        self.overrun_after_ns = _SHORTEST_NS  # nothing younger is worth a look

    def look(self) -> None:
        self.overrun_after_ns = max(_OVERRUN * self._expected.shortest_ns(), _SHORTEST_NS)
        if (latest := self._progress.latest) is None or not latest.start_ns:
            return
        first_age_ns = max(_OVERRUN * self._expected.of(latest) or _WITHOUT_EXPECTATION_NS, _SHORTEST_NS)
        age_ns = time.monotonic_ns() - (latest.end_ns or latest.start_ns)
        if latest.end_ns:
            # Between steps the host may be waiting for the GPU.
            is_overdue = age_ns >= max(first_age_ns, _OVERRUN * self._progress.device_ns)
            if self._progress.is_idle or latest is self._sampled_after or not is_overdue:
                return
            self._sampled_after = latest
        elif age_ns >= (self._next_age_ns if latest is self._sampled else first_age_ns):
            self._sampled, self._next_age_ns = latest, 2 * age_ns
        else:
            return
        text = stacks.describe(sys._current_frames().get(latest.thread)).encode(errors="replace")
        core.log_record(STACKS, STACK.pack(latest.number, text, time.monotonic_ns()))
