"""When one rank stalls, all that meet it in a collective do. This finds the one that began it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpuprof_auto.outside.evidence.activity import LogActivity
from gpuprof_auto.outside.evidence.intervals import IntervalSet
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.spans import IN_STEP, ON_DEVICE
from gpuprof_auto.outside.evidence.steps import MIXED, PREFILL
from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.ranks.peers import working_groups
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.stalls.detect import PEERS_PREFILL, PROFILER, WAITING, RankStalls, detect_stalls
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, groups

_OWN_CAUSE = 3


class StallFinder:
    """Takes one rank at a time, and keeps little of each."""

    def __init__(self) -> None:
        self.roles = Roles.of({})
        self.prefills: dict[JobRank, Column] = {}  # the numbers of the steps that held one
        self.pauses: dict[
            JobRank, tuple[int | None, dict[str, IntervalSet]]
        ] = {}  # with the zero of their clock
        self._stalls: list[RankStalls] = []

    def add(self, logged: LogActivity, is_judged: bool = True) -> None:
        self.roles |= logged.roles
        self.pauses[logged.rank] = logged.zero_unix_ns, logged.pauses
        self.prefills[logged.rank] = logged.steps.number[np.isin(logged.steps.stage, (PREFILL, MIXED))]
        if is_judged:
            self._stalls += detect_stalls(logged)

    @cached_property
    def blamed(self) -> list[RankStalls]:
        """Ask once all ranks have been added."""
        return list(_attribute_stalls(self._stalls, self.roles, self.prefills))


def _attribute_stalls(
    stalls: list[RankStalls], roles: Roles, prefills: Mapping[JobRank, Column]
) -> Iterator[RankStalls]:
    rank_groups = working_groups(prefills)
    group_of = {rank: index for index, group in enumerate(rank_groups) for rank in group}
    yield from (stalled for stalled in stalls if stalled.reason.cause == "prefill")
    own = (stalled for stalled in stalls if stalled.reason.cause != "prefill")
    for group in group_by(own, lambda stalled: group_of[stalled.rank]):
        likeliest = _LikeliestByStep(group, roles)
        anywhere = np.unique(
            np.concatenate([prefills[rank] for rank in rank_groups[group_of[group[0].rank]]])
        )
        for stalled in group:
            for origin, rows in groups(likeliest.origins_of(stalled) + 1, np.arange(len(stalled.rows))):
                part = replace(stalled, rows=stalled.rows[rows])
                if not origin:
                    yield from _beside_prefills(part, anywhere, prefills[part.rank])
                elif group[origin - 1].reason == PROFILER:
                    yield replace(part, reason=PROFILER)
                else:
                    yield replace(part, reason=WAITING, waited_for=group[origin - 1].rank)


def _beside_prefills(stalled: RankStalls, anywhere: Column, own: Column) -> Iterator[RankStalls]:
    """Under data-parallel attention, each rank's step lasts as long as the largest batch of any."""
    step = stalled.rows["step"]
    is_beside = (
        np.isin(step, anywhere) & ~np.isin(step, own) & (stalled.reason.cause in ("unknown", "waiting"))
    )
    for reason, rows in ((PEERS_PREFILL, is_beside), (stalled.reason, ~is_beside)):
        if rows.any():
            yield replace(stalled, reason=reason, rows=stalled.rows[rows])


def _likelihood(stalled: RankStalls, roles: Roles) -> int:
    """A GPU that has all its work waits for a peer, and so may a host wherever it needs a result."""
    cause, _, span = stalled.reason
    if cause == "waiting" or span == ON_DEVICE:
        return 0
    if cause != "unknown":
        return _OWN_CAUSE
    return 1 if span in (None, IN_STEP) or roles.get(span or "") in ("forward", "sample", "results") else 2


class _LikeliestByStep:
    """The likeliest stall at each step of a group of ranks."""

    def __init__(self, group: list[RankStalls], roles: Roles) -> None:
        self._roles = roles
        owner = np.repeat(np.arange(len(group)), [len(stalled.rows) for stalled in group])
        step = np.concatenate([stalled.rows["step"] for stalled in group])
        lost_ns = np.concatenate([stalled.lost_ns for stalled in group])
        likelihood = np.array([_likelihood(stalled, roles) for stalled in group])[owner]
        rank = np.array([stalled.rank.number for stalled in group])[owner]
        order = np.lexsort((-lost_ns, -likelihood, step))
        self._step, first = np.unique(step[order], return_index=True)
        self._owner, self._lost_ns, self._likelihood, self._rank = (
            column[order[first]] for column in (owner, lost_ns, likelihood, rank)
        )

    def origins_of(self, stalled: RankStalls) -> Column:
        """A delay after a step's last collective is felt by the others in the next step."""
        origin = np.full(len(stalled.rows), NOT_FOUND)
        likelihood = np.full(len(stalled.rows), _likelihood(stalled, self._roles))
        for offset in (0, -1, 1):
            step = stalled.rows["step"] + offset
            at = np.searchsorted(self._step, step).clip(max=len(self._step) - 1)
            is_likelier = (self._step[at] == step) & (self._rank[at] != stalled.rank.number)
            is_likelier &= (self._likelihood[at] > likelihood) & (2 * self._lost_ns[at] >= stalled.lost_ns)
            origin[is_likelier], likelihood[is_likelier] = (
                self._owner[at][is_likelier],
                self._likelihood[at][is_likelier],
            )
        return origin
