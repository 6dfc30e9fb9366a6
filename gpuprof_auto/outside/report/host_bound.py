"""Whether the GPU waits for the host. Time between two events is not busy time, so some of it is unseen."""

from collections.abc import Iterator, Mapping

import numpy as np

from gpuprof_auto.outside.evidence.kinds import waits_for_gpu
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.spans import BETWEEN_STEPS, IN_STEP, place_of
from gpuprof_auto.outside.evidence.steps import Steps
from gpuprof_auto.outside.report.finding import FEWEST_STEPS, Finding, capture_command
from gpuprof_auto.outside.report.stages import Stage, share_of_stage
from gpuprof_auto.outside.report.work import Gpu, Work, one_step_of
from gpuprof_auto.outside.words import in_time
from gpuprof_auto.settings.windows import STAGES

_HOST_BOUND_SHARE = 0.2
_MOST_OWNERS = 3
_UNMARKED = " For most of that the host was in no span or operator; a trace with stacks would name the code."
_LEAST_HOST_NS = 0.2e6  # below this, it is our own spans that are measured
_ADVICE_BY_ROLE = {
    "schedule": "Scheduling grows with the batch and the queue: try a lower limit on running requests.",
    "sample": "Look for what samples on the host: penalties, grammars, logprobs or logits processors.",
    "results": "Stream tokens less often (--stream-interval), and ask for logprobs only where needed.",
}
_OVERLAP = (
    " Overlapped scheduling hides this time, if it is off (SGLang: no --disable-overlap-schedule; vLLM:"
    " --async-scheduling)."
)
_OF_OWN_CODE = (
    "Move that work out of the loop, or onto another process. --span MODULE:NAME times any function of it."
)


def host_bound(
    steps: Steps | None, stages: Mapping[str, Stage], work: Mapping[str, Work], roles: Roles
) -> list[Finding]:
    """Of decode or, on a server that has none, of prefill. `steps` are the undisturbed ones."""
    name = next((name for name in ("decode", "mixed", "prefill") if name in stages), "")
    own = steps[steps.stage == STAGES.index(name)] if steps and name else None
    logged: list[Finding] = []
    if own and len(own) >= FEWEST_STEPS and not stages[name].profiled:
        logged = list(_by_the_log(own, name, stages, _whole_gpu(work.get(name)), roles))
    if logged and logged[0].kind == "host_bound":
        return logged
    return list(_by_the_traces(work, own, stages, roles)) or logged


def _by_the_log(
    steps: Steps, name: str, stages: Mapping[str, Stage], gpu: Gpu | None, roles: Roles
) -> Iterator[Finding]:
    stage = stages[name]
    has_gpu = bool(np.median(steps.device_ns) > 0)
    timed = steps[steps.device_ns > 0] if has_gpu else steps
    idle_ns = timed.cycle_ns - (timed.device_ns if has_gpu else timed.time_ns)
    share = np.median(idle_ns / timed.cycle_ns.clip(min=1))
    # A profiler only slows the host, so a GPU that is busy even in a trace is busy.
    keeps_up = timed.is_launch_bound.mean() > 0.5 and not (gpu and gpu.idle_share < _HOST_BOUND_SHARE)
    forward = [span for span in stage.host_ms_per_step if roles.get(span) == "forward"]
    subject, command = f"{name.capitalize()} is host-bound", capture_command(name)
    if share >= _HOST_BOUND_SHARE and np.median(idle_ns) >= _LEAST_HOST_NS:
        around = {s: ms for s, ms in stage.host_ms_per_step.items() if s not in (IN_STEP, *forward)}
        if has_gpu:
            around = _without_the_wait(around, float(np.median(timed.gpu_after_launch_ns)) / 1e6, roles)
        what = (
            "the GPU is idle for" + (" at least" if keeps_up else "")
            if has_gpu
            else "the model is not running for"
        )
        yield Finding(
            "host_bound",
            f"{subject}: {what} {share:.0%} of a step, {in_time(np.median(idle_ns))}."
            + (_owners_in_trace(gpu) if gpu else _owner(around)),
            f"{_advice_for(around, roles, has_gpu)} To see inside it: {command}",
            f"Host code keeps the {'GPU' if has_gpu else 'model'} waiting in {name}",
            round(float(share) * share_of_stage(stages, name), 4),
        )
    elif keeps_up and forward:  # an engine's forward only launches
        launching = f"{in_time(np.median(timed.time_ns - timed.gpu_after_launch_ns))} to launch a step"
        idle = f" Under the profiler it was idle for {gpu.idle_share:.0%}." if gpu else ""
        yield Finding(
            "host_bound",
            f"{subject}: the host takes {launching}, and the GPU keeps up with it.{idle}",
            _for_launches(steps)
            + ("" if gpu else f" Only a capture shows how long the GPU is idle: {command}"),
            f"Launches from the host set the pace of {name}",
        )
    elif keeps_up:
        yield Finding(
            "gpu_use_unknown",
            f"The GPU ends each {name} step when the host does. Either the host waits for it within the"
            " step, or it waits for the host's launches.",
            f"Only a capture can tell which: {command}",
            "How busy the GPU is takes a capture to tell",
        )


def _without_the_wait(ms_by_span: dict[str, float], tail_ms: float, roles: Roles) -> dict[str, float]:
    """While the GPU finishes a step, the host waits wherever it needs the result."""
    waiting = [span for span in ms_by_span if roles.get(span) in ("sample", "results")]
    longest = max(waiting, key=ms_by_span.__getitem__, default=None)
    return {span: max(ms - tail_ms, 0) if span == longest else ms for span, ms in ms_by_span.items()}


def _by_the_traces(
    work: Mapping[str, Work], steps: Steps | None, stages: Mapping[str, Stage], roles: Roles
) -> Iterator[Finding]:
    stage = "decode" if "decode" in work else next(iter(work), "")
    gpu = _whole_gpu(work.get(stage))
    if not gpu or gpu.idle_share < _HOST_BOUND_SHARE:
        return
    idle = f"the GPU is idle for {gpu.idle_share:.0%} of {one_step_of(stage)}"
    cost_share = round(gpu.idle_share * share_of_stage(stages, stage), 4)
    if 2 * sum(_idle_for_the_host(gpu).values()) >= gpu.idle_ms:
        advice = _advice_by_trace(work[stage], gpu, steps, roles)
        advice += " A profiler slows the host; gpuprof-run --light does so less."
        yield Finding(
            "host_bound",
            f"Host-bound while profiled: {idle}.{_owners_in_trace(gpu)}",
            advice,
            "Host code leaves the GPU idle, under the profiler",
            cost_share,
            stage,
        )
    else:
        yield Finding(
            "gpu_idle",
            f"By the trace, {idle}, yet the host was waiting for it.{_owner(gpu.idle_ms_by_span)}",
            "It may have run work from before the trace began, or another process's: capture more steps.",
            "Work that the trace lacks may have held the GPU",
            cost_share,
            stage,
        )


def _whole_gpu(work: Work | None) -> Gpu | None:
    return work.gpu if work and not work.lacks_kernels else None


def _owners_in_trace(gpu: Gpu) -> str:
    """The span that has most of it, where that says anything, and the operators or frames."""
    by_span = _idle_for_the_host(gpu)
    code = [(name, ms) for name, ms in gpu.idle_ms_by_operator.items() if name not in gpu.idle_ms_by_span]
    is_in_a_span = max(by_span, key=by_span.__getitem__, default=IN_STEP) not in (IN_STEP, BETWEEN_STEPS)
    if 2 * sum(ms for _, ms in code) < sum(by_span.values()):
        return _owner(by_span) if is_in_a_span else _UNMARKED
    named = ", ".join(f"{name} ({in_time(ms * 1e6)})" for name, ms in code[:_MOST_OWNERS])
    return f"{_owner(by_span) if is_in_a_span else ''} Meanwhile the host was longest in {named}."


def _idle_for_the_host(gpu: Gpu) -> dict[str, float]:
    return {span: ms for span, ms in gpu.idle_ms_by_span.items() if not waits_for_gpu(span)}


def _advice_for(ms_by_span: Mapping[str, float], roles: Roles, has_gpu: bool) -> str:
    """By the role of the span that takes longest."""
    role = roles.get(max(ms_by_span, key=ms_by_span.__getitem__, default=""), "")
    if role not in _ADVICE_BY_ROLE:
        return _OF_OWN_CODE
    return _ADVICE_BY_ROLE[role] + (_OVERLAP if has_gpu else "")


def _advice_by_trace(work: Work, gpu: Gpu, steps: Steps | None, roles: Roles) -> str:
    by_span = _idle_for_the_host(gpu)
    in_operators_ms = sum(ms for name, ms in gpu.idle_ms_by_operator.items() if "::" in name)
    in_forward_ms = sum(ms for span, ms in by_span.items() if span == IN_STEP or roles.get(span) == "forward")
    if 2 * max(in_operators_ms, in_forward_ms) > gpu.idle_ms:
        return _for_launches(steps, bool(work.replayed_share))
    return _advice_for(by_span, roles, has_gpu=True)


def _for_launches(steps: Steps | None, replays_graphs: bool = False) -> str:
    if replays_graphs or (steps and steps.graph_replays.any()):
        return (
            "Bring more of the step into its CUDA graphs, or give each launch more work with a larger batch."
        )
    return "Launch the step from CUDA graphs, or give each launch more work with a larger batch."


def _owner(ms_by_span: Mapping[str, float]) -> str:
    if not ms_by_span:
        return ""
    span = max(ms_by_span, key=ms_by_span.__getitem__)
    return f" The largest part, {in_time(ms_by_span[span] * 1e6)}, is {place_of(span)}."
