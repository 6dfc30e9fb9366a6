"""When one rank stalls, all that meet it in a collective do. This finds the one that began it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpuprof_auto.outside.evidence.activity import Logged
from gpuprof_auto.outside.evidence.intervals import Cover
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.spans import IN_STEP, ON_DEVICE
from gpuprof_auto.outside.evidence.steps import MIXED, PREFILL
from gpuprof_auto.outside.ranks.peers import partition, working_groups
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.stalls.detect import PEERS_PREFILL, PROFILER, WAITING, Stalled, detect_stalls
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, groups

_OWN_CAUSE = 3


class StallFinder:
    """Takes one rank at a time, and keeps little of each."""

    def __init__(self) -> None:
        self.roles = Roles.of({})
        self.prefills: dict[JobRank, Column] = {}  # the numbers of the steps that held one
        self.pauses: dict[JobRank, tuple[int | None, dict[str, Cover]]] = {}  # with the zero of their clock
        self._stalls: list[Stalled] = []

    def add(self, logged: Logged, is_judged: bool = True) -> None:
        self.roles |= logged.roles
        self.pauses[logged.rank] = logged.zero_unix_ns, logged.pauses
        self.prefills[logged.rank] = logged.steps.number[np.isin(logged.steps.stage, (PREFILL, MIXED))]
        self._stalls += detect_stalls(logged) if is_judged else []

    @cached_property
    def blamed(self) -> list[Stalled]:
        """Ask once all ranks have been added."""
        return list(_blame_slow_replicas(self._stalls, self.roles, self.prefills))


def _blame_slow_replicas(
    stalls: list[Stalled], roles: Roles, prefills: Mapping[JobRank, Column]
) -> Iterator[Stalled]:
    ranks = working_groups(prefills)
    group_of = {rank: index for index, group in enumerate(ranks) for rank in group}
    yield from (stalled for stalled in stalls if stalled.reason.cause == "prefill")
    own = (stalled for stalled in stalls if stalled.reason.cause != "prefill")
    for group in partition(own, lambda stalled: group_of[stalled.rank]):
        suspects = _Suspects(group, roles)
        anywhere = np.unique(np.concatenate([prefills[rank] for rank in ranks[group_of[group[0].rank]]]))
        for stalled in group:
            for culprit, rows in groups(suspects.slow_replicas_of(stalled) + 1, np.arange(len(stalled.rows))):
                part = replace(stalled, rows=stalled.rows[rows])
                if not culprit:
                    yield from _beside_prefills(part, anywhere, prefills[part.rank])
                elif group[culprit - 1].reason == PROFILER:
                    yield replace(part, reason=PROFILER)
                else:
                    yield replace(part, reason=WAITING, waited_for=group[culprit - 1].rank)


def _beside_prefills(stalled: Stalled, anywhere: Column, own: Column) -> Iterator[Stalled]:
    """Under data-parallel attention, each rank's step lasts as long as the largest batch of any."""
    step = stalled.rows["step"]
    is_beside = (
        np.isin(step, anywhere) & ~np.isin(step, own) & (stalled.reason.cause in ("unknown", "waiting"))
    )
    for reason, rows in ((PEERS_PREFILL, is_beside), (stalled.reason, ~is_beside)):
        if rows.any():
            yield replace(stalled, reason=reason, rows=stalled.rows[rows])


def _guilt(stalled: Stalled, roles: Roles) -> int:
    """A GPU that has all its work waits for a peer, and so may a host wherever it needs a result."""
    cause, _, span = stalled.reason
    if cause == "waiting" or span == ON_DEVICE:
        return 0
    if cause != "unknown":
        return _OWN_CAUSE
    return 1 if span in (None, IN_STEP) or roles.get(span or "") in ("forward", "sample", "results") else 2


class _Suspects:
    """The guiltiest stall at each step of a group of ranks."""

    def __init__(self, group: list[Stalled], roles: Roles) -> None:
        self._roles = roles
        owner = np.repeat(np.arange(len(group)), [len(stalled.rows) for stalled in group])
        step = np.concatenate([stalled.rows["step"] for stalled in group])
        lost_ns = np.concatenate([stalled.lost_ns for stalled in group])
        guilt = np.array([_guilt(stalled, roles) for stalled in group])[owner]
        rank = np.array([stalled.rank.number for stalled in group])[owner]
        order = np.lexsort((-lost_ns, -guilt, step))
        self._step, first = np.unique(step[order], return_index=True)
        self._owner, self._lost_ns, self._guilt, self._rank = (
            column[order[first]] for column in (owner, lost_ns, guilt, rank)
        )

    def slow_replicas_of(self, stalled: Stalled) -> Column:
        """A delay after a step's last collective is felt by the others in the next step."""
        culprit = np.full(len(stalled.rows), NOT_FOUND)
        guilt = np.full(len(stalled.rows), _guilt(stalled, self._roles))
        for offset in (0, -1, 1):
            step = stalled.rows["step"] + offset
            at = np.searchsorted(self._step, step).clip(max=len(self._step) - 1)
            is_likelier = (self._step[at] == step) & (self._rank[at] != stalled.rank.number)
            is_likelier &= (self._guilt[at] > guilt) & (2 * self._lost_ns[at] >= stalled.lost_ns)
            culprit[is_likelier], guilt[is_likelier] = (
                self._owner[at][is_likelier],
                self._guilt[at][is_likelier],
            )
        return culprit
