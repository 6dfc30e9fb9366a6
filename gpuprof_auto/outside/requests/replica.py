"""What one scheduler's ranks were doing at any moment, which is what its requests waited for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from gpuprof_auto.outside.evidence.activity import LogActivity
from gpuprof_auto.outside.evidence.intervals import IntervalSet
from gpuprof_auto.outside.evidence.steps import DECODE, MIXED, PREFILL, Steps, medians_by
from gpuprof_auto.outside.requests.lives import NEVER
from gpuprof_auto.outside.runs.request_log import RequestLog
from gpuprof_auto.outside.stalls.detect import PAUSES, RankStalls, Reason
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.rundir.requests import HELD_BY

_FEWEST_STEPS = 3  # of one batch size, for its time to be known
_STANDSTILL = Reason("hang", "no step has ended since")
_SHORTEST_STANDSTILL_NS = 10**10
_NONE = np.zeros(0, np.int64)

Intervals = tuple[Column, Column]


class SchedulerTimeline:
    """On the common clock. Without a step log, it knows only of its scheduler's load and pauses."""

    def __init__(
        self,
        scheduler: RequestLog | None,
        zero_ns: int,
        logged: LogActivity | None,
        stalls: Sequence[RankStalls],
        steps_zero_ns: int,
        pauses_of_ranks: dict[Reason, IntervalSet],
        now_ns: int,
    ) -> None:
        self.rank = logged.rank if logged else None
        self._zero_ns = steps_zero_ns
        self.loads = scheduler.loads if scheduler else None
        self._loads_ns = scheduler.loads["start_ns"] + zero_ns if scheduler else _NONE
        self.pauses = pauses_of(scheduler.pauses, zero_ns) if scheduler else {}
        self._pauses_of_ranks = pauses_of_ranks
        self.steps = steps = logged.steps if logged else _no_steps()
        done_ns = steps.done_ns + steps_zero_ns
        busy = done_ns - steps.cycle_ns, done_ns
        self._stalls = self._stalls_by_reason(stalls, IntervalSet(*busy))
        if (
            len(steps)
            and now_ns - done_ns[-1] > _SHORTEST_STANDSTILL_NS
            and logged
            and logged.is_standing_still
        ):
            self._stalls[_STANDSTILL] = IntervalSet(done_ns[-1:], np.array([now_ns]))
        self.stalled = _union(_edges(cover) for cover in self._stalls.values())
        self.busy_or_stalled = _union([busy, _edges(self.stalled)])
        is_prefill = steps.stage == PREFILL
        shared = (self._placed(stalled) for stalled in stalls if stalled.reason.shares_step)
        self.prefilling_or_stalled = _union(
            [(busy[0][is_prefill], done_ns[is_prefill]), *shared, _edges(self.stalled)]
        )
        self.held = {reason: self._held_by(reason) for reason in ("limit", "cache")}
        self._decodes_done_ns = done_ns[np.isin(steps.stage, (DECODE, MIXED))]
        self.decode_alone_ns = _decode_alone_ns(steps[(steps.stage == DECODE) & steps.is_undisturbed])
        self._prefills = prefills = steps[np.isin(steps.stage, (PREFILL, MIXED))]
        self._prefill_tokens = np.r_[
            0, np.cumsum((prefills.tokens - prefills.batch_size.clip(min=1) + 1).clip(min=0))
        ]
        self._step_ns, self._token_ns = _prefill_costs_ns(prefills)

    def prefill_after(self, time_ns: Column, limit_ns: Column) -> tuple[Column, Column, Column]:
        """The step that a request scheduled then went into: its place, start and end. Or that same time."""
        prefills, zero_ns = self._prefills, self._zero_ns
        place = np.searchsorted(prefills.start_ns, time_ns - zero_ns)
        is_there = np.r_[prefills.start_ns + zero_ns, NEVER][place] < limit_ns
        began_ns, done_ns = (
            np.r_[column + zero_ns, 0][place] for column in (prefills.began_ns, prefills.done_ns)
        )
        began_ns, done_ns = (
            np.where(is_there, ns, time_ns).clip(time_ns, limit_ns) for ns in (began_ns, done_ns)
        )
        return place, began_ns, done_ns

    def prefill_alone(self, tokens: Column, first: Column, last: Column) -> tuple[Column, Column]:
        """The time of a prompt alone, and its share of the steps from `first` to `last` that it was in."""
        ends = np.minimum([first, last + 1], len(self._prefills))
        of_others = (self._prefill_tokens[ends[1]] - self._prefill_tokens[ends[0]] - tokens).clip(min=0)
        alone_ns = self._step_ns * (last - first + 1) + self._token_ns * tokens.clip(min=0)
        share = np.where(
            (tokens > 0) & (alone_ns > 0), alone_ns / (alone_ns + self._token_ns * of_others).clip(min=1), 1
        )
        return alone_ns, share

    def decodes_within(self, start_ns: Column, end_ns: Column) -> Column:
        return np.asarray(np.subtract(*np.searchsorted(self._decodes_done_ns, [end_ns, start_ns], "right")))

    def _held_by(self, reason: str) -> IntervalSet:
        """While that kept waiting requests out."""
        is_held = (
            self.loads["held_by"] == HELD_BY.index(reason) if self.loads is not None else np.zeros(0, bool)
        )
        return IntervalSet(self._loads_ns[is_held], np.r_[self._loads_ns, NEVER // 2][1:][is_held])

    @property
    def has_queue(self) -> Column:
        """By step: whether requests were left waiting when it was scheduled."""
        is_waiting = self.loads["waiting"] > 0 if self.loads is not None else np.zeros(0, bool)
        return np.asarray(
            np.r_[False, is_waiting][np.searchsorted(self._loads_ns, self.steps.start_ns + self._zero_ns)]
        )

    def load_at(self, time_ns: int) -> Column | None:
        place = int(np.searchsorted(self._loads_ns, time_ns, "right")) - 1
        return None if self.loads is None or place < 0 else np.asarray(self.loads[place])

    def main_stall(self, start_ns: Column, end_ns: Column) -> Reason | None:
        """In some stretches of time. A rank cannot see the pause of another process that it waits for."""
        lost_ns = {
            reason: int(cover.within(start_ns, end_ns).sum()) for reason, cover in self._stalls.items()
        }
        if not any(lost_ns.values()):
            return None
        main = max(lost_ns, key=lost_ns.__getitem__)
        pause = main_pause(self.pauses | self._pauses_of_ranks, start_ns, end_ns, lost_ns[main] / 2)
        return pause if pause and main.cause in ("unknown", "waiting") else main

    def _stalls_by_reason(self, stalls: Sequence[RankStalls], busy: IntervalSet) -> dict[Reason, IntervalSet]:
        found: defaultdict[Reason, list[Intervals]] = defaultdict(list)
        prompts = self.steps[np.isin(self.steps.stage, (PREFILL, MIXED))]
        long_steps = prompts.number[prompts.tokens > np.median(prompts.tokens)] if len(prompts) else _NONE
        for stalled in (one for one in stalls if one.reason.cause not in ("prefill", "cache_full")):
            rows = stalled.rows
            # A long prompt takes longer than the short ones suggest.
            is_doubtful = np.isin(rows["step"], long_steps) & ~rows["between_steps"]
            is_kept = ~is_doubtful if stalled.reason.cause == "unknown" else np.ones(len(rows), bool)
            start_ns, end_ns = self._placed(stalled)
            found[Reason(stalled.reason.cause, stalled.detail)].append((start_ns[is_kept], end_ns[is_kept]))
        for reason, cover in self.pauses.items():  # those of an idle engine delay no step, only a new request
            is_idle = 2 * busy.within(*_edges(cover)) < cover.end_ns - cover.start_ns
            found[reason].append((cover.start_ns[is_idle], cover.end_ns[is_idle]))
        return {reason: _union(intervals) for reason, intervals in found.items()}

    def _placed(self, stalled: RankStalls) -> Intervals:
        rows = stalled.rows
        start_ns = (
            np.where(rows["between_steps"], rows["start_ns"], rows["end_ns"] - rows["lost_ns"])
            + self._zero_ns
        )
        return start_ns, start_ns + rows["lost_ns"]


def pauses_of(pauses: dict[str, IntervalSet], zero_ns: int) -> dict[Reason, IntervalSet]:
    """Those that stop the whole process."""
    found: defaultdict[Reason, list[Intervals]] = defaultdict(list)
    for name, cover in pauses.items():
        if (reason := PAUSES.get(name)) and reason.cause not in ("cache_full", "cpu_starved"):
            found[reason].append((cover.start_ns + zero_ns, cover.end_ns + zero_ns))
    return {reason: _union(intervals) for reason, intervals in found.items()}


def main_pause(
    pauses: dict[Reason, IntervalSet], start_ns: Column, end_ns: Column, least_ns: float
) -> Reason | None:
    lost_ns = {reason: int(cover.within(start_ns, end_ns).sum()) for reason, cover in pauses.items()}
    return max(
        (reason for reason in lost_ns if lost_ns[reason] >= least_ns), key=lost_ns.__getitem__, default=None
    )


def _edges(cover: IntervalSet) -> Intervals:
    return cover.start_ns, cover.end_ns


def _union(parts: Iterable[Intervals]) -> IntervalSet:
    return IntervalSet(*map(np.concatenate, zip((_NONE, _NONE), *parts, strict=True)))


def _no_steps() -> Steps:
    return Steps(*[_NONE] * len(Steps.__dataclass_fields__))


def _decode_alone_ns(decodes: Steps) -> float | None:
    """That of the smallest batch that ran, which is all that is known of a batch of one."""
    _, median_ns, counts = medians_by(decodes.batch_size, decodes.cycle_ns)
    known_ns = median_ns[counts >= _FEWEST_STEPS]
    return float(known_ns.min()) if len(known_ns) else None


def _prefill_costs_ns(prefills: Steps) -> tuple[float, float]:
    """Of a step and of a token: least squares of relative errors, which gives a stall next to no weight."""
    sized = prefills[prefills.tokens > 0]
    relative = np.c_[np.ones(len(sized)), sized.tokens] / sized.time_ns.clip(min=1)[:, None]
    step_ns, token_ns = np.linalg.lstsq(relative, np.ones(len(sized)), rcond=None)[0].clip(min=0).tolist()
    return step_ns, token_ns
