"""max_pause: ending a piece before it would take too long to write.

torch does not tell how many events it holds. So the time is estimated: from the window's earlier writes, and
before the first of those from how long the steps have worked.
"""

import math

from gpuprof_auto.inside.capture.cuts import Cuts, WriteCost

# Seconds of writing for a second of work. A small Llama, all operators and no arithmetic, needs 2, or 7 with
# stacks or shapes. The densest loops need 8, or 18.
_GUESS, _GUESS_WITH_DETAILS = 5, 15
_MARGIN = 1.4  # over a measured cost
OVERRUN = 2  # times max_pause


class PauseLimit:
    """Of one window. `work_s` is what the open piece has recorded so far."""

    def __init__(self, max_pause_s: float, has_details: bool, cuts: Cuts) -> None:
        self._max_pause_s, self._cuts = max_pause_s, cuts
        self._guess = _GUESS_WITH_DETAILS if has_details else _GUESS
        self._next_decision = 0  # a step number

    def is_reached_before(self, step_number: int, steps: int, work_s: float) -> bool:
        if step_number < self._next_decision:
            # Its steps are far heavier than was agreed for, and the limit matters more than pausing together.
            return self._pause_s(steps, work_s) > OVERRUN * self._max_pause_s
        self._cuts.read()
        room = int(steps * self._max_pause_s / max(self._pause_s(steps, work_s), 1e-6)) - steps
        # Half of the room, since later steps may be heavier.
        more = self._cuts.decide(step_number, math.ceil(max(room, 0) / 2))
        self._next_decision = step_number + more
        return not more

    def piece_was_written(self, steps: int, work_s: float, write_ns: int) -> None:
        self._cuts.tell_cost(WriteCost(write_ns // steps, int(write_ns / max(work_s, 1e-6))))

    def _pause_s(self, steps: int, work_s: float) -> float:
        if (cost := self._cuts.highest_cost()) is None:
            return self._guess * work_s
        # Steps alone mislead when they grow. A rate above the guess is a small piece's fixed cost.
        by_time_s = min(cost.ns_per_second / 1e9, self._guess) * work_s
        return _MARGIN * max(cost.ns_per_step * steps / 1e9, by_time_s)
