"""When one rank stalls, all that meet it in a collective do. This finds the one that began it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.spans import IN_STEP
from gpuprof_auto.outside.ranks.peers import partition, working_groups
from gpuprof_auto.outside.report.detect import WAITING, Stalled
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, groups

_OWN_CAUSE = 3


def blame_culprits(stalls: list[Stalled], roles: Roles) -> Iterator[Stalled]:
    members = working_groups({stalled.member for stalled in stalls})
    group_of = {member: index for index, group in enumerate(members) for member in group}
    yield from (stalled for stalled in stalls if stalled.reason.cause == "prefill")
    own = (stalled for stalled in stalls if stalled.reason.cause != "prefill")
    for group in partition(own, lambda stalled: group_of[stalled.member]):
        suspects = _Suspects(group, roles)
        for stalled in group:
            for culprit, rows in groups(suspects.culprits_of(stalled) + 1, np.arange(len(stalled.rows))):
                part = replace(stalled, rows=stalled.rows[rows])
                yield replace(part, reason=WAITING, waited_for=group[culprit - 1].member) if culprit else part


def _guilt(stalled: Stalled, roles: Roles) -> int:
    """A forward may hide a wait that the log does not see, so an unexplained stall elsewhere weighs more."""
    cause, _, span = stalled.reason
    if cause == "unknown":
        return 1 if span in (None, IN_STEP, *roles.names("forward")) else 2
    return 0 if cause == "waiting" else _OWN_CAUSE


class _Suspects:
    """The guiltiest stall at each step of a group of ranks."""

    def __init__(self, group: list[Stalled], roles: Roles) -> None:
        self._roles = roles
        owner = np.repeat(np.arange(len(group)), [len(stalled.rows) for stalled in group])
        step = np.concatenate([stalled.rows["step"] for stalled in group])
        lost_ns = np.concatenate([stalled.lost_ns for stalled in group])
        guilt = np.array([_guilt(stalled, roles) for stalled in group])[owner]
        rank = np.array([stalled.member.rank.number for stalled in group])[owner]
        order = np.lexsort((-lost_ns, -guilt, step))
        self._step, first = np.unique(step[order], return_index=True)
        self._owner, self._lost_ns, self._guilt, self._rank = (
            column[order[first]] for column in (owner, lost_ns, guilt, rank)
        )

    def culprits_of(self, stalled: Stalled) -> Column:
        """A delay after a step's last collective is felt by the others in the next step."""
        culprit = np.full(len(stalled.rows), NOT_FOUND)
        guilt = np.full(len(stalled.rows), _guilt(stalled, self._roles))
        for offset in (0, -1, 1):
            step = stalled.rows["step"] + offset
            at = np.searchsorted(self._step, step).clip(max=len(self._step) - 1)
            is_likelier = (self._step[at] == step) & (self._rank[at] != stalled.member.rank.number)
            is_likelier &= (self._guilt[at] > guilt) & (2 * self._lost_ns[at] >= stalled.lost_ns)
            culprit[is_likelier], guilt[is_likelier] = (
                self._owner[at][is_likelier],
                self._guilt[at][is_likelier],
            )
        return culprit
