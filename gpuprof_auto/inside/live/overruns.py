"""A sample of the stack of a step that is taking too long."""

import sys
import time
from pathlib import Path
from types import FrameType

from gpuprof_auto.inside.log.steps import RunningStep

_OVERRUN = 2  # times the expected time
_SHORTEST_NS = 10_000_000
_WITHOUT_EXPECTATION_NS = 10**9
_DEEPEST = 40
_OWN_FILES = (str(Path(__file__).parents[1]), "<gpuprof")


class OverrunSampler:
    """Samples again each time that the step's age doubles."""

    def __init__(self) -> None:
        self._sampled: RunningStep | None = None
        self._next_age_ns = 0

    def look_at(self, running: RunningStep | None) -> None:
        if running is None or running.end_ns:
            return
        age_ns = time.monotonic_ns() - running.start_ns
        first_age_ns = max(_OVERRUN * running.expected_ns or _WITHOUT_EXPECTATION_NS, _SHORTEST_NS)
        if age_ns >= (self._next_age_ns if running is self._sampled else first_age_ns):
            self._sampled, self._next_age_ns = running, 2 * age_ns
            running.add_stack(_describe(sys._current_frames().get(running.thread)))


def _describe(frame: FrameType | None) -> str:
    """Innermost first. Names only: a line of source may hold a secret."""
    lines: list[str] = []
    while frame is not None and len(lines) < _DEEPEST:
        if not (file := frame.f_code.co_filename).startswith(_OWN_FILES):
            lines.append(f"{'/'.join(file.split('/')[-3:])}:{frame.f_lineno} {frame.f_code.co_name}")
        frame = frame.f_back
    return "\n".join(lines)
