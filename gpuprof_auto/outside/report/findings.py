"""The few things worth saying first. Each needs a figure that passes a threshold."""

from collections.abc import Iterator, Mapping

import numpy as np

from gpuprof_auto.outside.advice import AFTER_STALLS
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.steps import DECODE, Steps
from gpuprof_auto.outside.hangs.record import Hang
from gpuprof_auto.outside.health.answer import GpuFault
from gpuprof_auto.outside.ranks.verdict import SLOW_RANK, Verdict
from gpuprof_auto.outside.report.costs import FrontEndPauses
from gpuprof_auto.outside.report.finding import FEWEST_STEPS, Finding, capture_command
from gpuprof_auto.outside.report.host_bound import host_bound
from gpuprof_auto.outside.report.limits import Limit
from gpuprof_auto.outside.report.shares import Condition
from gpuprof_auto.outside.report.stages import Stage
from gpuprof_auto.outside.report.stalls import StallGroup
from gpuprof_auto.outside.report.time_spent import time_spent
from gpuprof_auto.outside.report.work import Work, one_step_of
from gpuprof_auto.outside.requests.tails import Tail
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ranges, counted, in_ms

_EXPOSED_SHARE = 0.15
_EAGER_SHARE = 0.05
_LOST_SHARE, _PREFILL_SHARE = 0.02, 0.05
_NOTICEABLE_MS = 100
_MOST_HANGS = 3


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
    hangs: list[Hang],
    faults: list[GpuFault],
) -> list[Finding]:
    """`shared_prefills` numbers the steps in which a rank prefilled while others shared its collectives."""
    calm = steps[steps.is_undisturbed] if steps else None
    total_ms = max(sum(stage.total_ms for stage in stages.values()), 1e-9)
    findings = [
        *_hangs(hangs),
        *_slow_rank(verdict),
        *(
            Finding("gpu_health", t.sentence, t.next_step)
            for t in faults
            if not (verdict and t.sentence in verdict.sentences)
        ),
        *(_of_tail(tail) for tail in tails if tail.is_avoidable),
        *_conditions(conditions, total_ms),
        *host_bound(calm, stages, work, roles),
        *_out_of_graphs(calm[calm.stage == DECODE] if calm else None, shared_prefills),
        *_exposed_communication(work),
        *_stalls(stalls, total_ms),
        *_front_end(front_end),
    ]
    spent = list(time_spent(work, limits))
    usual = [_of_tail(tail) for tail in tails if not tail.is_avoidable]
    return [*(findings or _nothing_found(stages, work, stalls, bool(spent))), *usual, *spent]


def _hangs(hangs: list[Hang]) -> Iterator[Finding]:
    for hang in sorted(hangs, key=lambda hang: (hang.ended is not None, -hang.since_s))[:_MOST_HANGS]:
        yield Finding("hang", hang.describe(), hang.next_step)


def _of_tail(tail: Tail) -> Finding:
    return Finding("slow_requests" if tail.is_avoidable else "request_times", tail.sentence, tail.next_step)


def _slow_rank(verdict: Verdict | None) -> Iterator[Finding]:
    if verdict and verdict.verdict == SLOW_RANK:
        yield Finding("slow_rank", " ".join(verdict.sentences), verdict.next_step)


def _conditions(conditions: list[Condition], total_ms: float) -> Iterator[Finding]:
    """Our own captures and those who only waited are not news."""
    for one in (one for one in conditions if one.cause != "capture" and one.waited_for is None):
        yield Finding(
            "prefill_interrupts" if one.cause == "prefill" else "condition",
            f"All through the run, {one.share_of_steps:.0%} of the steps of rank {as_ranges(one.ranks)} were"
            f" late: {one.detail}. That cost {in_ms(one.lost_ms * 1e6)}, {min(one.lost_ms / total_ms, 1):.0%}"
            " of the time.",
            AFTER_STALLS[one.cause],
        )


def _out_of_graphs(decodes: Steps | None, shared_prefills: Column) -> Iterator[Finding]:
    if not decodes:
        return
    graphed, eager = decodes[decodes.graph_replays > 0], decodes[decodes.graph_replays == 0]
    if not len(graphed) or len(eager) < _EAGER_SHARE * len(decodes):
        return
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
        next_step = "See which requests rule a graph out, such as those with adapters or very long contexts."
    yield Finding(
        "out_of_graphs",
        f"Decode falls out of CUDA graphs in {len(eager) / len(decodes):.0%} of its steps, which take"
        f" {in_ms(np.median(eager.time_ns))} against {in_ms(np.median(graphed.time_ns))}.{reason}",
        next_step,
    )


def _exposed_communication(work: Mapping[str, Work]) -> Iterator[Finding]:
    for stage, gpu in ((stage, one.gpu) for stage, one in work.items() if one.gpu and not one.lacks_kernels):
        share = gpu.exposed_communication_ms / max(gpu.busy_ms + gpu.idle_ms, 1e-9)
        if share >= _EXPOSED_SHARE:
            yield Finding(
                "exposed_communication",
                f"Communication with no compute beside it takes {share:.0%} of {one_step_of(stage)},"
                f" {in_ms(gpu.exposed_communication_ms * 1e6)}.",
                "It includes waiting for late ranks: try gpuprof ranks. Then overlap it, or use fewer ranks.",
            )


def _stalls(groups: list[StallGroup], total_ms: float) -> Iterator[Finding]:
    """The costliest group of each cause. Our own captures and those who only waited are not news."""
    said = {"capture"}
    for group in (group for group in groups if group.longest.waited_for is None):
        share, longest = min(group.lost_ms / total_ms, 1), group.longest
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
            f"{subject} {in_ms(group.lost_ms * 1e6)}, {share:.1%} of the time."
            f" {'The longest: ' * (group.count > 1)}{longest.describe()}.{place}",
            AFTER_STALLS[group.cause],
        )


def _front_end(pauses: list[FrontEndPauses]) -> Iterator[Finding]:
    worst = max(pauses, key=lambda process: process.longest_ms, default=None)
    if worst and worst.longest_ms >= _NOTICEABLE_MS:
        yield Finding(
            "front_end_gc",
            f"Process {worst.process}, which runs no steps but may hold replies, paused for GC"
            f" {counted(worst.count, 'time')}, for up to {in_ms(worst.longest_ms * 1e6)}.",
            AFTER_STALLS["gc"],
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
        )
    elif steps >= FEWEST_STEPS and not any(one.lacks_kernels for one in work.values()):
        lost_ms = sum(g.lost_ms for g in stalls if g.cause != "capture" and g.longest.waited_for is None)
        stalled = f" Short stalls cost {in_ms(lost_ms * 1e6)} in all." if lost_ms else ""
        verdict = "no stall or wait stands out" if has_more else "nothing stands out"
        next_step = None if work else f"To see the kernels as well: {capture_command('decode')}"
        yield Finding("healthy", f"Healthy: {verdict} in {steps:,} steps.{stalled}", next_step)
    elif not has_more:
        basis = f"{counted(steps, 'step')}, too few to judge" if steps else "the traces, which mark no steps"
        yield Finding("no_evidence", f"Nothing stands out in {basis}.", "Run more steps under gpuprof-run.")
