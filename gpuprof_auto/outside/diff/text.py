"""The comparison for a terminal."""

from collections.abc import Iterator

from gpuprof_auto.outside.diff.compare import NOT_COMPARABLE, UNCHANGED, Diff, Part, StageChange
from gpuprof_auto.outside.report.work import one_step_of
from gpuprof_auto.outside.tables import Table
from gpuprof_auto.outside.words import in_ms


def diff_text(diff: Diff) -> Iterator[str | Table]:
    yield from (_sentence(name, stage, diff.source) for name, stage in diff.stages.items())
    opening = "Not enough evidence" if diff.verdict == NOT_COMPARABLE else "Not compared"
    yield from (f"{opening}: {reason}." for reason in diff.not_compared)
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
        "What differs",
        ["", "old", "new"],
        [[d.name, d.old or "(none)", d.new or "(none)"] for d in diff.differences],
    )


def _sentence(name: str, stage: StageChange, source: str) -> str:
    verdict = f"within the noise, at {stage.change:+.1%}"
    if stage.verdict != UNCHANGED:
        verdict = f"{abs(stage.change):.1%} {stage.verdict}"
    return (
        f"{name.capitalize()} is {verdict}: {in_ms(stage.old_ms * 1e6)} to {in_ms(stage.new_ms * 1e6)} a step"
        f" (noise {stage.noise:.1%}; {stage.matched_steps:,} matched steps, from {source})."
    )


def _table(title: str, noun: str, parts: list[Part]) -> Table:
    return Table(
        title, [noun, "old", "new", "change"], [[p.name, p.old_ms, p.new_ms, p.change_ms] for p in parts]
    )
