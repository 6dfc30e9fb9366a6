"""Whether a group of ranks hangs, and for which of them the others wait."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from gpuprof_auto.outside.hangs import record as reasons
from gpuprof_auto.outside.hangs.position import AT_STANDSTILL, PROGRESSING, Position
from gpuprof_auto.outside.runs.heartbeat import SHORTEST_HANG_S, SILENT_ON_ANOTHER_HOST_S
from gpuprof_auto.rundir.tally import UNNAMED_COLLECTIVE

_WAITS_FOR_WORK = re.compile(r"broadcast|recv|barrier|^scatter|wait")  # where an idle server's ranks may rest


class HangVerdict(NamedTuple):
    reason: str
    awaited: list[Position]
    waiting: list[Position]


def judge(group: list[Position], has_unseen_ranks: bool) -> HangVerdict | None:
    """`group` is in the order of its ranks."""
    waiting = [one for one in group if one.collective or one.waits_for_gpu]
    if (stopped := _in_state(group, reasons.STOPPED)) and _longest_s(stopped) >= SHORTEST_HANG_S:
        return _verdict(reasons.STOPPED, stopped, group)
    if (dead := _in_state(group, reasons.DEAD)) and _longest_s(waiting) >= SHORTEST_HANG_S:
        return _verdict(reasons.DEAD, dead, group)
    group = [one for one in group if one.state != reasons.DEAD]
    stuck = [one for one in group if one.state != PROGRESSING and _is_held_up(one, group)]
    if (
        any(one.long_work for one in group)
        or not stuck
        or _longest_s(stuck) < max(one.timeout_s for one in group)
    ):
        return None
    for reason in (reasons.STOPPED, reasons.GIL, reasons.NOT_RESPONDING):
        if frozen := [one for one in _in_state(group, reason) if waiting or one.has_work]:
            return _verdict(reason, frozen, group)
    in_collectives = [one for one in stuck if one.collective]
    verdict = _behind_collectives(group, in_collectives) if in_collectives else _among_hosts(group, stuck)
    if has_unseen_ranks and (not verdict.awaited or (verdict.reason == reasons.GPU and len(group) == 1)):
        # What those are doing cannot be seen, and it may be long work.
        return (
            HangVerdict(reasons.UNSEEN, [], stuck) if _longest_s(stuck) >= SILENT_ON_ANOTHER_HOST_S else None
        )
    return verdict


def _is_held_up(one: Position, group: list[Position]) -> bool:
    if not one.collective:
        return one.has_work
    if any(other.is_stepping for other in group):
        return False
    # The first rank is the one that waits for requests, so it does not wait for the others' sake.
    is_first = one.rank.number == 0 and ("broadcast" in one.collective or "barrier" in one.collective)
    return one.has_work or is_first or not _WAITS_FOR_WORK.search(one.collective)


def _behind_collectives(group: list[Position], waiting: list[Position]) -> HangVerdict:
    if not (outside := [one for one in group if not one.collective]):
        return _by_collective(group)
    behind = _least_advanced(outside)
    if not (in_python := [one for one in behind if not one.waits_for_gpu]):
        return _verdict(reasons.GPU, behind, group)
    has_gone_on = (
        in_python[0].progress > max(one.progress for one in waiting) and in_python[0].rank.pp is None
    )
    is_idle = all(one.state == PROGRESSING for one in in_python)
    return _verdict(reasons.MISMATCH if has_gone_on or is_idle else reasons.BLOCKED, in_python, group)


def _by_collective(group: list[Position]) -> HangVerdict:
    """All wait. Of two that differ, the odd one is in the collective that it has made less often."""
    if any(one.rank.pp is not None for one in group):  # stages differ even when all is well
        return HangVerdict(reasons.ALL_STUCK, [], group)

    are_named = all(one.collective != UNNAMED_COLLECTIVE for one in group)

    def call(one: Position) -> Hashable:
        return are_named and re.sub("send|recv", "", one.collective or ""), one.progress

    if len(set(map(call, group))) == 1:
        return HangVerdict(reasons.ALL_STUCK, [], group)
    counts = [one.standstill.earlier_calls if one.standstill else 0 for one in group]
    rarest = [one for one, count in zip(group, counts, strict=True) if 2 * count < max(counts)]
    return _verdict(reasons.MISMATCH, _odd_ones(group, call) or rarest or group, group)


def _among_hosts(group: list[Position], stuck: list[Position]) -> HangVerdict:
    """A GPU's collectives hold the GPU, so its host waits wherever it next needs a result."""
    standing = _in_state(group, AT_STANDSTILL)
    if len(group) == 1 or any(one.is_stepping for one in group):  # nobody waits for these
        in_python = [one for one in stuck if not one.waits_for_gpu]
        return HangVerdict(reasons.BLOCKED if in_python else reasons.GPU, in_python or stuck, [])
    is_pipeline, on_gpus = group[0].rank.pp is not None, [one for one in standing if one.waits_for_gpu]
    behind = stuck if is_pipeline else _least_advanced(standing if on_gpus else stuck)
    in_python = [one for one in behind if not one.waits_for_gpu]
    if on_gpus:
        # One that has launched all that the others have cannot be what their GPUs wait for.
        lacking = [
            one for one in in_python if is_pipeline or not one.progress[1] or not set(on_gpus) & set(behind)
        ]
        if lacking:
            return _verdict(reasons.BLOCKED, lacking, group)
        if not is_pipeline and not in_python and len(behind) < len(standing):
            return _verdict(reasons.GPU, behind, group)
        return HangVerdict(reasons.GPU, [], standing)
    if len(in_python) == len(group):
        # The others may be in a launch that cannot go on, or in a collective of compiled code.
        blocked = [one for one in group if one.standstill and one.standstill.is_blocked]
        odd = _odd_ones(group, lambda one: (one.stack or "").partition("\n")[0])
        in_python = odd or (blocked if len(blocked) < len(group) else [])
    return (
        _verdict(reasons.BLOCKED, in_python, stuck)
        if in_python
        else HangVerdict(reasons.ALL_STUCK, [], stuck)
    )


def _odd_ones(group: list[Position], key: Callable[[Position], Hashable]) -> list[Position]:
    """None, unless most agree."""
    ((usual, count),) = Counter(map(key, group)).most_common(1)
    return [one for one in group if key(one) != usual] if 2 * count > len(group) else []


def _least_advanced(positions: list[Position]) -> list[Position]:
    least = min(one.progress for one in positions)
    return [one for one in positions if one.progress == least]


def _in_state(group: list[Position], state: str) -> list[Position]:
    return [one for one in group if one.state == state]


def _longest_s(positions: list[Position]) -> float:
    return max((one.seconds for one in positions), default=0)


def _verdict(reason: str, awaited: list[Position], group: list[Position]) -> HangVerdict:
    return HangVerdict(
        reason, awaited, [one for one in _in_state(group, AT_STANDSTILL) if one not in awaited]
    )
