"""When the history is refreshed: before a ring comes round, and otherwise at a small share of one core."""

import math
import time
from contextlib import suppress

from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.step_log import PAGE, STEP, Header
from gpuprof_auto.rundir.tally import read_tally, step_count

FIRST_REFRESH_S = 30.0
MOST_FILLED = 0.2  # of the ring of steps, between two refreshes; that of spans fills three times as fast

_SHORTEST_S, _LONGEST_S = 3, 60
_USUAL_SHARE, _LARGEST_SHARE = 0.012, 0.25  # of one core


def times_filled(run: RunDirectory) -> float:
    """How often the busiest live worker has filled its ring of steps."""
    times = 0.0
    for folder in run.process_folders():
        if folder.tally.is_file() and folder.step_log.is_file() and folder.is_alive():
            with suppress(OSError, ValueError, IndexError), folder.step_log.open("rb") as file:
                ring_bytes = max(Header.unpack(file.read(PAGE)).regions[0].size, 1)
                steps = step_count(read_tally(folder.tally))
                times = max(times, steps * STEP.size / ring_bytes)
    return times


class Schedule:
    def __init__(self, run: RunDirectory, is_eager: bool) -> None:
        """It is eager if someone watches the metrics."""
        self._run, self._is_eager = run, is_eager
        self._last_s, self._wait_s, self._cost_s = time.monotonic(), 0.0 if is_eager else FIRST_REFRESH_S, 0.0
        self._filled, self._hang_bytes = 0.0, self._size_of_hangs()

    def is_due(self) -> bool:
        waited_s = time.monotonic() - self._last_s
        if waited_s < self._cost_s / _LARGEST_SHARE:
            return False
        has_news = self._is_eager and self._size_of_hangs() != self._hang_bytes
        return waited_s >= self._wait_s or has_news or times_filled(self._run) > self._filled + MOST_FILLED

    def refresh_begins(self) -> None:
        self._last_s, self._began_cpu_s = time.monotonic(), time.process_time()
        self._filled, self._hang_bytes = times_filled(self._run), self._size_of_hangs()

    def refresh_has_ended(self) -> None:
        self._cost_s = min(time.process_time() - self._began_cpu_s, _LONGEST_S * _LARGEST_SHARE)
        affordable_s = self._cost_s / _USUAL_SHARE if self._is_eager else math.inf
        # The first refreshes load libraries, which says nothing of the later ones.
        self._wait_s = min(max(affordable_s, _SHORTEST_S), 2 * self._wait_s + _SHORTEST_S, _LONGEST_S)

    def _size_of_hangs(self) -> int:
        return self._run.hangs.stat().st_size if self._run.hangs.exists() else 0
