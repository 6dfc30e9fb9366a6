"""The comparison for a terminal."""

from collections.abc import Iterator

from gpuprof_auto.outside.diff.gate import FAILED, MEASURES, PASSED
from gpuprof_auto.outside.diff.matching import NOT_COMPARABLE, UNCHANGED
from gpuprof_auto.outside.diff.results import Diff, Gate, PartChange, StageChange
from gpuprof_auto.outside.diff.serving import RequestTime, Throughput
from gpuprof_auto.outside.report.work import one_step_of
from gpuprof_auto.outside.tables import Table
from gpuprof_auto.outside.words import in_ms


def diff_text(diff: Diff) -> Iterator[str | Table]:
    if diff.gate:
        yield from _gate(diff.gate)
    if diff.throughput:
        yield _throughput(diff.throughput)
    yield from (_sentence(name, stage, diff.source) for name, stage in diff.stages.items())
    yield from (_request_time(measure, time) for measure, time in diff.request_times.items())
    opening = "Not enough evidence" if diff.verdict == NOT_COMPARABLE else "Not compared"
    yield from (f"{opening}: {reason}." for reason in diff.not_compared)
    yield Table(
        "The mix of batches",
        ["stage", "old mean size", "new", "old share of time", "new", "steps match"],
        [
            [
                name,
                mix.old_mean_size,
                mix.new_mean_size,
                f"{mix.old_share_of_time:.0%}",
                f"{mix.new_share_of_time:.0%}",
                f"{diff.stages[name].matched_share if name in diff.stages else 0:.0%}",
            ]
            for name, mix in diff.batches.items()
        ],
    )
    for name, stage in diff.stages.items():
        if stage.verdict != UNCHANGED:
            yield _table(f"Host time in {one_step_of(name)}, ms", "span", stage.spans)
            yield _table(f"GPU time by operator in {one_step_of(name)}, ms", "operator", stage.operators)
            yield _table(f"Kernels or operators in {one_step_of(name)}, ms", "name", stage.kernels)
    yield _table(
        "GPU time by operator in a whole trace, at unknown load, ms", "operator", diff.whole_trace_operators
    )
    yield _table(
        "Kernels or operators in a whole trace, at unknown load, ms", "name", diff.whole_trace_kernels
    )
    yield Table(
        "Start-up, in seconds",
        ["part", "old", "new", "change"],
        [
            [p.name, p.old_ms / 1e3, p.new_ms / 1e3, p.change_ms / 1e3]
            for p in diff.startup
            if max(p.old_ms, p.new_ms) >= 100
        ],
    )
    yield from (f"{name.upper()} covers {period}, step by step." for name, period in diff.periods.items())
    yield Table(
        "What differs",
        ["", "old", "new"],
        [[d.name, d.old or "(none)", d.new or "(none)"] for d in diff.differences],
    )


def _gate(gate: Gate) -> Iterator[str]:
    limit = f"{100 * gate.limit:g}%"
    if gate.verdict == PASSED:
        yield f"Passed: no stage that matters is more than {limit} slower, noise included."
    elif gate.verdict == FAILED:
        yield f"Failed, above {limit}: {'; '.join(gate.reasons)}."
    else:
        yield f"Cannot rule out a regression of {limit}:"
        yield from (f"  {reason}." for reason in gate.reasons)


def _throughput(rate: Throughput) -> str:
    verdict = "within the noise" if rate.verdict == UNCHANGED else rate.verdict
    basis = (
        ""
        if len(rate.waited_in) > 1
        else f"; only {rate.waited_in[0]} had a queue, so the other can do at least that"
    )
    return (
        f"Throughput while requests waited is {verdict}: {rate.old_tokens_per_s:,g} to"
        f" {rate.new_tokens_per_s:,g} tokens/s (noise {rate.noise:.1%}{basis})."
    )


def _request_time(measure: str, time: RequestTime) -> str:
    load = "" if time.at_like_load else ", under another load"
    return (
        f"{MEASURES[measure].capitalize()} is {_verdict(time.verdict, time.change)}:"
        f" {in_ms(time.old_ms * 1e6)} to {in_ms(time.new_ms * 1e6)} (noise {time.noise:.1%};"
        f" {time.matched_requests:,} requests of matched lengths{load})."
    )


def _verdict(verdict: str, change: float) -> str:
    return f"within the noise, at {change:+.1%}" if verdict == UNCHANGED else f"{abs(change):.1%} {verdict}"


def _sentence(name: str, stage: StageChange, source: str) -> str:
    verdict = _verdict(stage.verdict, stage.change)
    return (
        f"{name.capitalize()} is {verdict}: {in_ms(stage.old_ms * 1e6)} to {in_ms(stage.new_ms * 1e6)} a step"
        f" (noise {stage.noise:.1%}; {stage.matched_steps:,} matched steps, from {source})."
    )


def _table(title: str, noun: str, parts: list[PartChange]) -> Table:
    return Table(
        title, [noun, "old", "new", "change"], [[p.name, p.old_ms, p.new_ms, p.change_ms] for p in parts]
    )
