"""Which ranks may be compared with which."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from gpuprof_auto.outside.runs.job_ranks import JobRank

_Item = TypeVar("_Item")


def partition(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    alike = defaultdict(list)
    for item in items:
        alike[key(item)].append(item)
    return list(alike.values())


def working_groups(ranks: Iterable[JobRank]) -> list[list[JobRank]]:
    """Ranks of one pipeline stage that meet in collectives."""
    found = []
    for stage in partition(sorted(ranks, key=lambda m: m.order), lambda m: (m.job, m.pp)):
        found += [stage] if shares_collectives(stage) else partition(stage, lambda rank: rank.dp)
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
