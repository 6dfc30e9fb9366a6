"""The few things worth saying first. Each needs a figure that passes a threshold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gpuprof_auto.outside.evidence.kinds import waits_for_gpu
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.spans import IN_STEP, place_of
from gpuprof_auto.outside.evidence.steps import DECODE, Steps
from gpuprof_auto.outside.ranks.verdict import SLOW_RANK, Verdict
from gpuprof_auto.outside.report.costs import FrontEndPauses
from gpuprof_auto.outside.report.stages import Stage
from gpuprof_auto.outside.report.stalls import StallGroup
from gpuprof_auto.outside.report.work import Gpu, Work, one_step_of
from gpuprof_auto.outside.words import counted, in_ms

_HOST_BOUND_SHARE = 0.2
_LEAST_HOST_NS = 0.2e6  # below this, it is our own spans that are measured
_EXPOSED_SHARE = 0.15
_EAGER_SHARE = 0.05
_LOST_SHARE, _PREFILL_SHARE = 0.02, 0.05
_NOTICEABLE_MS = 100
_FEWEST_STEPS = 4

_CAPTURE = "gpuprof capture RUN decode:5"
_AFTER_STALLS = {
    "gc": "Call gc.freeze() once the server is warm, or raise the thresholds with gc.set_threshold().",
    "compile": "Warm these shapes up before taking traffic; TORCH_LOGS=recompiles says why torch compiles.",
    "cpu_starved": "See what else runs on its cores, and check the container's CPU limit.",
    "prefill": "Use smaller prefill chunks, mix them with decode, or serve prefill from other GPUs.",
    "waiting": "Give the runs of all nodes together, to see which rank began it.",
    "unknown": "If it recurs, capture the steps after it: gpuprof capture RUN any:3:slower=2x",
}


@dataclass(frozen=True)
class Finding:
    kind: str
    sentence: str
    next_step: str | None


def find(
    steps: Steps | None,
    stages: Mapping[str, Stage],
    work: Mapping[str, Work],
    stalls: list[StallGroup],
    verdict: Verdict | None,
    front_end: list[FrontEndPauses],
    roles: Roles,
) -> list[Finding]:
    decodes = steps[(steps.stage == DECODE) & steps.is_undisturbed] if steps else None
    findings = [
        *_slow_rank(verdict),
        *(
            list(_host_bound(decodes, stages.get("decode"), work, roles))
            or _idle_while_profiled(work, decodes)
        ),
        *_out_of_graphs(decodes),
        *_exposed_communication(work),
        *_stalls(stalls, sum(stage.total_ms for stage in stages.values())),
        *_front_end(front_end),
    ]
    return findings or [_nothing_found(stages, work, stalls)]


def _slow_rank(verdict: Verdict | None) -> Iterator[Finding]:
    if verdict and verdict.verdict == SLOW_RANK:
        yield Finding("slow_rank", " ".join(verdict.sentences), verdict.next_step)


def _host_bound(
    decodes: Steps | None, stage: Stage | None, work: Mapping[str, Work], roles: Roles
) -> Iterator[Finding]:
    if not decodes or not stage or stage.profiled or len(decodes) < _FEWEST_STEPS:
        return
    has_gpu = bool(np.median(decodes.device_ns) > 0)
    timed = decodes[decodes.device_ns > 0] if has_gpu else decodes
    idle_ns = timed.cycle_ns - (timed.device_ns if has_gpu else timed.wall_ns)
    share = np.median(idle_ns / timed.cycle_ns.clip(min=1))
    if share >= _HOST_BOUND_SHARE and np.median(idle_ns) >= _LEAST_HOST_NS:
        gpu = work["decode"].gpu if "decode" in work else None
        inside = (IN_STEP, *roles.names("forward"))
        around = {s: ms for s, ms in stage.host_ms_per_step.items() if s not in inside}
        what = "the GPU is idle" if has_gpu else "the model is not running"
        yield Finding(
            "host_bound",
            f"Decode is host-bound: {what} for {share:.0%} of a step, {in_ms(np.median(idle_ns))}."
            + _owner(_idle_for_the_host(gpu) if gpu else around),
            f"{_shorten(decodes) if has_gpu else 'Shorten that code'}. To see inside it: {_CAPTURE}",
        )


def _idle_while_profiled(work: Mapping[str, Work], decodes: Steps | None) -> Iterator[Finding]:
    stage = "decode" if "decode" in work else next(iter(work), "")
    gpu = work[stage].gpu if work else None
    if not gpu or gpu.idle_share < _HOST_BOUND_SHARE:
        return
    idle = f"the GPU is idle for {gpu.idle_share:.0%} of {one_step_of(stage)}"
    if 2 * sum((on_host := _idle_for_the_host(gpu)).values()) >= gpu.idle_ms:
        advice = f"{_shorten(decodes)}. A profiler slows the host; gpuprof-run --light does so less."
        yield Finding("host_bound", f"Host-bound while profiled: {idle}.{_owner(on_host)}", advice)
    else:
        yield Finding(
            "gpu_idle",
            f"By the trace, {idle}, yet the host was waiting for it.{_owner(gpu.idle_ms_by_span)}",
            "It may have run work from before the trace began, or another process's: capture more steps.",
        )


def _idle_for_the_host(gpu: Gpu) -> dict[str, float]:
    return {span: ms for span, ms in gpu.idle_ms_by_span.items() if not waits_for_gpu(span)}


def _shorten(decodes: Steps | None) -> str:
    uses_graphs = bool(decodes and decodes.graph_replays.any())
    return "Shorten that code, or overlap it with the GPU" + ", or turn CUDA graphs on" * (not uses_graphs)


def _owner(ms_by_span: Mapping[str, float]) -> str:
    if not ms_by_span:
        return ""
    span = max(ms_by_span, key=ms_by_span.__getitem__)
    return f" The largest part, {in_ms(ms_by_span[span] * 1e6)}, is {place_of(span)}."


def _out_of_graphs(decodes: Steps | None) -> Iterator[Finding]:
    if not decodes:
        return
    graphed, eager = decodes[decodes.graph_replays > 0], decodes[decodes.graph_replays == 0]
    if len(graphed) and len(eager) >= _EAGER_SHARE * len(decodes):
        is_too_large = np.median(eager.batch_size) > (largest := graphed.batch_size.max())
        yield Finding(
            "out_of_graphs",
            f"Decode falls out of CUDA graphs in {len(eager) / len(decodes):.0%} of its steps, which take"
            f" {in_ms(np.median(eager.time_ns))} against {in_ms(np.median(graphed.time_ns))}."
            + f" The largest batch in a graph was {largest}."
            * bool(is_too_large),
            f"Capture graphs up to batch {eager.batch_size.max()} (SGLang: --cuda-graph-max-bs)."
            if is_too_large
            else "See which requests rule a graph out, such as those with adapters or very long contexts.",
        )


def _exposed_communication(work: Mapping[str, Work]) -> Iterator[Finding]:
    for stage, gpu in ((stage, one.gpu) for stage, one in work.items() if one.gpu):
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
        share, longest = min(group.lost_ms / max(total_ms, 1e-9), 1), group.longest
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
            _AFTER_STALLS[group.cause],
        )


def _front_end(pauses: list[FrontEndPauses]) -> Iterator[Finding]:
    worst = max(pauses, key=lambda process: process.longest_ms, default=None)
    if worst and worst.longest_ms >= _NOTICEABLE_MS:
        yield Finding(
            "front_end_gc",
            f"Process {worst.process}, which runs no steps but may hold replies, paused for GC"
            f" {counted(worst.count, 'time')}, for up to {in_ms(worst.longest_ms * 1e6)}.",
            _AFTER_STALLS["gc"],
        )


def _nothing_found(
    stages: Mapping[str, Stage], work: Mapping[str, Work], stalls: list[StallGroup]
) -> Finding:
    if not stages and not work:
        return Finding(
            "no_evidence",
            "There are no steps, kernels or operators to report on.",
            "Send the program some work, or name its step with --step-function MODULE:NAME.",
        )
    steps = sum(stage.steps for stage in stages.values())
    if steps < _FEWEST_STEPS:
        basis = f"{counted(steps, 'step')}, too few to judge" if steps else "the traces, which mark no steps"
        return Finding("no_evidence", f"Nothing stands out in {basis}.", "Run more steps under gpuprof-run.")
    lost_ms = sum(g.lost_ms for g in stalls if g.cause != "capture" and g.longest.waited_for is None)
    stalled = f" Short stalls cost {in_ms(lost_ms * 1e6)} in all." * bool(lost_ms)
    next_step = None if work else f"To see the kernels as well: {_CAPTURE}"
    return Finding("healthy", f"Healthy: nothing stands out in {steps:,} steps.{stalled}", next_step)
