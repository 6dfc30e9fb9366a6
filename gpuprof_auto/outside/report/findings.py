"""The few things worth saying first. Each needs a figure that passes a threshold."""

from collections.abc import Iterator, Mapping

import numpy as np

from gpuprof_auto.outside.advice import AFTER_STALLS
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.steps import DECODE, Steps
from gpuprof_auto.outside.hangs.record import Hang
from gpuprof_auto.outside.health.answer import GpuFault
from gpuprof_auto.outside.limits.answer import Limit
from gpuprof_auto.outside.ranks.verdict import SLOW_RANK, Verdict
from gpuprof_auto.outside.report.costs import FrontEndPauses
from gpuprof_auto.outside.report.finding import FEWEST_STEPS, Finding, Moment, capture_command, share_of
from gpuprof_auto.outside.report.host_bound import host_bound
from gpuprof_auto.outside.report.stages import Stage, share_of_stage, total_ms_of
from gpuprof_auto.outside.report.time_spent import time_spent
from gpuprof_auto.outside.report.work import Work, one_step_of
from gpuprof_auto.outside.requests.tails import Tail
from gpuprof_auto.outside.stalls.answer import StallGroup, name_of_cause
from gpuprof_auto.outside.stalls.token_gaps import Condition
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ranges, capitalized, counted, in_time, name_ranks

_EXPOSED_SHARE = 0.15
_EAGER_SHARE = 0.05
_LOST_SHARE, _PREFILL_SHARE = 0.02, 0.05
_NOTICEABLE_MS = 100
_MOST_HANGS = 3
_SPENT = {
    "front_end": "in the front end",
    "queued": "in the queue",
    "other_prefills": "behind other prefills",
    "preempted": "lost to preemption",
    "stalled": "lost to stalls",
}
_SLOW_RANK_CAUSES = {"device": "A slow GPU on", "host": "A slow host on", "load": "Extra load on"}


def find(
    steps: Steps | None,
    stages: Mapping[str, Stage],
    work: Mapping[str, Work],
    stalls: list[StallGroup],
    conditions: list[Condition],
    verdict: Verdict | None,
    front_end: list[FrontEndPauses],
    roles: Roles,
    shared_prefills: Column,
    limits: list[Limit],
    tails: list[Tail],
    request_shares: Mapping[str, float],
    hangs: list[Hang],
    faults: list[GpuFault],
) -> list[Finding]:
    """`shared_prefills` numbers the steps in which a rank prefilled while others shared its collectives.

    `request_shares` has each part's share of all requests' time.
    """
    calm = steps[steps.is_undisturbed] if steps else None
    total_ms = max(total_ms_of(stages), 1e-9)
    findings = [
        *_hangs(hangs),
        *_slow_rank(verdict, steps),
        *(
            Finding("gpu_health", t.sentence, t.next_step, t.headline)
            for t in faults
            if not (verdict and t.sentence in verdict.sentences)
        ),
        *(_of_tail(tail, request_shares) for tail in tails if tail.is_avoidable),
        *_conditions(conditions, total_ms),
        *host_bound(calm, stages, work, roles),
        *_out_of_graphs(calm[calm.stage == DECODE] if calm else None, shared_prefills, total_ms),
        *_exposed_communication(work, stages),
        *_stalls(stalls, total_ms),
        *_front_end(front_end, total_ms),
    ]
    spent = list(time_spent(work, limits))
    usual = [_of_tail(tail, request_shares) for tail in tails if not tail.is_avoidable]
    return [*(findings or _nothing_found(stages, work, stalls, bool(spent))), *usual, *spent]


def _hangs(hangs: list[Hang]) -> Iterator[Finding]:
    for hang in sorted(hangs, key=lambda hang: (hang.ended is not None, -hang.since_s))[:_MOST_HANGS]:
        subject = f"A hang of {name_ranks(hang.waiting_for)}" if hang.waiting_for else "A hang"
        headline = f"{subject} {'held' if hang.ended else 'holds'} the run up"
        moment = Moment(
            hang.started.astimezone().isoformat(timespec="milliseconds"), None, hang.since_s * 1e3
        )
        yield Finding("hang", hang.describe(), hang.next_step, headline, moment=moment)


def _of_tail(tail: Tail, request_shares: Mapping[str, float]) -> Finding:
    what = "first tokens" if tail.measure == "ttft" else "later tokens"
    if not tail.is_avoidable:
        headline = f"The slowest {what} take {in_time(tail.slowest_ms * 1e6)}"
        return Finding("request_times", tail.sentence, tail.next_step, headline)
    headline = f"Time {_SPENT[tail.cause]} delays the slowest {what}"
    return Finding("slow_requests", tail.sentence, tail.next_step, headline, request_shares[tail.cause])


def _slow_rank(verdict: Verdict | None, steps: Steps | None) -> Iterator[Finding]:
    if not verdict or verdict.verdict != SLOW_RANK:
        return
    worst, cost_share = verdict.ranks[0], None
    if steps and worst.cost_ms_per_step is not None:
        late_steps = int((steps.number >= (worst.since_step or 0)).sum())
        cost_share = share_of(worst.cost_ms_per_step * late_steps, steps.cycle_ns.sum() / 1e6)
    cause = (
        "A pause of" if worst.pattern == "rare" else _SLOW_RANK_CAUSES.get(worst.cause or "", "Slowness of")
    )
    headline = f"{cause} rank {worst.rank} puts it behind its peers"
    yield Finding("slow_rank", " ".join(verdict.sentences), verdict.next_step, headline, cost_share)


def _conditions(conditions: list[Condition], total_ms: float) -> Iterator[Finding]:
    """Our own captures and those who only waited are not news."""
    for one in (one for one in conditions if one.cause != "capture" and one.waited_for is None):
        yield Finding(
            "prefill_interrupts" if one.cause == "prefill" else "condition",
            f"All through the run, {one.share_of_steps:.0%} of the steps of rank {as_ranges(one.ranks)} were"
            f" late: {one.detail}. That cost {in_time(one.lost_ms * 1e6)},"
            f" {share_of(one.lost_ms, total_ms):.0%} of the time.",
            AFTER_STALLS[one.cause],
            f"{capitalized(name_of_cause(one.cause))} delays {one.share_of_steps:.0%} of the steps",
            share_of(one.lost_ms, total_ms),
        )


def _out_of_graphs(decodes: Steps | None, shared_prefills: Column, total_ms: float) -> Iterator[Finding]:
    if not decodes:
        return
    graphed, eager = decodes[decodes.graph_replays > 0], decodes[decodes.graph_replays == 0]
    if not len(graphed) or len(eager) < _EAGER_SHARE * len(decodes):
        return
    cost_share = None  # a larger batch or a peer's prefill would take longer in a graph too
    if np.isin(eager.number, shared_prefills).mean() > 0.5:
        reason = (
            " Most of those ran beside another rank's prefill, which takes all ranks out of their graphs."
        )
        next_step = "Serve prefill from other GPUs, or have the ranks prefill in the same steps."
    elif np.median(eager.batch_size) > (largest := graphed.batch_size.max()):
        reason = f" The largest batch in a graph was {largest}."
        next_step = (
            f"Capture graphs up to batch {eager.batch_size.max()} (SGLang: --cuda-graph-max-bs-decode, or"
            " --cuda-graph-max-bs before 1.0)."
        )
    else:
        reason = ""
        lost_ns = max(np.median(eager.time_ns) - np.median(graphed.time_ns), 0) * len(eager)
        cost_share = share_of(lost_ns / 1e6, total_ms)
        next_step = "See which requests rule a graph out, such as those with adapters or very long contexts."
    yield Finding(
        "out_of_graphs",
        f"Decode falls out of CUDA graphs in {len(eager) / len(decodes):.0%} of its steps, which take"
        f" {in_time(np.median(eager.time_ns))} against {in_time(np.median(graphed.time_ns))}.{reason}",
        next_step,
        f"No CUDA graph for {len(eager) / len(decodes):.0%} of decode steps",
        cost_share,
    )


def _exposed_communication(work: Mapping[str, Work], stages: Mapping[str, Stage]) -> Iterator[Finding]:
    for stage, gpu in ((stage, one.gpu) for stage, one in work.items() if one.gpu and not one.lacks_kernels):
        share = gpu.exposed_communication_ms / max(gpu.busy_ms + gpu.idle_ms, 1e-9)
        if share >= _EXPOSED_SHARE:
            yield Finding(
                "exposed_communication",
                f"Communication with no compute beside it takes {share:.0%} of {one_step_of(stage)},"
                f" {in_time(gpu.exposed_communication_ms * 1e6)}.",
                "Overlap it or use fewer ranks, unless it is a wait for a slow rank: gpuprof ranks RUN",
                f"Communication holds up {one_step_of(stage)}",
                round(share * share_of_stage(stages, stage), 4),
                stage,
            )


def _stalls(groups: list[StallGroup], total_ms: float) -> Iterator[Finding]:
    """The costliest group of each cause. Our own captures and those who only waited are not news."""
    said = {"capture"}
    for group in (group for group in groups if group.longest.waited_for is None):
        share, longest = share_of(group.lost_ms, total_ms), group.longest
        is_noticeable = longest.duration_ms - longest.expected_ms >= _NOTICEABLE_MS
        if group.cause in said or not (
            is_noticeable or share >= (_PREFILL_SHARE if group.cause == "prefill" else _LOST_SHARE)
        ):
            continue
        said.add(group.cause)
        subject = (
            f"Prefills held decode up {counted(group.count, 'time')}, for"
            if group.cause == "prefill"
            else f"{counted(group.count, 'stall')} cost"
        )
        place = f" It was in {longest.stack.splitlines()[0]}." if longest.stack else ""
        yield Finding(
            "prefill_interrupts" if group.cause == "prefill" else "stalls",
            f"{subject} {in_time(group.lost_ms * 1e6)}, {share:.1%} of the time."
            f" {'The longest: ' if group.count > 1 else ''}{longest.describe()}.{place}",
            AFTER_STALLS[group.cause],
            f"{capitalized(name_of_cause(group.cause))} stalls"
            f" {'decode' if group.cause == 'prefill' else f'rank {longest.rank}'}"
            f" for {'up to ' if group.count > 1 else ''}{in_time(longest.duration_ms * 1e6)}",
            share,
            moment=longest.moment,
        )


def _front_end(pauses: list[FrontEndPauses], total_ms: float) -> Iterator[Finding]:
    worst = max(pauses, key=lambda process: process.longest_ms, default=None)
    if worst and worst.longest_ms >= _NOTICEABLE_MS:
        yield Finding(
            "front_end_gc",
            f"Process {worst.process}, which runs no steps but may hold replies, paused for GC"
            f" {counted(worst.count, 'time')}, for up to {in_time(worst.longest_ms * 1e6)}.",
            AFTER_STALLS["gc"],
            "Garbage collection pauses the front end",
            share_of(worst.total_ms, total_ms),
        )


def _nothing_found(
    stages: Mapping[str, Stage], work: Mapping[str, Work], stalls: list[StallGroup], has_more: bool
) -> Iterator[Finding]:
    steps = sum(stage.steps for stage in stages.values())
    if not stages and not work:
        yield Finding(
            "no_evidence",
            "There are no steps, kernels or operators to report on.",
            "Send the program some work, or name its step with --step-function MODULE:NAME.",
            "Nothing to report on",
        )
    elif steps >= FEWEST_STEPS and not any(one.lacks_kernels for one in work.values()):
        lost_ms = sum(g.lost_ms for g in stalls if g.cause != "capture" and g.longest.waited_for is None)
        stalled = f" Short stalls cost {in_time(lost_ms * 1e6)} in all." if lost_ms else ""
        verdict = "no stall or wait stands out" if has_more else "nothing stands out"
        next_step = None if work else f"To see the kernels as well: {capture_command('decode')}"
        yield Finding(
            "healthy", f"Healthy: {verdict} in {steps:,} steps.{stalled}", next_step, capitalized(verdict)
        )
    elif not has_more:
        basis = f"{counted(steps, 'step')}, too few to judge" if steps else "the traces, which mark no steps"
        yield Finding(
            "no_evidence",
            f"Nothing stands out in {basis}.",
            "Run more steps under gpuprof-run.",
            "Too little to judge by",
        )
