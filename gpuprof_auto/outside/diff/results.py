"""The comparison, as it is printed."""

from dataclasses import dataclass

from gpuprof_auto.outside.diff.serving import Batches, RequestTime, Throughput
from gpuprof_auto.outside.diff.setups import Difference


@dataclass(frozen=True)
class PartChange:
    name: str
    old_ms: float
    new_ms: float
    change_ms: float


@dataclass(frozen=True)
class StageChange:
    verdict: str
    matched_steps: int
    old_ms: float
    new_ms: float
    change: float  # these two are shares of the old time
    noise: float
    mean_change: float  # these two count the stalls too
    mean_noise: float
    matched_share: float  # how far the two runs' mixes of loads overlap
    spans: list[PartChange]
    kernels: list[PartChange]
    operators: list[PartChange]  # their kernels' time


@dataclass(frozen=True)
class Gate:
    limit: float
    verdict: str
    reasons: list[str]


@dataclass(frozen=True)
class Diff:
    verdict: str
    source: str
    stages: dict[str, StageChange]
    not_compared: list[str]
    whole_trace_kernels: list[PartChange]  # where the traces mark no steps, or one each
    whole_trace_operators: list[PartChange]
    differences: list[Difference]
    throughput: Throughput | None
    batches: dict[str, Batches]
    request_times: dict[str, RequestTime]
    startup: list[PartChange]  # the largest change first
    periods: dict[str, str]  # of `old` and `new`, in words
    gate: Gate | None = None
    schema: int = 1
