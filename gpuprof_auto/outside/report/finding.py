"""One thing worth saying."""

from dataclasses import dataclass

FEWEST_STEPS = 4


@dataclass(frozen=True)
class Moment:
    time: str | None  # None where the input has no clock
    step: int | None
    duration_ms: float


@dataclass(frozen=True)
class Finding:
    kind: str
    sentence: str
    next_step: str | None
    headline: str  # a few words, the cause first
    cost_share: float | None = None  # of the time; None where it is not measured
    stage: str | None = None
    moment: Moment | None = None

    @property
    def is_of_whole_period(self) -> bool:
        """The others know only the steps that were read, which in a long run are the latest."""
        return self.kind in ("hang", "gpu_health", "lasting_change") or self.kind.endswith("_in_history")


def share_of(lost_ms: float, total_ms: float) -> float:
    return round(min(float(lost_ms) / max(float(total_ms), 1e-9), 1.0), 4)


def capture_command(stage: str) -> str:
    return f"gpuprof capture RUN {stage}:5"
