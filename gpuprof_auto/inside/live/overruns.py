"""A sample of the stack of a thread whose step, or the gap after it, is taking too long."""

import sys
import time
from pathlib import Path
from types import FrameType

from gpuprof_auto.inside.log.steps import RunningStep

_OVERRUN = 2  # times the expected time
_SHORTEST_NS = 10_000_000
_WITHOUT_EXPECTATION_NS = 10**9
_DEEPEST = 40
_HIDDEN_FILES = (str(Path(__file__).parents[1]), "<gpuprof", "<frozen importlib")


class OverrunSampler:
    """Samples a step again each time that its age doubles, and the gap after it once."""

    def __init__(self) -> None:
        self._sampled: RunningStep | None = None
        self._sampled_after: RunningStep | None = None
        self._next_age_ns = 0

    def look_at(self, latest: RunningStep | None, is_idle: bool, device_ns: int) -> None:
        """Between steps the host may be waiting for the GPU, whose last step took `device_ns`."""
        if latest is None:
            return
        first_age_ns = max(_OVERRUN * latest.expected.value_ns or _WITHOUT_EXPECTATION_NS, _SHORTEST_NS)
        age_ns = time.monotonic_ns() - (latest.end_ns or latest.start_ns)
        if latest.end_ns:
            if is_idle or latest is self._sampled_after or age_ns < max(first_age_ns, _OVERRUN * device_ns):
                return
            self._sampled_after = latest
        elif age_ns >= (self._next_age_ns if latest is self._sampled else first_age_ns):
            self._sampled, self._next_age_ns = latest, 2 * age_ns
        else:
            return
        latest.add_stack(_describe(sys._current_frames().get(latest.thread)))


def _describe(frame: FrameType | None) -> str:
    """Innermost first. Names only: a line of source may hold a secret."""
    lines: list[str] = []
    while frame is not None and len(lines) < _DEEPEST:
        if not (file := frame.f_code.co_filename).startswith(_HIDDEN_FILES):
            lines.append(f"{'/'.join(file.split('/')[-3:])}:{frame.f_lineno} {frame.f_code.co_name}")
        frame = frame.f_back
    return "\n".join(lines)
