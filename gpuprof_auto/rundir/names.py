"""Ranks, and the names of their traces, which follow SGLang's."""

from dataclasses import dataclass

STAGE_SUFFIXES = {"prefill": "EXTEND", "decode": "DECODE", "mixed": "MIXED"}
TRACE_SUFFIX = ".trace.json.gz"
NSYS_CAPTURE_RANGE = "gpuprof.capture"


@dataclass(frozen=True)
class Rank:
    """A worker's place in its job. An axis is None where the job has no such parallelism."""

    number: int = 0  # unique within the job
    world_size: int = 1
    tp: int = 0
    dp: int | None = None
    pp: int | None = None
    ep: int | None = None

    @property
    def label(self) -> str:
        axes = {"TP": self.tp, "DP": self.dp, "PP": self.pp, "EP": self.ep}
        return "-".join(f"{axis}-{index}" for axis, index in axes.items() if index is not None)


def step_label(stage: str, batch_size: int | None, tokens: int | None, mode: str | None = None) -> str:
    mode = mode or STAGE_SUFFIXES.get(stage, "OTHER")
    batch = "" if batch_size is None else f" bs={batch_size}"
    return f"step[{mode}{batch}{f' toks={tokens}' if mode == 'EXTEND' and tokens is not None else ''}]"


def trace_name(prefix: str | None, capture_id: str, rank: Rank, stage: str) -> str:
    return _name(prefix, capture_id, rank.label, STAGE_SUFFIXES.get(stage))


def merged_name(prefix: str | None, capture_id: str, stage: str) -> str:
    return _name("merged", prefix, capture_id, STAGE_SUFFIXES.get(stage))


def snapshot_name(trace: str, number: int) -> str:
    """Of the memory snapshot of a capture's first piece, and of any later one."""
    return f"{trace.removesuffix(TRACE_SUFFIX)}-memory{f'.{number}' * (number > 1)}.pickle"


def _name(*parts: str | None) -> str:
    return "-".join(filter(None, parts)) + TRACE_SUFFIX
