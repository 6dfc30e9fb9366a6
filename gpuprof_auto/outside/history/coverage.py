"""Which part of a period is answered step by step, and which from summaries."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.files import noting_failure
from gpuprof_auto.outside.history.answer import History, describe_history, read_summaries
from gpuprof_auto.outside.history.summary import Summary
from gpuprof_auto.outside.period import HOUR_NS, MINUTE_NS, WHOLE_RUN, Period
from gpuprof_auto.outside.runs.run import Run
from gpuprof_auto.outside.runs.step_log import extent_of, start_of_latest
from gpuprof_auto.outside.words import as_time, counted
from gpuprof_auto.rundir.records import ProcessStarted


class ReadLimits(NamedTuple):
    """How much is read in full, where there are summaries of the rest."""

    most_steps: int  # of all ranks together
    least_steps_each: int
    most_trace_bytes: int
    keeps_last_captures: bool = True  # those of the last minute that had any, whatever their size
    needs_summaries: bool = True


REPORT_LIMITS = ReadLimits(1_000_000, 40_000, 50 * 10**6)
RANKS_AND_REQUESTS_LIMITS = ReadLimits(4_000_000, 100_000, 50 * 10**6)  # about requests or ranks
EXIT_LIMITS = ReadLimits(120_000, 1000, 4 * 10**6, needs_summaries=False)


@dataclass(frozen=True)
class AnswerPeriod:
    """What an answer covers."""

    since: str
    until: str
    every_step_since: str | None  # None if it has only summaries
    sentence: str


class Selection(NamedTuple):
    sources: Sources  # of the part that is read in full
    period: Period
    answer_period: AnswerPeriod | None  # None for bare traces
    summaries: list[Summary]
    history: History | None  # None unless it tells of more than the steps do


def select_period(
    sources: Sources, asked: Period = WHOLE_RUN, limits: ReadLimits = REPORT_LIMITS
) -> Selection:
    if asked != WHOLE_RUN and sources.has_loose_traces:
        raise InputError("--last, --since and --until choose part of a run, and cannot cut a trace file")
    life = sources.life()
    if not life.until_ns:
        return Selection(sources, asked, None, [], None)
    summaries = read_summaries(sources, asked)
    life = life._replace(since_ns=min([life.since_ns, *(one.since_ns for one in summaries[:1])]))
    period = Period(max(asked.since_ns, life.since_ns), min(asked.until_ns, life.until_ns))
    if period.since_ns > period.until_ns:
        raise InputError(f"that period lies outside the run, which covers {life.describe()}")
    is_limited = bool(summaries) or not limits.needs_summaries
    logged_ns, latest_ns = _starts_of_steps(sources, period, limits)
    steps_ns = max(logged_ns, latest_ns if is_limited else 0, period.since_ns)
    is_cut = is_limited and steps_ns > period.since_ns
    outside, too_many = _captures_left_out(sources, asked, limits if is_limited else None)
    part = sources.during(
        asked._replace(since_ns=min(steps_ns, asked.until_ns)) if is_cut else asked, outside | too_many
    )
    told = summaries if is_cut else []
    sentence = _describe(period, steps_ns, told, is_still_logged=latest_ns > logged_ns and is_limited)
    if too_many:
        sentence += (
            f" It leaves out {counted(len(too_many), 'older trace')}; name them, or their time, to see them."
        )
    answer_period = AnswerPeriod(
        as_time(period.since_ns),
        as_time(period.until_ns),
        as_time(steps_ns) if steps_ns <= period.until_ns else None,
        sentence,
    )
    return Selection(part, asked, answer_period, summaries, describe_history(told, sources) if told else None)


def _starts_of_steps(sources: Sources, period: Period, limits: ReadLimits) -> tuple[int, int]:
    """Since when no step is overwritten, and since when there are not too many."""
    logged_ns, latest_ns = 0, 0
    counts = {"steps": max(limits.most_steps // max(len(sources.ranks), 1), limits.least_steps_each)}
    for _, process in sources.workers:
        with noting_failure(path := process.folder.step_log, sources.problems):
            started = process.last(ProcessStarted)
            if process.has_step_log() and ((started and started.unix_time_ns) or 0) <= period.until_ns:
                logged_ns = max(logged_ns, extent_of(path).whole_since_ns)
                latest_ns = max(latest_ns, start_of_latest(path, counts, period.until_ns))
    return logged_ns, latest_ns


def _captures_left_out(
    sources: Sources, asked: Period, limits: ReadLimits | None
) -> tuple[set[Path], set[Path]]:
    """The traces of another time, and the older ones that there is no room for."""
    outside, too_many, size_bytes = set[Path](), set[Path](), 0
    captures = sorted((one for run in sources.runs for one in _captures_of(run)), reverse=True)
    newest_ns = next((ns for ns, _ in captures if ns < asked.until_ns), 0)
    for time_ns, files in captures:
        if not asked.since_ns <= time_ns < asked.until_ns:
            outside.update(files)
        elif (
            limits
            and (size_bytes := size_bytes + sum(f.stat().st_size for f in files)) > limits.most_trace_bytes
        ):
            is_last = limits.keeps_last_captures and time_ns > newest_ns - MINUTE_NS
            too_many.update(() if is_last else files)
    return outside, too_many


def _captures_of(run: Run) -> list[tuple[int, list[Path]]]:
    """The time of each, with the files of all its ranks."""
    times_ns, files = dict[object, int](), defaultdict[object, list[Path]](list)
    for capture in run.manifest.captures:
        if capture.started and not capture.is_deleted:
            times_ns[key := (capture.id, capture.stage)] = round(capture.started.timestamp() * 1e9)
            paths = (run.directory.path / name for name in (capture.file, *capture.other_files) if name)
            files[key] += filter(Path.is_file, paths)
    return [(times_ns[key], own) for key, own in files.items()]


def _describe(period: Period, steps_ns: int, summaries: list[Summary], is_still_logged: bool) -> str:
    if steps_ns <= period.since_ns:
        return f"Covers {period.describe()}, step by step."
    since = datetime.fromtimestamp(steps_ns / 1e9)
    steps = f"step by step since {since:%F %T}" + (
        " (--until gives earlier steps)" if is_still_logged else ""
    )
    if not summaries:
        if steps_ns > period.until_ns:
            return (
                f"Nothing is left of {period.describe()}: its steps are overwritten, and it has no summaries."
            )
        return f"Covers the end of {period.describe()}: {steps}."
    told = Period(summaries[0].since_ns, summaries[-1].until_ns)
    has_hours = any(MINUTE_NS < one.until_ns - one.since_ns <= HOUR_NS for one in summaries)
    unit = "hour" if has_hours else "minute"
    if steps_ns > period.until_ns:
        return f"Covers {told.describe()}, from summaries of each {unit}; its steps are overwritten."
    return f"Covers {told.describe()} from summaries of each {unit}, and {steps}."
