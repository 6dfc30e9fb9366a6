"""What one rank did, as one step log or one trace tells it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.intervals import IntervalSet
from gpuprof_auto.outside.evidence.kernels import Collectives, Kernels
from gpuprof_auto.outside.evidence.losses import Losses
from gpuprof_auto.outside.evidence.named_work import NamedWork
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.steps import Breakdown, Steps
from gpuprof_auto.outside.period import Period
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.traces.columns import Column


class StackSample(NamedTuple):
    time_ns: int
    text: str


@dataclass(frozen=True)
class Activity:
    rank: JobRank
    steps: Steps
    spans: Breakdown[str]
    roles: Roles
    has_spans: Column  # by step: a log's ring of spans comes round sooner than that of steps
    zero_unix_ns: int | None  # when its clock read 0, if that is known


@dataclass(frozen=True)
class LogActivity(Activity):
    pauses: dict[str, IntervalSet]  # by name
    cpu_ns: Column  # by step; 0 where it is not known
    waits: IntervalSet  # for other ranks, as far as torch.distributed did the waiting
    asleep_or_reloading: IntervalSet  # asleep, or taking new weights
    stacks: list[StackSample]
    overwritten: list[str]  # the kinds of record whose oldest are lost
    is_standing_still: bool = False  # the log ends inside a step that holds no prefill, or the wait for one
    whole_log: "LogActivity | None" = None  # of which this is a part

    def during(self, period: Period) -> "LogActivity | None":
        """The steps that fall in it, or whose wait does, even in part."""
        since_ns, until_ns = period.on_clock(self.zero_unix_ns or 0)
        steps = self.steps
        return self.only((steps.done_ns > since_ns) & (steps.began_ns - steps.idle_before_ns < until_ns))

    def only(self, is_kept: Column) -> "LogActivity | None":
        if not is_kept.any():
            return None
        spans, place = self.spans, np.where(is_kept, np.cumsum(is_kept) - 1, -1)
        return replace(
            self,
            steps=self.steps[is_kept],
            spans=Breakdown.of(spans.names, spans.name, place[spans.step], spans.ns),
            has_spans=self.has_spans[is_kept],
            cpu_ns=self.cpu_ns[is_kept],
            is_standing_still=self.is_standing_still and bool(is_kept[-1]),
            whole_log=self.whole_log or self,
        )

    @classmethod
    def without_pauses(cls, a: Activity) -> "LogActivity":
        never = IntervalSet(a.steps.start_ns[:0], a.steps.end_ns[:0])
        return cls(
            a.rank,
            a.steps,
            a.spans,
            a.roles,
            a.has_spans,
            a.zero_unix_ns,
            {},
            0 * a.steps.end_ns,
            never,
            never,
            [],
            [],
        )


@dataclass(frozen=True)
class GpuTime:
    """By step."""

    busy_ns: Column
    compute_ns: Column
    communication_ns: Column
    exposed_ns: Column  # communication with no compute beside it
    idle_ns: Column


@dataclass(frozen=True)
class TraceActivity(Activity):
    capture: str  # the same for the files that the ranks wrote together, where their names tell
    has_steps: bool  # if not, `steps` has one row for each piece of the trace
    work: Breakdown[str]  # kernels or, without a GPU, operators
    named: NamedWork  # the same, with more than their names
    gpu: GpuTime | None
    idle: Breakdown[str]  # the GPU's idle time, by the span that the host was in
    idle_by_operator: Breakdown[str]  # or by Python frame or span, where it was in none
    layers: Breakdown[str]  # without a GPU: the host's time by kind of layer
    pairs: Column  # by step: of a query and a key, which attention multiplies; UNKNOWN unless its label tells
    device: str | None
    kernels: Kernels
    collectives: Collectives  # those known by name
    losses: Losses
    lacks_kernels: Column  # by step; all that is said of its GPU is too low, and its idle time too high
