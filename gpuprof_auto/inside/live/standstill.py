"""Noticing that this worker has stopped getting anywhere. Whether that is a hang is judged outside."""

import sys
from time import monotonic_ns

from gpuprof_auto.inside import core
from gpuprof_auto.inside.core.conditions import HAS_DEVICE
from gpuprof_auto.inside.live import stacks
from gpuprof_auto.inside.log.waits import collectives
from gpuprof_auto.rundir.tally import Standstill

_SHORTEST_NS = 2 * 10**9


class StandstillWatch:
    """Progress is a step's start or end, a finished collective, or a pass of an idle loop."""

    def __init__(self, progress: core.Progress) -> None:
        self._progress = progress
        self.passed_ns = monotonic_ns()  # the latest such pass
        self.reports_idleness = self.captures_graph = False

    def look(self) -> Standstill | None:
        if (latest := self._progress.latest) is None:
            return None
        quiet_ns = monotonic_ns() - max(latest.start_ns, latest.end_ns, collectives.latest_ns, self.passed_ns)
        if quiet_ns < _SHORTEST_NS:
            return None
        frames = sys._current_frames()
        frame, is_idle = (
            frames.get(latest.thread),
            self._progress.is_idle or self.passed_ns > latest.end_ns > 0,
        )
        collective = stacks.collective_in(frame)
        # An engine may leave the wait for a step's results to another thread.
        may_wait = frames.values() if latest.end_ns else [frame]
        return Standstill(
            seconds=round(quiet_ns / 1e9, 3),
            has_work=not latest.end_ns or (self.reports_idleness and not is_idle),
            collective=collective,
            earlier_calls=collectives.calls.get(collective or "", 0),
            waits_for_gpu=core.holds(HAS_DEVICE) and any(map(stacks.waits_for_gpu, may_wait)),
            is_blocked=stacks.is_blocked(frame),
            captures_graph=self.captures_graph,
            stack=stacks.describe(frame),
        )
