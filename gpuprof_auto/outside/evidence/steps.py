"""A rank's steps as columns, and time that is shared out among them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np

from gpuprof_auto.outside.traces.columns import Codes, Column
from gpuprof_auto.settings.windows import STAGES

UNKNOWN = -1
PREFILL, DECODE, MIXED, OTHER = map(STAGES.index, ("prefill", "decode", "mixed", "other"))

_SIZE_RATIO, _CONTEXT_RATIO = 1.04, 1.1  # between the ends of a bucket
_CONTEXT_FLOOR = 256  # a short context costs next to nothing


@dataclass(frozen=True)
class Steps:
    """In the order of time. A count or time that the source lacks is UNKNOWN."""

    number: Column
    stage: Column
    batch_size: Column
    tokens: Column
    context: Column
    start_ns: Column
    end_ns: Column
    gap_ns: Column  # since the step before; 0 where the engine was idle in between
    follows_idle: Column
    device_ns: Column
    graph_replays: Column
    is_captured: Column

    @classmethod
    def join(cls, parts: Sequence["Steps"]) -> "Steps":
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.number)

    def __getitem__(self, rows: Column | slice) -> "Steps":
        return Steps(*(getattr(self, column.name)[rows] for column in fields(self)))

    @property
    def wall_ns(self) -> Column:
        return np.asarray(self.end_ns - self.start_ns)

    @property
    def time_ns(self) -> Column:
        """The host may only launch a step, and leave the GPU to finish it."""
        return np.asarray(np.maximum(self.wall_ns, self.device_ns))

    @property
    def busy_gap_ns(self) -> Column:
        """Before a prefill, a program may have been waiting for a request without saying so."""
        return np.where(self.stage == PREFILL, 0, self.gap_ns)

    @property
    def cycle_ns(self) -> Column:
        """With the scheduler's work between steps."""
        return np.asarray(np.maximum(self.wall_ns + self.busy_gap_ns, self.device_ns))

    @property
    def is_undisturbed(self) -> Column:
        """The pause that ends a capture falls in the gap before the next step."""
        return np.asarray(~self.is_captured & ~np.r_[False, self.is_captured][:-1])

    @property
    def load(self) -> Column:
        """Equal for steps of one stage and nearly the same batch, tokens and context."""
        key = self.stage.astype(np.int64)
        for size, ratio in (
            (self.batch_size + 2, _SIZE_RATIO),
            (self.tokens + 2, _SIZE_RATIO),
            (self.context + _CONTEXT_FLOOR, _CONTEXT_RATIO),
        ):
            key = key * 2048 + (np.log(size) / np.log(ratio)).astype(np.int64)
        return key


def gaps_between(start_ns: Column, end_ns: Column, follows_idle: Column) -> Column:
    return np.where(follows_idle, 0, start_ns - np.roll(end_ns, 1)).clip(min=0)


@dataclass(frozen=True)
class Breakdown:
    """Rows of time, each with a step and a name: a span's own time, or a kernel's."""

    names: list[str]
    name: Column
    step: Column
    ns: Column

    @classmethod
    def of(cls, names: Sequence[str], name: Column, step: Column, ns: Column) -> "Breakdown":
        """Drops the rows of no step, and the names of no row."""
        has_step = step >= 0
        used, name = np.unique(name[has_step], return_inverse=True)
        distinct = Codes[str]()
        codes = np.array([distinct[names[code]] for code in used], np.int32)
        return cls(distinct.all, codes[name], step[has_step].astype(np.int32), ns[has_step])

    def totals(self, weights: Column) -> dict[str, float]:
        """By name, with a weight for each step."""
        return self._by_name(self.ns * weights[self.step])

    def counts(self, weights: Column) -> dict[str, float]:
        return self._by_name(weights[self.step])

    def by_step(self, steps: int, names: Sequence[str]) -> Column:
        rows = np.array([name in names for name in self.names], bool)[self.name]
        return np.bincount(self.step[rows], self.ns[rows], steps)

    def _by_name(self, amounts: Column) -> dict[str, float]:
        sums = np.bincount(self.name, amounts, len(self.names)).tolist()
        return {name: total for name, total in zip(self.names, sums, strict=True) if total}


def mean_per_step(
    parts: Sequence[tuple[Breakdown, Column]],
    measure: Callable[[Breakdown, Column], dict[str, float]] = Breakdown.totals,
) -> dict[str, float]:
    """By name, the largest first. Each breakdown comes with a weight for each of its steps."""
    weight = sum(float(weights.sum()) for _, weights in parts)
    sums: defaultdict[str, float] = defaultdict(float)
    for breakdown, weights in parts:
        for name, amount in measure(breakdown, weights.astype(float)).items():
            sums[name] += amount / weight
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def medians_by(key: Column, values: Column) -> tuple[Column, Column, Column]:
    """The distinct keys in order, the median value of each, and its count."""
    keys, ordered, first, counts = _sorted_by(key, values)
    return keys, (ordered[first + (counts - 1) // 2] + ordered[first + counts // 2]) / 2, counts


def quantiles_by(key: Column, values: Column, share: float) -> Column:
    """For the distinct keys in order."""
    _, ordered, first, counts = _sorted_by(key, values)
    return np.asarray(ordered[first + np.rint(share * (counts - 1)).astype(int)])


def _sorted_by(key: Column, values: Column) -> tuple[Column, Column, Column, Column]:
    """Three times as fast as lexsort, since NumPy sorts narrow integers by radix."""
    order, offset = np.argsort(values), key - key.min(initial=0)
    order = order[np.argsort(offset.astype(np.min_scalar_type(offset.max(initial=0)))[order], kind="stable")]
    keys, first, counts = np.unique(key[order], return_index=True, return_counts=True)
    return keys, values[order], first, counts
