"""A rank's steps as columns, and time that is shared out among them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from typing import Generic, TypeVar

import numpy as np

from gpuprof_auto.outside.traces.columns import Codes, Column
from gpuprof_auto.settings.windows import STAGES

UNKNOWN = -1
PREFILL, DECODE, MIXED, OTHER = map(STAGES.index, ("prefill", "decode", "mixed", "other"))

_Name = TypeVar("_Name", bound=Hashable)
_Other = TypeVar("_Other", bound=Hashable)

_SIZE_RATIO, _CONTEXT_RATIO = 1.04, 1.1  # between the ends of a bucket
_LAUNCH_BOUND_TAIL = 0.05  # of the GPU's time; the last kernels always outlast their launch
_CONTEXT_FLOOR = 256  # a short context costs next to nothing


@dataclass(frozen=True)
class Steps:
    """In the order of time. A count or time that the source lacks is UNKNOWN.

    `start_ns`, `end_ns` and `gap_ns` are the host's, and place its spans. Every answer takes a step's time
    from the timeline, on which no moment belongs to two steps, however far the host runs ahead.
    """

    number: Column
    stage: Column
    batch_size: Column
    tokens: Column
    context: Column
    start_ns: Column
    end_ns: Column
    gap_ns: Column  # since the step before; 0 where the engine was idle in between
    follows_idle: Column
    device_ns: Column  # in a log, from the GPU's start to its end, which includes waiting for launches
    graph_replays: Column
    is_captured: Column
    produced: Column  # tokens, where that is not one a request
    drafted: Column

    # The timeline.
    done_ns: Column  # when both the host and the GPU had finished it
    time_ns: Column  # from its start on the host, or from when the step before was done if that is later
    idle_before_ns: Column  # before that, with no step under way; 0 where the engine was idle
    gpu_after_launch_ns: Column  # the part of its time for which the GPU already had all of its work
    may_have_idled: Column  # in its lull, waiting for a request without saying so

    @classmethod
    def of(
        cls,
        device_start_ns: Column | None = None,
        device_end_ns: Column | None = None,
        launched_ns: Column | None = None,
        reports_idleness: bool = False,
        ready_ns: Column | int = 0,
        **columns: Column,
    ) -> "Steps":
        """Works the timeline out. Where the first three are absent or 0, it follows from the other times.

        Until `ready_ns`, a step is held up by the start of a profiler.
        """
        start_ns, end_ns, device_ns = columns["start_ns"], columns["end_ns"], columns["device_ns"]
        is_on_device, unknown = device_ns >= 0, np.full(len(start_ns), UNKNOWN, np.int32)
        device_end_ns = _device_ends(start_ns, end_ns, device_ns, device_end_ns)
        done_ns = np.where(is_on_device, np.maximum(device_end_ns, end_ns), end_ns)
        free_ns = np.r_[start_ns[:1], done_ns[:-1]]
        # After a step that was not timed on the GPU, only this one's own start there is known.
        device_start_ns = device_end_ns - device_ns if device_start_ns is None else device_start_ns
        free_ns = np.where(np.r_[True, is_on_device][:-1] | ~is_on_device, free_ns, device_start_ns)
        began_ns = np.where(is_on_device, free_ns.clip(start_ns, done_ns), start_ns)
        began_ns = np.where(ready_ns, np.clip(ready_ns, began_ns, done_ns), began_ns)
        launched_ns = end_ns if launched_ns is None else np.where(launched_ns > 0, launched_ns, end_ns)
        return cls(
            **{"produced": unknown, "drafted": unknown} | columns,
            done_ns=done_ns,
            time_ns=done_ns - began_ns,
            idle_before_ns=(start_ns - free_ns).clip(0, columns["gap_ns"]),
            gpu_after_launch_ns=np.where(
                is_on_device, device_end_ns - np.maximum(launched_ns, began_ns), 0
            ).clip(min=0),
            may_have_idled=(columns["stage"] == PREFILL) & (not reports_idleness),
        )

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
    def began_ns(self) -> Column:
        return np.asarray(self.done_ns - self.time_ns)

    @property
    def cycle_ns(self) -> Column:
        """With the scheduler's work between steps."""
        return np.asarray(self.time_ns + np.where(self.may_have_idled, 0, self.idle_before_ns))

    @property
    def is_launch_bound(self) -> Column:
        """The GPU kept up with the host. A host that waited for it before the last launch looks the same."""
        return np.asarray(self.gpu_after_launch_ns < _LAUNCH_BOUND_TAIL * self.device_ns)

    @property
    def is_filler(self) -> Column:
        """A batch without requests, which keeps ranks in step."""
        return np.asarray((self.stage == OTHER) & (self.batch_size == 0))

    @property
    def useful_tokens(self) -> Column:
        """Without the drafts that were rejected."""
        is_counted = (self.stage == DECODE) & (self.produced >= 0)
        return np.where(
            is_counted,
            self.produced,
            self.tokens - np.where(self.stage == MIXED, self.drafted.clip(min=0), 0),
        )

    @property
    def is_undisturbed(self) -> Column:
        """The pause that ends a capture falls in the gap before the next step."""
        return np.asarray(~self.is_captured & ~np.r_[False, self.is_captured][:-1])

    @property
    def load_bucket(self) -> Column:
        """Equal for steps of one stage and nearly the same batch, tokens and context."""
        key = self.stage.astype(np.int64)
        for size, ratio in (
            (self.batch_size + 2, _SIZE_RATIO),
            (self.tokens + 2, _SIZE_RATIO),
            (self.context + _CONTEXT_FLOOR, _CONTEXT_RATIO),
        ):
            key = key * 2048 + (np.log(size) / np.log(ratio)).astype(np.int64)
        return key


def _device_ends(start_ns: Column, end_ns: Column, device_ns: Column, known_ns: Column | None) -> Column:
    """Without a known end, a GPU takes each step up when the host does, or when it has finished the last."""
    known_ns = 0 * start_ns if known_ns is None else known_ns
    length_ns = np.where(known_ns > 0, 0, device_ns.clip(min=0))
    earliest_ns = np.where(known_ns > 0, known_ns, np.maximum(start_ns + length_ns, end_ns))
    total_ns = np.cumsum(length_ns)
    return np.where(known_ns > 0, known_ns, total_ns + np.maximum.accumulate(earliest_ns - total_ns))


def gaps_between(start_ns: Column, end_ns: Column, follows_idle: Column) -> Column:
    return np.where(follows_idle, 0, start_ns - np.roll(end_ns, 1)).clip(min=0)


@dataclass(frozen=True)
class Breakdown(Generic[_Name]):
    """Rows of time, each with a step and a name: a span's own time, or a kernel's."""

    names: list[_Name]
    name: Column
    step: Column
    ns: Column

    @classmethod
    def of(cls, names: Sequence[_Name], name: Column, step: Column, ns: Column) -> "Breakdown[_Name]":
        """Drops the rows of no step, and the names of no row."""
        has_step = step >= 0
        used, name = np.unique(name[has_step], return_inverse=True)
        distinct = Codes[_Name]()
        codes = np.array([distinct[names[code]] for code in used], np.int32)
        return cls(distinct.all, codes[name], step[has_step].astype(np.int32), ns[has_step])

    def by(self, key: Callable[[_Name], _Other]) -> "Breakdown[_Other]":
        distinct = Codes[_Other]()
        codes = np.array([distinct[key(name)] for name in self.names], np.int32)
        return Breakdown(distinct.all, codes[self.name], self.step, self.ns)

    def totals(self, weights: Column) -> dict[_Name, float]:
        """By name, with a weight for each step."""
        return self._by_name(self.ns * weights[self.step])

    def counts(self, weights: Column) -> dict[_Name, float]:
        return self._by_name(weights[self.step])

    def by_step(self, steps: int, names: Sequence[_Name]) -> Column:
        rows = np.array([name in names for name in self.names], bool)[self.name]
        return np.bincount(self.step[rows], self.ns[rows], steps)

    def _by_name(self, amounts: Column) -> dict[_Name, float]:
        sums = np.bincount(self.name, amounts, len(self.names)).tolist()
        return {name: total for name, total in zip(self.names, sums, strict=True) if total}


def mean_per_step(
    parts: Sequence[tuple[Breakdown[_Name], Column]],
    measure: Callable[[Breakdown[_Name], Column], dict[_Name, float]] = Breakdown.totals,
) -> dict[_Name, float]:
    """By name, the largest first. Each breakdown comes with a weight for each of its steps."""
    weight = sum(float(weights.sum()) for _, weights in parts)
    sums: defaultdict[_Name, float] = defaultdict(float)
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
