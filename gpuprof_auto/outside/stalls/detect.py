"""Which steps of one rank stalled, and what that rank's own log gives as the reason."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.activity import LogActivity, StackSample
from gpuprof_auto.outside.evidence.spans import ON_DEVICE, place_of
from gpuprof_auto.outside.evidence.steps import DECODE, MIXED, OTHER, PREFILL, UNKNOWN, medians_by
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.stalls.expected import expected_times
from gpuprof_auto.outside.traces.columns import Column, groups
from gpuprof_auto.rundir import step_log

STALL_RATIO = 1.7  # so that a step of twice the expected time is found despite noise
LEAST_STALL_NS = 2e6


class Reason(NamedTuple):
    cause: str
    detail: str
    span: str | None = None  # where an unexplained stall spent its time

    @property
    def shares_step(self) -> bool:
        """Another request's prefill made a decode step longer."""
        return self in (CHUNK, PEERS_PREFILL)


PREFILLS = Reason("prefill", "a prefill ran between two decode steps")
CHUNK = Reason("prefill", "a prefill chunk shared the step")
PROFILER = Reason("capture", "a gpuprof capture")
WAITING = Reason("waiting", "waited for another rank")
PEERS_PREFILL = Reason("prefill", "a rank that shares its collectives ran a prefill")
_STARVED = Reason("cpu_starved", "waited for a free core")
_STOPPED = Reason("stopped", "the process was stopped, as by a signal, a debugger or a paused container")
_NO_REASON = Reason("unknown", "cause unknown")
PAUSES = {
    **{f"{step_log.GC} generation {n}": Reason("gc", f"generation-{n} GC") for n in range(3)},
    step_log.TORCH_COMPILE: Reason("compile", "torch.compile"),
    step_log.TRITON_COMPILE: Reason("compile", "Triton compilation"),
    step_log.CAPTURE_START: PROFILER,
    step_log.CAPTURE_STOP: PROFILER,
    step_log.CPU_WAIT: _STARVED,
    step_log.STOPPED: _STOPPED,
    step_log.CACHE_FULL: Reason("cache_full", "requests waited for room in the KV cache"),
}

# A row is one cause's share of a stall, `lost_ns`. The stall holds the steps from `first_step` to `step`.
_TIMES = ("start_ns", "end_ns", "duration_ns", "expected_ns", "lost_ns")
_STALL = np.dtype(
    [(name, np.int64) for name in ("first_step", "step", "stage", *_TIMES)]
    + [("between_steps", bool), ("is_largest_share", bool)]
)


@dataclass(frozen=True)
class RankStalls:
    """The stalls of one rank that have one reason. There may be a million, so they are a record array."""

    rank: JobRank
    reason: Reason
    rows: Column
    zero_unix_ns: int | None
    stacks: list[StackSample]
    waited_for: JobRank | None = None

    @property
    def lost_ns(self) -> Column:
        return np.asarray(self.rows["lost_ns"])

    @property
    def detail(self) -> str:
        if self.waited_for:
            return f"waited for {self.waited_for.name}"
        _, detail, span = self.reason
        return detail if span is None else f"{detail}, {place_of(span)}"


def detect_stalls(log: LogActivity) -> list[RankStalls]:
    """With every delay by prefills, however short: another stall in that time may yet make it long."""
    stalls = list(_Detector(log.whole_log or log).stalls())
    if log.whole_log:
        stalls = [replace(one, rows=one.rows[np.isin(one.rows["step"], log.steps.number)]) for one in stalls]
    return [stalled for stalled in stalls if len(stalled.rows)]


class _Detector:
    def __init__(self, log: LogActivity) -> None:
        self._log, self._steps = log, (steps := log.steps)
        began_ns = steps.began_ns
        step, gap = (began_ns, steps.done_ns), (began_ns - steps.idle_before_ns, began_ns)
        self._time_ns = steps.time_ns - log.asleep_or_reloading.within(*step)
        # A pause costs nothing while the GPU has work.
        paused_ns = np.minimum(
            self._longest_pause_ns(*step, log.cpu_ns), steps.time_ns - steps.gpu_after_launch_ns
        )
        unpaused_ns = self._time_ns - paused_ns
        self._expected_ns = expected_times(steps, unpaused_ns)
        self._gap_ns = steps.idle_before_ns - log.asleep_or_reloading.within(*gap)
        paused_ns = np.minimum(self._longest_pause_ns(*gap), self._gap_ns)
        self._expected_gap_ns = np.nan_to_num(expected_times(steps, self._gap_ns - paused_ns))
        # Before any other step, the program may have been waiting for a request without saying so.
        has_requests = ~steps.may_have_idled & ((steps.stage != OTHER) | steps.is_filler)
        self._gap_ns = np.where(has_requests, self._gap_ns, paused_ns)
        self._expected_gap_ns *= has_requests
        self._is_sparse = np.isnan(self._expected_ns)
        self._expected_ns[self._is_sparse] = unpaused_ns[self._is_sparse]

    def stalls(self) -> Iterator[RankStalls]:
        expected_ns, lost_in_gap_ns = self._expected_ns, self._gap_ns - self._expected_gap_ns
        # A rank that starts a step early waits that much longer in it, and loses nothing.
        in_step = is_stall(
            self._time_ns + np.where(self._steps.follows_idle, 0, lost_in_gap_ns.clip(max=0)), expected_ns
        )
        in_gap = is_stall(expected_ns + lost_in_gap_ns, expected_ns)
        in_gap &= is_stall(self._gap_ns, self._expected_gap_ns)
        yield from self._own(np.flatnonzero(in_step | in_gap), in_gap)
        usual_ns = np.where(in_step, expected_ns, self._time_ns)  # no moment counts twice
        yield self._behind_prefills(usual_ns + np.where(in_gap, self._expected_gap_ns, self._gap_ns))
        yield self._beside_chunks(usual_ns)

    def _own(self, rows: Column, in_gap: Column) -> Iterator[RankStalls]:
        steps, has_gap = self._steps, in_gap[rows]
        found = self._records(
            rows,
            steps.began_ns[rows] - np.where(has_gap, steps.idle_before_ns[rows], 0),
            self._time_ns[rows] + np.where(has_gap, self._gap_ns[rows], 0),
            self._expected_ns[rows] + np.where(has_gap, self._expected_gap_ns[rows], 0),
        )
        found["between_steps"] = has_gap
        reasons, code = self._explain(rows, found)
        is_first = np.isin(rows, np.unique(steps.stage, return_index=True)[1])
        # A filler takes as long as whatever its peers run.
        is_unjudged = ((is_first | steps.is_filler[rows]) & ~has_gap) | self._is_sparse[rows]
        for index, alike in groups(code, np.arange(len(rows))):
            is_excused = reasons[index].cause in ("unknown", "waiting")
            yield self._stalled(reasons[index], found[alike[~(is_unjudged[alike] & is_excused)]])

    def _explain(self, rows: Column, found: Column) -> tuple[list[Reason], Column]:
        """The GPU, or the longest pause, if that has half of the lost time. Else the span that has."""
        log, steps, lost_ns = self._log, self._steps, found["lost_ns"]
        stretch = found["start_ns"], found["end_ns"]
        usual_wait_ns = np.median(log.waits.within(steps.began_ns, steps.done_ns))
        paused_ns: dict[Reason, Column] = {}
        for name, cover in log.pauses.items():
            if reason := PAUSES.get(name):
                paused_ns[reason] = paused_ns.get(reason, 0) + cover.within(*stretch)
        paused_ns[WAITING] = log.waits.within(*stretch) - usual_wait_ns
        # Any other pause may hold these. Each lengthens a wait that it falls in.
        for reason, most in ((_STARVED, 0.62), (_STOPPED, 0.6), (WAITING, 0.55)):
            paused_ns[reason] = np.minimum(paused_ns.get(reason, 0), most * lost_ns)
        explained_ns = np.array(list(paused_ns.values()))
        is_on_device = self._lost_on_device_ns(rows) > lost_ns / 2
        is_explained = (explained_ns.max(axis=0) >= lost_ns / 2) & ~is_on_device
        places = [_NO_REASON._replace(span=name) for name in (ON_DEVICE, None, *log.spans.names)]
        reasons = [*paused_ns, PROFILER, *places]
        place = np.where(is_on_device, 0, 2 + self._span_holding(rows, lost_ns))
        code = np.where(is_explained, explained_ns.argmax(axis=0), len(paused_ns) + 1 + place)
        # In a capture, the rank that is waited for is busy with ours too.
        is_ours = ~steps.is_undisturbed[rows] & (~is_explained | (code == reasons.index(WAITING)))
        return reasons, np.where(is_ours, len(paused_ns), code)

    def _lost_on_device_ns(self, rows: Column) -> Column:
        """After the host had launched the whole step. That is where a GPU waits for another rank's."""
        steps = self._steps
        stages, usual_share, _ = medians_by(
            steps.stage, steps.gpu_after_launch_ns / steps.time_ns.clip(min=1)
        )
        usual_ns = usual_share[np.searchsorted(stages, steps.stage[rows])] * self._expected_ns[rows]
        return np.asarray(steps.gpu_after_launch_ns[rows] - usual_ns)

    def _span_holding(self, rows: Column, lost_ns: Column) -> Column:
        """-1 where no span does."""
        spans, holder = self._log.spans, np.full(len(self._steps) + 1, -1)
        results = self._log.roles.names("results")
        lags = np.array([name.startswith(results) for name in spans.names], int)
        step = spans.step + lags[spans.name]
        enough_ns = np.full(len(holder), np.inf)
        enough_ns[rows] = lost_ns / 2
        long = np.flatnonzero(spans.ns >= enough_ns[step])
        mean_ns = np.bincount(spans.name, spans.ns) / np.bincount(spans.name).clip(min=1)
        long = long[np.argsort(spans.ns[long] - mean_ns[spans.name[long]])]
        holder[step[long]] = spans.name[long]  # the last of a step is its longest
        return np.asarray(holder[rows])

    def _behind_prefills(self, cycle_ns: Column) -> RankStalls:
        """A decode step whose requests had to wait for the prefills of others."""
        steps = self._steps
        others = np.flatnonzero((steps.stage != PREFILL) & ~steps.is_filler)
        before, rows = others[:-1], others[1:]
        idled = np.cumsum(steps.follows_idle)
        is_behind = (steps.stage[rows - 1] == PREFILL) & (idled[rows] == idled[before])
        is_behind &= np.isin(steps.stage[before], (DECODE, MIXED)) & (steps.stage[rows] == DECODE)
        before, rows = before[is_behind], rows[is_behind]
        holds_older = (steps.batch_size[rows] > steps.batch_size[rows - 1]) | (
            steps.batch_size[rows] == UNKNOWN
        )
        holds_older |= holds_older.any() & (steps.context[rows] == UNKNOWN)
        total_ns = np.cumsum(cycle_ns)
        expected_ns = (self._expected_ns + self._expected_gap_ns)[rows]
        duration_ns = total_ns[rows - 1] - total_ns[before] + expected_ns
        found = self._records(rows, steps.done_ns[before], duration_ns, expected_ns)
        found["between_steps"], found["first_step"] = True, steps.number[before + 1]
        return self._stalled(PREFILLS, found[holds_older])

    def _beside_chunks(self, time_ns: Column) -> RankStalls:
        steps = self._steps
        decodes = np.flatnonzero(steps.stage == DECODE)
        rows = np.flatnonzero((steps.stage == MIXED) & bool(len(decodes)))
        nearest = decodes[(np.searchsorted(decodes, rows) - 1).clip(min=0)]
        found = self._records(rows, steps.began_ns[rows], time_ns[rows], self._expected_ns[nearest])
        return self._stalled(CHUNK, found[found["lost_ns"] > 0])

    def _records(self, rows: Column, start_ns: Column, duration_ns: Column, expected_ns: Column) -> Column:
        found, steps = np.zeros(len(rows), _STALL), self._steps
        found["first_step"] = found["step"] = steps.number[rows]
        found["stage"], found["start_ns"], found["end_ns"] = steps.stage[rows], start_ns, steps.done_ns[rows]
        found["lost_ns"], found["is_largest_share"] = duration_ns - expected_ns, True
        found["duration_ns"], found["expected_ns"] = duration_ns, expected_ns
        return found

    def _stalled(self, reason: Reason, found: Column) -> RankStalls:
        stacks = self._log.stacks if reason.cause == "unknown" else []
        return RankStalls(self._log.rank, reason, found, self._log.zero_unix_ns, stacks)

    def _longest_pause_ns(self, start_ns: Column, end_ns: Column, cpu_ns: Column | int = 0) -> Column:
        """Pauses nest, as a collection does in a compilation, so they cannot be added up."""
        within_ns = {name: cover.within(start_ns, end_ns) for name, cover in self._log.pauses.items()}
        if step_log.CPU_WAIT in within_ns:  # the waits of several steps are logged as one, over their work
            within_ns[step_log.CPU_WAIT] = np.minimum(
                within_ns[step_log.CPU_WAIT], end_ns - start_ns - cpu_ns
            )
        return np.asarray(np.max([0 * start_ns, *within_ns.values()], axis=0))


def is_stall(time_ns: Column, expected_ns: Column) -> Column:
    return np.asarray((time_ns >= STALL_RATIO * expected_ns) & (time_ns - expected_ns >= LEAST_STALL_NS))
