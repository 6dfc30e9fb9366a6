"""How long a step should take: the running median of the latest steps like it."""

from collections import deque
from contextlib import suppress

from gpuprof_auto.inside import core

_FEWEST = 8
_MOST = 32
_MOST_UNCOUNTED = 256


class _RunningMedian:
    """Sorted anew every eight steps. `value_ns` is 0 until then."""

    __slots__ = ("_latest_ns", "value_ns")

    def __init__(self) -> None:
        self._latest_ns: list[int] = []
        self.value_ns = 0

    def add(self, duration_ns: int) -> None:
        latest_ns = self._latest_ns
        latest_ns.append(duration_ns)
        if not len(latest_ns) % _FEWEST:
            del latest_ns[:-_MOST]
            self.value_ns = sorted(latest_ns)[len(latest_ns) // 2]


class ExpectedTimes:
    def __init__(self) -> None:
        # Their wall times are counted when someone asks: in one go, and mostly on the watcher's thread.
        self.ended: deque[core.Step] = deque(maxlen=_MOST_UNCOUNTED)
        self._medians: dict[tuple[str, int, int, int], _RunningMedian] = {}
        self._latest_context = 0

    def add(self, step: core.Step, duration_ns: int) -> None:
        if not step.is_captured:  # slow because of us
            self._latest_context = step.context or 0
            self._median_of(step).add(duration_ns)

    def of(self, step: core.Step) -> int:
        """In nanoseconds, or 0."""
        self._count_ended()
        return self._median_of(step).value_ns

    def shortest_ns(self) -> int:
        self._count_ended()
        return min((median.value_ns for median in list(self._medians.values()) if median.value_ns), default=0)

    def clear(self) -> None:
        self.ended.clear()
        self._medians.clear()

    def _count_ended(self) -> None:
        with suppress(IndexError):  # another thread took the last
            for _ in range(len(self.ended)):
                step = self.ended.popleft()
                self.add(step, step.end_ns - step.start_ns)

    def _median_of(self, step: core.Step) -> _RunningMedian:
        """Like steps have one stage and sizes within a factor of 1.41, as a square's bit length gives."""
        batch_size, tokens = step.batch_size or 0, step.tokens or 0
        context = self._latest_context if step.context is None else step.context  # some come at its end
        key = (
            step.stage,
            (batch_size**2).bit_length(),
            (tokens**2).bit_length(),
            (context**2 >> 20).bit_length(),
        )
        return self._medians.get(key) or self._medians.setdefault(key, _RunningMedian())
