"""A step log as evidence."""

import numpy as np

from gpuprof_auto.outside.evidence.activity import LogActivity, StackSample
from gpuprof_auto.outside.evidence.intervals import IntervalSet
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.spans import Intervals, SpansOfSteps
from gpuprof_auto.outside.evidence.steps import DECODE, UNKNOWN, Steps, gaps_between
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.runs.step_log import StepLog
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.rundir.step_log import COLLECTIVE_WAIT, UNKNOWN_COUNT

_SMALLEST_RING = 10_000  # spans; a log with fewer has lost none


def read_logged(rank: JobRank, log: StepLog) -> LogActivity | None:
    """None if no step has ended."""
    records, spans = _ended(log.steps), _ended(log.spans)
    if not len(records):
        return None
    steps, roles = read_steps(log), Roles.of(log.roles)
    name = np.where((spans["name"] >= 0) & (spans["name"] < len(log.names)), spans["name"], len(log.names))
    intervals = Intervals(name, spans["start_ns"], spans["end_ns"], spans["thread"])
    waits = _named(log, spans, COLLECTIVE_WAIT, *roles.names("wait"))
    lacks_spans = len(spans) > _SMALLEST_RING or (len(spans) and "spans" in log.skipped)
    return LogActivity(
        rank=rank,
        steps=steps,
        spans=SpansOfSteps(
            [*log.names, log.name(-1)], roles, intervals, steps, records["thread"]
        ).share_out(),
        roles=roles,
        has_spans=steps.start_ns - steps.gap_ns > (_first_whole_ns(spans) if lacks_spans else 0),
        zero_unix_ns=log.header.unix_minus_monotonic_ns,
        pauses=pauses_by_name(log),
        cpu_ns=records["cpu_ns"].clip(min=0),
        waits=IntervalSet(waits["start_ns"], waits["end_ns"]),
        asleep_or_reloading=_put_aside(log, roles, int(steps.end_ns.max())),
        stacks=[StackSample(int(s["start_ns"]), s["text"].decode(errors="replace")) for s in log.stacks],
        overwritten=log.overwritten,
        is_standing_still=log.steps["stage"][-1] == DECODE and _has_open_work(log, roles),
    )


def pauses_by_name(log: StepLog) -> dict[str, IntervalSet]:
    pauses = _ended(log.pauses)
    alike = {log.name(code): pauses[pauses["name"] == code] for code in np.unique(pauses["name"]).tolist()}
    return {name: IntervalSet(rows["start_ns"], rows["end_ns"]) for name, rows in alike.items()}


def read_steps(log: StepLog) -> Steps:
    """Those that have ended."""
    records, roles = _ended(log.steps), Roles.of(log.roles)
    on_device, results = log.of_steps("device_steps", records), log.of_steps("results", records)

    def count(field: str) -> Column:
        return np.where(records[field] == UNKNOWN_COUNT, UNKNOWN, records[field].astype(np.int64))

    start_ns, end_ns, number = (records[field].copy() for field in ("start_ns", "end_ns", "number"))
    follows_idle = (records["follows_idle"] != 0) | (number != np.roll(number, 1) + 1)
    # A host that samples or waits has launched the step's work, bar a few small kernels.
    waits = _named(log, _ended(log.spans), *roles.names("sample"), *roles.names("wait"))
    launched_ns = end_ns - IntervalSet(waits["start_ns"], waits["end_ns"]).within(start_ns, end_ns)
    has_marks, has_result = on_device["start_ns"] != 0, results["start_ns"] != 0
    schedules = not set(roles.names("schedule")).isdisjoint(log.names)
    return Steps.of(
        device_end_ns=on_device["device_end_ns"],
        launched_ns=np.where(has_marks, np.minimum(on_device["launched_ns"], launched_ns), launched_ns),
        reports_idleness=schedules or bool(records["follows_idle"].any()),
        produced=np.where(has_result, results["produced"].astype(np.int32), UNKNOWN),
        drafted=np.where(has_result, results["drafted"].astype(np.int32), UNKNOWN),
        number=number,
        stage=records["stage"].copy(),
        batch_size=count("batch_size"),
        tokens=count("tokens"),
        context=count("context"),
        start_ns=start_ns,
        end_ns=end_ns,
        gap_ns=gaps_between(start_ns, end_ns, follows_idle),
        follows_idle=follows_idle,
        device_ns=records["device_ns"].clip(min=UNKNOWN),
        graph_replays=records["graph_replays"].copy(),
        is_captured=records["is_captured"] != 0,
    )


def _has_open_work(log: StepLog, roles: Roles) -> bool:
    still_open = log.spans[log.spans["end_ns"] == 0]
    return not log.steps["end_ns"][-1] or bool(len(_named(log, still_open, *roles.names("results"))))


def _first_whole_ns(spans: Column) -> int:
    """A span that was open for long is written anew when it ends, so the earliest start may mislead."""
    return int(spans["end_ns"].min())


def _put_aside(log: StepLog, roles: Roles, last_ns: int) -> IntervalSet:
    sleeps, wakes = (
        np.concatenate([_named(log, _ended(ring), *names) for ring in (log.spans, log.idle_spans)])
        for names in (roles.names("sleep"), roles.names("wake"))
    )
    woke_ns = np.sort(wakes["end_ns"])
    next_woke_ns = np.r_[woke_ns, last_ns][np.searchsorted(woke_ns, sleeps["start_ns"])]
    return IntervalSet(np.r_[sleeps["start_ns"], wakes["start_ns"]], np.r_[next_woke_ns, wakes["end_ns"]])


def _named(log: StepLog, records: Column, *names: str) -> Column:
    codes = [code for code, name in enumerate(log.names) if name in names]
    return np.asarray(records[np.isin(records["name"], codes)])


def _ended(records: Column) -> Column:
    return records.compress(records["end_ns"] != 0)
