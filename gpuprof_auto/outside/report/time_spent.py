"""Where the time is, and how much of it there is to win. These are said even if all is well."""

from collections.abc import Iterator, Mapping
from itertools import islice

from gpuprof_auto.outside.evidence.kinds import COMMUNICATION
from gpuprof_auto.outside.limits.answer import MEMORY, Limit
from gpuprof_auto.outside.report.finding import Finding, capture_command
from gpuprof_auto.outside.report.work import WHOLE_TRACE, Work, one_step_of
from gpuprof_auto.outside.words import capitalized, in_bytes, in_flops, in_time

_MOST_KINDS = 3
_MOST_UNNAMED = 0.5  # of the time in kernels
_WORTH_A_BATCH = 1.2
_NEAR_THE_LIMIT = 0.8
_WORDS = {
    "moe": "MoE",
    "kv cache": "the KV cache",
    "other": "work of other kinds",
    "copy": "copying",
    "elementwise": "elementwise work",
}


def time_spent(work: Mapping[str, Work], limits: list[Limit]) -> Iterator[Finding]:
    for stage, own in work.items():
        if own.kernels:
            yield _by_kind(stage, own, has_limit=bool(limits))
    for limit in limits:
        if limit.share_of_peak is not None:
            yield _distance(limit, work.get(limit.stage))
        elif limit.device or (limit.stage in work and work[limit.stage].gpu):
            needs = f"{in_bytes(limit.bytes)} and {in_flops(limit.flops)}"
            sentence = f"A {limit.stage} step needs {needs}, but its limit is not known."
            yield Finding(
                "limit_unknown",
                sentence,
                f"{capitalized(limit.notes[0])}.",
                f"The limit of {limit.stage} is not known",
                stage=limit.stage,
            )


def _by_kind(stage: str, work: Work, has_limit: bool) -> Finding:
    total_ms, place = sum(work.ms_by_kind.values()) or 1, one_step_of(stage)
    kinds = ", ".join(
        f"{_WORDS.get(kind, kind)} {ms / total_ms:.0%}"
        for kind, ms in islice(work.ms_by_kind.items(), _MOST_KINDS)
    )
    if work.gpu is None:
        opening = f"Operators take {in_time(total_ms * 1e6)} of {place}"
    elif work.lacks_kernels:
        opening = (
            f"Kernels are missing from the trace; those that are left take {in_time(total_ms * 1e6)}"
            f" of {place}"
        )
    else:
        busy, whole = in_time(work.gpu.busy_ms * 1e6), in_time((work.gpu.busy_ms + work.gpu.idle_ms) * 1e6)
        opening = f"The GPU is busy for {busy} of the {whole} of {place}"
    has_operators = sum(operator.ms_per_step for operator in work.operators) > _MOST_UNNAMED * total_ms
    noun, name, ms = (
        "kernel" if work.gpu else "operator",
        work.kernels[0].short_name,
        work.kernels[0].ms_per_step,
    )
    if has_operators:
        noun, name, ms = "operator", work.operators[0].name, work.operators[0].ms_per_step
    next_steps = [f"A faster version of that {noun} would win most."]
    if next(iter(work.ms_by_kind)) == COMMUNICATION:
        next_steps = ["Communication includes waiting for late ranks: gpuprof ranks RUN"]
    elif work.gpu and work.gpu.idle_ms > work.gpu.busy_ms:
        next_steps = ["There is more to win in its idle time."]
    if work.gpu and not has_operators and work.replayed_share > _MOST_UNNAMED:
        next_steps = [
            "To name the operators in its graphs, give --graph-capture, or use gpuprof-run --record-graphs."
        ]
    if work.gpu and not has_limit and stage not in (WHOLE_TRACE, "other"):
        next_steps.insert(0, "For its distance to the hardware's limit, give --model CONFIG.")
    sentence = f"{opening}: {kinds}. The longest {noun} is {_shortened(name)}, with {in_time(ms * 1e6)}."
    kind, ms = next(iter(work.ms_by_kind.items()))
    headline = f"{capitalized(_WORDS.get(kind, kind))} is {ms / total_ms:.0%} of the work in {place}"
    return Finding("time_spent", sentence, " ".join(next_steps), headline, stage=stage)


def _distance(limit: Limit, work: Work | None) -> Finding:
    assert limit.least_ms is not None and limit.share_of_peak is not None
    need, peak = (
        (f"reads {in_bytes(limit.bytes)}", "bandwidth")
        if limit.bound == MEMORY
        else (f"does {in_flops(limit.flops)}", "compute")
    )
    device, least, took = (
        limit.device or "the device",
        in_time(limit.least_ms * 1e6),
        in_time(limit.measured_ms * 1e6),
    )
    sentences = [
        f"{limit.stage.capitalize()} reaches {limit.share_of_peak:.0%} of the {peak} of {device}:"
        f" a step {need}, which takes at least {least}, and it took {took}."
    ]
    to_win_ms, next_steps = {}, []
    for kind, share in limit.share_of_peak_by_kind.items():
        if work and (ms := work.ms_by_kind.get(kind)):
            to_win_ms[kind], word = ms * (1 - share), _WORDS.get(kind, kind)
            of_step = ms / sum(work.ms_by_kind.values())
            sentences.append(f"{capitalized(word)} is {of_step:.0%} of it, at {share:.0%} of its own limit.")
    if limit.notes:
        sentences.append(f"Note that {'; '.join(limit.notes)}.")
    if limit.share_of_peak >= _NEAR_THE_LIMIT:
        next_steps.append("Tuning kernels can win little; fewer bits a weight can win more.")
    elif to_win_ms:
        kind = max(to_win_ms, key=to_win_ms.__getitem__)
        next_steps.append(
            f"Tuning {_WORDS.get(kind, kind)} can win most: up to {in_time(to_win_ms[kind] * 1e6)} a step."
        )
    elif work is None:
        next_steps.append(f"To see which kernels take the rest: {capture_command(limit.stage)}")
    if (gain := limit.gain_of_twice_the_batch or 0) >= _WORTH_A_BATCH:
        next_steps.insert(
            0, f"At the same share of peak, twice the batch would give {gain:.1f} times the tokens/s."
        )
    headline = (
        f"{capitalized(peak)} sets the limit of {limit.stage}, which is at {limit.share_of_peak:.0%} of it"
    )
    return Finding("limit", " ".join(sentences), " ".join(next_steps) or None, headline, stage=limit.stage)


def _shortened(name: str) -> str:
    return name if len(name) <= 70 else f"{name[:67]}..."
