"""One thing worth saying."""

from dataclasses import dataclass

FEWEST_STEPS = 4


@dataclass(frozen=True)
class Finding:
    kind: str
    sentence: str
    next_step: str | None


def capture_command(stage: str) -> str:
    return f"gpuprof capture RUN {stage}:5"
