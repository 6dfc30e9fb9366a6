"""Why one part of some requests was long, and what to do about it."""

from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.advice import AFTER_STALLS
from gpuprof_auto.outside.requests import parts
from gpuprof_auto.outside.requests.replica import SchedulerTimeline, main_pause, pauses_of
from gpuprof_auto.outside.requests.served import ServedRequests
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column
from gpuprof_auto.outside.words import counted
from gpuprof_auto.rundir.step_log import UNKNOWN_COUNT

_MOST_NAMED = 3
_FULL = 0.9
_MORE_CACHE = (
    "Give the KV cache more memory (SGLang: --mem-fraction-static; vLLM: --gpu-memory-utilization), store it"
    " in FP8, or add a replica."
)


class Explanation(NamedTuple):
    reason: str | None  # a key: what held the queue, or the cause of a stall
    phrase: str  # follows an amount of time
    next_step: str | None
    behind: tuple[str, ...] = ()  # the ids of other requests


def explain(
    served: ServedRequests, rows: Column, part: int, until_ns: Column, names_others: bool
) -> Explanation:
    """For requests of one scheduler, each up to its `until_ns`."""
    lives = served.lives[rows]
    replica = served.replicas[int(lives.scheduler[0])]
    if part == parts.QUEUED:
        return _queued(served, rows, replica, names_others)
    if part == parts.OTHER_PREFILLS:
        return _behind_prefills(
            served, int(rows[0]), served.began_ns[rows[0]], until_ns[0], names_others, None
        )
    if part == parts.STALLED:
        stall = replica.main_stall(lives.sent_ns, until_ns)
        cause, detail = (stall.cause, stall.detail) if stall else ("unknown", "cause unknown")
        return Explanation(cause, f"in stalls ({detail})", AFTER_STALLS.get(cause))
    if part == parts.FRONT_END:
        return _in_front_end(served, rows)
    if part == parts.PREEMPTED:
        times = np.isin(served.preemptions.request, rows).sum()
        often = f" {times} times" if len(rows) == 1 and times > 1 else ""
        return Explanation(
            None, f"preempted{often}, waiting for room and computing its context again", _MORE_CACHE
        )
    if part == parts.PREFILL:
        return _in_prefill(served, rows)
    load = replica.load_at(int(lives.first_token_ns[0] + lives.left_ns[0] >> 1))
    if load is None or not 1 < load["running"] < UNKNOWN_COUNT:
        return Explanation(
            None, "in decode", "See what a decode step is made of: gpuprof capture RUN decode:5"
        )
    advice = "For faster tokens, run fewer requests at once or add a replica."
    return Explanation(None, f"in decode, among {load['running']:,} running requests", advice)


def _in_prefill(served: ServedRequests, rows: Column) -> Explanation:
    lives = served.lives[rows]
    tokens = int(np.median(lives.prompt_tokens - lives.cached_tokens.clip(min=0)))
    prompt = counted(tokens, "token") if tokens > 0 else "the prompt"
    excess_ns = served.excess_ns[rows][served.cause[rows] == parts.PREFILL].sum()
    if 2 * excess_ns <= served.parts_ns[parts.PREFILL, rows].sum():
        return Explanation(
            None, f"in the prefill of {prompt}", "Shorten the prompts, or have them share a cached prefix."
        )
    if served.began_ns[rows].min() == served.began_ns[served.lives.scheduler == lives.scheduler[0]].min():
        return Explanation(
            None, "in the server's first prefill", "Warm the server up before it takes traffic."
        )
    advice = "If that recurs, see what such a step is made of: gpuprof capture RUN prefill:3"
    return Explanation(None, f"in a prefill of {prompt} that was slow for its size", advice)


def _queued(
    served: ServedRequests, rows: Column, replica: SchedulerTimeline, names_others: bool
) -> Explanation:
    start_ns, end_ns = served.lives.sent_ns[rows], served.began_ns[rows]
    queued_ns = served.parts_ns[parts.QUEUED, rows].sum()
    by_reason = {name: replica.held[name].within(start_ns, end_ns).sum() for name in ("limit", "cache")}
    prefills_ns = (
        replica.prefilling_or_stalled.within(start_ns, end_ns) - replica.stalled.within(start_ns, end_ns)
    ).sum()
    by_reason["prefills"] = min(prefills_ns, queued_ns - sum(by_reason.values()))
    reason = max(by_reason, key=by_reason.__getitem__)
    if 3 * by_reason[reason] < queued_ns:
        if served.lives.scheduler[rows[0]] == NOT_FOUND:
            advice = "See whether the scheduler hangs: gpuprof status RUN"
            return Explanation(None, "on its way to a scheduler that has no record of it", advice)
        advice = "Look for what else holds requests back: grammars, adapters, cache transfers or a pause."
        return Explanation(None, "queued, for no reason that the scheduler's load shows", advice)
    if reason == "prefills":
        return _behind_prefills(served, int(rows[0]), start_ns[0], end_ns[0], names_others, reason)
    load = replica.load_at(int(start_ns[0] + end_ns[0] >> 1))
    if reason == "cache":
        is_reserved = load is not None and 0 <= load["cache_use"] < _FULL
        counting = (
            f" ({load['cache_use']:.0%} in use, and the rest reserved or too little)"
            if load is not None and is_reserved
            else ""
        )
        return Explanation(reason, f"queued while the KV cache was full{counting}", _MORE_CACHE)
    limit = (
        f" of {load['most_running']:,}"
        if load is not None and load["most_running"] != UNKNOWN_COUNT
        else " on"
    )
    room = (
        f" The KV cache was {load['cache_use']:.0%} full."
        if load is not None and load["cache_use"] >= 0
        else ""
    )
    advice = (
        f"Raise the limit (SGLang: --max-running-requests; vLLM: --max-num-seqs), or add a replica.{room}"
    )
    return Explanation(reason, f"queued behind the limit{limit} running requests", advice)


def _behind_prefills(
    served: ServedRequests, row: int, start_ns: int, end_ns: int, names_others: bool, reason: str | None
) -> Explanation:
    lives, opening = served.lives, "queued behind" if reason else "behind"
    others, within_ns = served.prefilled_within(int(lives.scheduler[row]), start_ns, end_ns)
    others, within_ns = others[others != row], within_ns[others != row]
    if not names_others or not len(others):
        return Explanation(reason, f"{opening} other requests' prefills", AFTER_STALLS["prefill"])
    longest = others[np.lexsort((-lives.prompt_tokens[others], -within_ns))[:_MOST_NAMED]]
    ids = served.ids_of(longest)
    named = ", ".join(
        f"{one} ({counted(n, 'token')})"
        for one, n in zip(ids, lives.prompt_tokens[longest].tolist(), strict=True)
    )
    which = f", the longest of them {named}" if len(others) > len(longest) else f": {named}"
    return Explanation(
        reason,
        f"{opening} {counted(len(others), 'other prefill')}{which}",
        AFTER_STALLS["prefill"],
        tuple(ids),
    )


def _in_front_end(served: ServedRequests, rows: Column) -> Explanation:
    lives = served.lives[rows]
    start_ns, end_ns = np.r_[lives.arrived_ns, lives.left_ns], np.r_[lives.queued_ns, lives.end_ns]
    if lives.front_end[0] != NOT_FOUND:
        log = served.logs[lives.front_end[0]]
        least_ns = served.parts_ns[parts.FRONT_END, rows].sum() / 2
        if pause := main_pause(pauses_of(log.pauses, served.clocks.of(log)), start_ns, end_ns, least_ns):
            return Explanation(
                pause.cause, f"in the front end, which paused ({pause.detail})", AFTER_STALLS.get(pause.cause)
            )
    out_ns = (lives.end_ns - lives.left_ns).sum()
    way = "on the way out" if 2 * out_ns > served.parts_ns[parts.FRONT_END, rows].sum() else "on the way in"
    advice = (
        "See whether the process that tokenizes and answers fills its core, and add more of them"
        " (SGLang: --tokenizer-worker-num; vLLM: --api-server-count)."
    )
    return Explanation(None, f"in the front end, {way}", advice)
