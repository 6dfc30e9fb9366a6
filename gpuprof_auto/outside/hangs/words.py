"""A verdict as a sentence, with a next step."""

import msgspec

from gpuprof_auto.outside.advice import AFTER_STALLS
from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.hangs import record as reasons
from gpuprof_auto.outside.hangs.position import Position
from gpuprof_auto.outside.hangs.record import Hang
from gpuprof_auto.outside.hangs.verdict import HangVerdict
from gpuprof_auto.outside.words import name_ranks

_MOST_PLACES = 4
_STATES = {
    reasons.STOPPED: "stopped by a signal or a debugger",
    reasons.DEAD: "dead",
    reasons.GIL: "frozen in a call that holds the GIL",
    reasons.NOT_RESPONDING: "silent: stopped, dead or holding the GIL",
    reasons.BLOCKED: "blocked in Python",
    reasons.GPU: "waiting for a GPU that does not advance",
}
_FLIGHT_RECORDER = "To see which collective each GPU has reached, run with TORCH_NCCL_TRACE_BUFFER_SIZE=2000."
_NEXT_STEPS = {
    reasons.STOPPED: "Find out what stopped it. To let it go on: kill -CONT {pid} on {host}",
    reasons.DEAD: "Look for its last output, and in dmesg on {host} for a kill for lack of memory.",
    reasons.GIL: "To see the native call: py-spy dump --native --pid {pid} on {host}",
    reasons.NOT_RESPONDING: "While it hangs, gpuprof status on {host} tells which of these it is.",
    reasons.BLOCKED: (
        "Find out what the innermost call of its stack waits for, such as a lock, a file or a socket."
    ),
    reasons.GPU: (
        "Look for Xid errors in dmesg on {host}, and check the GPU of pid {pid} with nvidia-smi -q or"
        " amd-smi."
    ),
    reasons.MISMATCH: (
        "All ranks must make the same collectives in one order: find the branch that only some took."
    ),
    reasons.ALL_STUCK: "Look for what they share, such as the network, a file system or a lock.",
    reasons.UNSEEN: "Give the folders of all nodes to gpuprof status, to see which rank it is.",
}
_NEXT_STEPS_AFTERWARDS = {  # the pid may be another process's by then
    reasons.STOPPED: AFTER_STALLS["stopped"],
    reasons.GIL: "If it hangs again, py-spy dump --native shows the native call.",
}


def afterwards(hang: Hang) -> Hang:
    """One that is over calls for nothing to be done to its process."""
    next_step = _NEXT_STEPS_AFTERWARDS.get(hang.reason, hang.next_step)
    return msgspec.structs.replace(hang, next_step=next_step) if hang.ended else hang


def next_step_of(reason: str, pid: int, host: str) -> str:
    return _NEXT_STEPS[reason].format(pid=pid, host=host)


def where_of(position: Position, stack: str | None) -> str:
    frame = (stack or "").partition("\n")[0]
    return position.place + (f", at {frame}" if frame else "")


def describe_hang(verdict: HangVerdict, where: str, unseen: list[int]) -> tuple[str, str]:
    reason, awaited, waiting = verdict
    first = (awaited or waiting)[0]
    next_step = next_step_of(reason, first.pid, first.host)
    these, those = (name_ranks([one.rank.number for one in own]) for own in (awaited, waiting))
    wait, is_or_are = "wait" if len(waiting) > 1 else "waits", "are" if len(awaited) > 1 else "is"
    if reason == reasons.UNSEEN:
        return (
            f"{those} {wait} in {where}, for a rank that is not in this folder: {name_ranks(unseen)}.",
            next_step,
        )
    if reason == reasons.GPU and not awaited:
        sentence = (
            f"{those} are all stuck: their GPUs do not advance, and the hosts cannot see which holds up"
            f" the others. The first is in {where}."
        )
        return sentence, f"Look for Xid errors in dmesg on each host. {_FLIGHT_RECORDER}"
    if not awaited:
        places = group_by(waiting, lambda one: where_of(one, one.stack))
        if len(places) == 1:
            return f"{those} are all stuck at the same place, in {where}.", next_step
        each = (
            f"{name_ranks([one.rank.number for one in own])} in {where_of(own[0], own[0].stack)}"
            for own in places[:_MOST_PLACES]
        )
        return (
            f"{those} are all stuck, and none is seen to be behind: {'; '.join(each)}.",
            "See which of these places can block by itself.",
        )
    if reason == reasons.MISMATCH and not waiting:
        calls = ", ".join(
            f"rank {one.rank.number} in {one.collective} at step {one.progress[0]}" for one in awaited
        )
        return f"{these} wait for each other in different collectives: {calls}.", next_step
    state = _STATES.get(reason) or f"in {first.collective or 'no collective'} instead"
    if not waiting:
        return f"{these} {is_or_are} {state}, in {where}.", next_step
    inside = f" in {waiting[0].collective}" if waiting[0].collective else ""
    return f"{those} {wait}{inside} for {these}, which {is_or_are} {state}, in {where}.", next_step
