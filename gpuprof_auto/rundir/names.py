"""Ranks, and the names of their traces, which follow SGLang's."""

from dataclasses import dataclass
from typing import Literal

STAGE_SUFFIXES = {"prefill": "EXTEND", "decode": "DECODE", "mixed": "MIXED"}
TRACE_SUFFIX = ".trace.json.gz"
NSYS_CAPTURE_RANGE = "gpuprof.capture"

ServerRole = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Rank:
    """A worker's place in its job. An axis is None where the job has no such parallelism."""

    number: int = 0  # unique within the job
    world_size: int = 1
    tp: int = 0
    dp: int | None = None
    pp: int | None = None
    ep: int | None = None
    role: ServerRole | None = None  # where prefill and decode have servers, and so jobs, of their own
    shares_collectives: bool | None = None  # with the other data-parallel ranks, if the engine says

    @property
    def label(self) -> str:
        axes = {"TP": self.tp, "DP": self.dp, "PP": self.pp, "EP": self.ep}
        place = "-".join(f"{axis}-{index}" for axis, index in axes.items() if index is not None)
        return f"{self.role}-{place}" if self.role else place

    @property
    def group(self) -> str:
        """The same for the ranks of a run that give each step the same number."""
        replica = f"replica {0 if self.shares_collectives else self.dp or 0}"
        return f"{self.role} {replica}" if self.role else replica


def step_label(stage: str, batch_size: int | None, tokens: int | None, mode: str | None = None) -> str:
    mode = mode or STAGE_SUFFIXES.get(stage, "OTHER")
    batch = "" if batch_size is None else f" bs={batch_size}"
    return f"step[{mode}{batch}{f' toks={tokens}' if mode == 'EXTEND' and tokens is not None else ''}]"


def trace_name(prefix: str | None, capture_id: str, rank: Rank, stage: str) -> str:
    return _name(prefix, capture_id, rank.label, STAGE_SUFFIXES.get(stage))


def merged_name(prefix: str | None, capture_id: str, stage: str, role: str | None = None) -> str:
    return _name("merged", prefix, capture_id, role, STAGE_SUFFIXES.get(stage))


def snapshot_name(trace: str, number: int) -> str:
    """Of the memory snapshot of a capture's first piece, and of any later one."""
    return trace.removesuffix(TRACE_SUFFIX) + (f"-memory.{number}.pickle" if number > 1 else "-memory.pickle")


def _name(*parts: str | None) -> str:
    return "-".join(filter(None, parts)) + TRACE_SUFFIX
