"""Which ranks may be compared with which."""

from collections.abc import Iterable

from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.runs.job_ranks import JobRank


def working_groups(ranks: Iterable[JobRank]) -> list[list[JobRank]]:
    """Ranks of one pipeline stage that meet in collectives."""
    found = []
    for stage in group_by(sorted(ranks, key=lambda rank: rank.order), lambda rank: (rank.job, rank.pp)):
        found += [stage] if shares_collectives(stage) else group_by(stage, lambda rank: rank.dp)
    return found


def shares_collectives(stage: list[JobRank]) -> bool:
    """Plain replicas repeat the tensor-parallel ranks. Data-parallel attention and experts divide them.

    The engine's own word counts for more: vLLM divides experts among replicas that look plain.
    """
    if (said := stage[0].shares_collectives) is not None:
        return said
    repeats_ranks = len({rank.tp for rank in stage}) < len(stage)
    has_own_experts = len({rank.ep for rank in stage}) == len(stage)
    return has_own_experts or not repeats_ranks
