"""How long a step should take: the running median of the latest steps like it."""

from gpuprof_auto.inside.steps.step import Step

_FEWEST = 8
_MOST = 32


class RunningMedian:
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


class ExpectedTimes(dict[tuple[str, int, int, int], RunningMedian]):
    def of(self, step: Step) -> RunningMedian:
        """Like steps have one stage and sizes within a factor of 1.41, as a square's bit length gives."""
        batch_size, tokens, context = step.batch_size or 0, step.tokens or 0, step.context or 0
        return self[
            step.stage,
            (batch_size**2).bit_length(),
            (tokens**2).bit_length(),
            (context**2 >> 20).bit_length(),
        ]

    def __missing__(self, key: tuple[str, int, int, int]) -> RunningMedian:
        return self.setdefault(key, RunningMedian())
