"""Which ranks may be compared with which."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from gpuprof_auto.outside.evidence.members import Member

_Item = TypeVar("_Item")


def partition(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    alike = defaultdict(list)
    for item in items:
        alike[key(item)].append(item)
    return list(alike.values())


def working_groups(members: Iterable[Member]) -> list[list[Member]]:
    """Ranks of one pipeline stage that meet in collectives."""
    found = []
    for stage in partition(sorted(members, key=lambda m: m.order), lambda m: (m.job, m.rank.pp)):
        found += [stage] if shares_collectives(stage) else partition(stage, lambda member: member.rank.dp)
    return found


def shares_collectives(stage: list[Member]) -> bool:
    """Plain replicas repeat the tensor-parallel ranks. Data-parallel attention and experts divide them.

    The engine's own word counts for more: vLLM divides experts among replicas that look plain.
    """
    if (said := stage[0].rank.shares_collectives) is not None:
        return said
    repeats_ranks = len({member.rank.tp for member in stage}) < len(stage)
    has_own_experts = len({member.rank.ep for member in stage}) == len(stage)
    return has_own_experts or not repeats_ranks
