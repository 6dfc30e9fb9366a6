"""The hangs of some runs: the one that lasts now, one that a run ended in, and those that launchers kept."""

import time
from collections.abc import Container, Iterator

import msgspec

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.hangs import py_spy, words
from gpuprof_auto.outside.hangs import record as reasons
from gpuprof_auto.outside.hangs.position import AT_STANDSTILL, Position, position_of
from gpuprof_auto.outside.hangs.record import Hang, read_hangs
from gpuprof_auto.outside.hangs.verdict import HangVerdict, judge
from gpuprof_auto.outside.runs.heartbeat import SHORTEST_HANG_S, Heartbeat, is_stopped, may_be_alive
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.runs.processes import Process
from gpuprof_auto.outside.words import moment
from gpuprof_auto.rundir.control import group_of
from gpuprof_auto.rundir.records import ProcessStarted

_READ_S = 60  # of each log, before it stood still

_Workers = list[tuple[JobRank, Process]]


def hangs_of(sources: Sources) -> list[Hang]:
    """Oldest first. The launcher of each node tells of a hang, and the one that saw most has the word."""
    found = list(judged_hangs(sources))
    heartbeats_ns = [Heartbeat.of(process.folder).unix_ns for _, process in sources.workers]
    is_live = _is_live(sources.workers, time.time_ns())
    merged: list[Hang] = []
    for hang in sorted(
        [*(kept for run in sources.runs for kept in read_hangs(run.directory)), *found],
        key=lambda h: h.reason in reasons.VAGUE_REASONS,
    ):
        if hang.ended is None and not is_live:  # its launcher was killed too
            hang = hang.until(max([0, *heartbeats_ns]), ended_the_run=True)
        same = next((index for index, known in enumerate(merged) if _is_same(known, hang)), None)
        if same is None:
            merged.append(hang)
        elif hang.ended is None and merged[same].ended is None:
            merged[same] = msgspec.structs.replace(
                merged[same], since_s=max(hang.since_s, merged[same].since_s)
            )
    return sorted(map(words.afterwards, merged), key=lambda hang: hang.started)


def present_hang(sources: Sources, reads_stack: bool = True) -> Hang | None:
    """The oldest. Of a rank on another host, its own launcher may know more."""
    known = () if reads_stack else {group_of(rank, log.folder.path.name) for rank, log in sources.workers}
    hang = min(
        (one for one in judged_hangs(sources, known) if one.ended is None),
        key=lambda one: one.started,
        default=None,
    )
    if hang is None or hang.reason not in reasons.VAGUE_REASONS:
        return hang
    for kept in (kept for run in sources.runs for kept in read_hangs(run.directory)):
        if kept.ended is None and _is_same(kept, hang) and kept.reason not in reasons.VAGUE_REASONS:
            return msgspec.structs.replace(kept, since_s=hang.since_s, waiting=hang.waiting)
    return hang


def judged_hangs(sources: Sources, known: Container[str] = ()) -> Iterator[Hang]:
    """No stack is read for the groups whose hang is `known`."""
    newest = dict(sources.workers)
    workers = sorted(newest.items(), key=lambda worker: worker[0].order)
    for group in group_by(workers, lambda worker: (worker[0].job, worker[0].group)):
        now_ns, heartbeats = time.time_ns(), [Heartbeat.of(process.folder) for _, process in group]
        if not (is_live := _is_live(group, now_ns)):
            now_ns = max(own.unix_ns for own in heartbeats)
        if not any(own.may_be_stuck or (is_live and own.is_silent(now_ns)) for own in heartbeats):
            continue
        positions = [
            position_of(rank, process, sources.step_log_of(process, _READ_S), now_ns, is_live)
            for rank, process in group
        ]
        rank = group[0][0]
        is_whole_job = rank.dp is None or rank.shares_collectives
        unseen = sorted(
            set(range(rank.world_size if is_whole_job else 0)) - {one.rank.number for one in positions}
        )
        name = group_of(rank, group[0][1].folder.path.name)
        if verdict := judge(positions, bool(unseen)):
            hang = _hang(verdict, name, unseen, now_ns, reads_stack=is_live and name not in known)
            yield hang if is_live else hang.until(now_ns, ended_the_run=True)
        elif is_live and (scheduler := _stopped_scheduler(sources, group[0][1], positions)):
            yield _behind_scheduler(scheduler, positions, name, now_ns)


def _is_live(workers: _Workers, now_ns: int) -> bool:
    return any(may_be_alive(process.folder, now_ns) for _, process in workers)


def _hang(verdict: HangVerdict, group: str, unseen: list[int], now_ns: int, reads_stack: bool) -> Hang:
    reason, awaited, waiting = verdict
    first = (awaited or waiting)[0]
    stack = first.stack
    if reads_stack and reason in (reasons.STOPPED, reasons.GIL):
        stack = py_spy.read_stack(first.pid, first.thread, holds_gil=reason == reasons.GIL)
    where = words.where_of(first, stack)
    # A rank may have been idle, or gone, for long before the others needed it.
    since_ns = max((one.since_ns for one in awaited + waiting if one.seconds > 2), default=first.since_ns)
    numbers = unseen if reason == reasons.UNSEEN else [one.rank.number for one in awaited]
    return Hang(
        numbers,
        round((now_ns - since_ns) / 1e9, 3),
        reason,
        where,
        stack,
        [one.rank.number for one in waiting],
        group,
        moment(since_ns),
        None,
        False,
        *words.describe_hang(verdict, where, unseen),
    )


def _stopped_scheduler(sources: Sources, worker: Process, positions: list[Position]) -> Process | None:
    """Workers that get their batches from the process that started them wait for it between steps."""
    started = worker.last(ProcessStarted)
    if started and all(
        one.state == AT_STANDSTILL and one.standstill and one.standstill.has_work for one in positions
    ):
        for process in (process for run in sources.runs for process in run.others):
            if (pid := process.folder.local_pid) and pid == started.parent_pid and is_stopped(pid):
                return process
    return None


def _behind_scheduler(scheduler: Process, positions: list[Position], group: str, now_ns: int) -> Hang:
    hang = _hang(HangVerdict(reasons.ALL_STUCK, [], positions), group, [], now_ns, reads_stack=False)
    folder = scheduler.folder
    return msgspec.structs.replace(
        hang,
        reason=reasons.STOPPED,
        where=f"process {folder.pid} on {folder.host}",
        stack=None,
        sentence=(
            f"the ranks wait for their scheduler, process {folder.pid}, which is stopped by a signal or a"
            " debugger."
        ),
        next_step=words.next_step_of(reasons.STOPPED, folder.pid, folder.host),
    )


def _is_same(one: Hang, other: Hang) -> bool:
    are_last = all(hang.ended is None or hang.ended_the_run for hang in (one, other))
    is_as_old = abs(one.started - other.started).total_seconds() < SHORTEST_HANG_S
    return one.group == other.group and (are_last or is_as_old)
