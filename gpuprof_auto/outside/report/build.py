"""The report: the JSON as it is printed, and what the page needs beside it."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from gpuprof_auto.outside.advice import with_commands
from gpuprof_auto.outside.evidence.activity import Activity, LogActivity, TraceActivity
from gpuprof_auto.outside.evidence.sources import Sources, TraceFile
from gpuprof_auto.outside.evidence.steps import Steps
from gpuprof_auto.outside.hangs.find import hangs_of
from gpuprof_auto.outside.hangs.record import Hang
from gpuprof_auto.outside.health.answer import Gpus, Health, find_faults
from gpuprof_auto.outside.history.answer import History
from gpuprof_auto.outside.history.changes import Change, find_change
from gpuprof_auto.outside.history.coverage import AnswerPeriod, Selection
from gpuprof_auto.outside.history.summary import Summary
from gpuprof_auto.outside.limits.answer import Given, Limit, Limits
from gpuprof_auto.outside.ranks.assessments import Excess
from gpuprof_auto.outside.ranks.compare import RankEvidence
from gpuprof_auto.outside.ranks.verdict import Verdict
from gpuprof_auto.outside.report.costs import CaptureCost, FrontEndPauses, cost_of_capture, front_end_pauses
from gpuprof_auto.outside.report.finding import Finding, share_of
from gpuprof_auto.outside.report.findings import find
from gpuprof_auto.outside.report.history import change_finding, history_findings
from gpuprof_auto.outside.report.stages import Stage, describe_stages, total_ms_of
from gpuprof_auto.outside.report.work import Work, describe_work
from gpuprof_auto.outside.requests.answer import Requests, describe_requests
from gpuprof_auto.outside.requests.parts import PARTS
from gpuprof_auto.outside.requests.served import ServedRequests
from gpuprof_auto.outside.runs.job_ranks import FirstRanks, JobRank
from gpuprof_auto.outside.runs.manifest import Phase
from gpuprof_auto.outside.stalls.answer import Stall, StallGroup, group_stalls, list_stalls, with_gpu
from gpuprof_auto.outside.stalls.blame import StallFinder
from gpuprof_auto.outside.stalls.token_gaps import Condition, as_felt
from gpuprof_auto.outside.startup import Startup, read_startup
from gpuprof_auto.outside.words import name_of_records

_MOST_LACKING = 0.1  # of a trace's steps
_MOST_REQUESTS = 20


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    stages: dict[str, Stage]
    requests: Requests | None
    hangs: list[Hang]
    stall_groups: list[StallGroup]
    stalls: list[Stall]
    conditions: list[Condition]
    front_end_pauses: list[FrontEndPauses]
    work: dict[str, Work]
    limits: list[Limit]
    traces: list[TraceFile]
    ranks: Verdict | None
    phases: list[Phase]
    captures: list[CaptureCost]
    notes: list[str]
    startup: Startup | None = None
    gpus: dict[str, Health] = field(default_factory=dict)
    period: AnswerPeriod | None = None
    history: History | None = None
    lasting_change: Change | None = None
    schema: int = 1


@dataclass
class Series:
    sources: Sources
    given: Given
    leaders: list[Activity] = field(default_factory=list)  # of one rank for each replica
    traces: list[TraceActivity] = field(default_factory=list)
    excesses: dict[JobRank, Excess] = field(default_factory=dict)  # by which the ranks were judged
    served: ServedRequests | None = None
    summaries: list[Summary] = field(default_factory=list)


def build_report(selection: Selection, given: Given | None = None) -> tuple[Report, Series]:
    report, series = _Builder(selection, given or Given()).build()
    history, change = selection.history, find_change(selection.summaries)
    series.summaries = selection.summaries if history or change else []
    earlier = [change_finding(change)] if change else []
    if history:
        earlier += history_findings(history, report.stall_groups, total_ms_of(report.stages))
    findings = report.findings
    if earlier or (history and not report.stages):
        findings = [finding for finding in findings if finding.kind not in ("healthy", "no_evidence")]
    if history and not earlier and not findings:
        steps = sum(stage.steps for stage in history.stages.values())
        findings = [
            Finding(
                "healthy",
                f"Healthy: nothing stands out in the summaries of {steps:,} steps.",
                None,
                "Nothing stands out",
            )
        ]
    hangs = [finding for finding in findings if finding.kind == "hang"]
    findings = [*hangs, *earlier, *(finding for finding in findings if finding not in hangs)]
    findings = with_commands(findings, selection.sources)
    return replace(
        report, findings=findings, period=selection.answer_period, history=history, lasting_change=change
    ), series


class _Builder:
    def __init__(self, selection: Selection, given: Given) -> None:
        self._selection, sources = selection, selection.sources
        self._sources, self._rank_evidence, self._series = (
            sources,
            RankEvidence(sources),
            Series(sources, given),
        )
        self._finder = StallFinder()
        self._step_counts: Counter[JobRank] = Counter()
        self._logged: set[JobRank] = set()
        self._leaders = FirstRanks()
        self._captures = [
            (run.directory.path, capture)
            for run in sources.runs
            for capture in run.manifest.captures
            if capture.steps and not capture.is_deleted
            if run.directory.path / (capture.file or "") not in sources.left_out
        ]
        self._costs = [cost_of_capture(capture, None) for _, capture in self._captures]

    def build(self) -> tuple[Report, Series]:
        sources, leaders, given = self._sources, self._series.leaders, self._series.given
        for logged in sources.logs():
            self._add_log(logged)
        logs = [leader for leader in leaders if isinstance(leader, LogActivity)]
        files = list(sources.traces())
        traces = sorted((t for _, processes in files for t in processes), key=lambda t: t.rank.order)
        for traced in traces:
            self._add_trace(traced)
        stages, work = describe_stages(leaders), describe_work(traces)
        limits = (limiter := Limits(given, sources.models, sources.ranks)).of_stages(leaders, traces)
        blamed = self._finder.blamed
        served = self._series.served = ServedRequests(sources, logs, self._finder)
        requests = describe_requests(served, sources, _MOST_REQUESTS) if len(served) else None
        period, history, gpus = self._selection.period, self._selection.history, Gpus(sources)
        hangs = [hang for hang in hangs_of(sources) if hang.overlaps(period)]
        health = history.gpus if history and history.gpus else gpus.health(period)
        faults = list(find_faults(health, sources.ranks))
        stalled, conditions = as_felt(blamed, self._step_counts)
        groups = [replace(group, longest=with_gpu(group.longest, gpus)) for group in group_stalls(stalled)]
        front_end = list(front_end_pauses(sources, logs))
        verdict = (
            self._rank_evidence.verdict(faults)
            if len(sources.ranks) > 1 and (leaders or traces or not history)
            else None
        )
        self._series.traces, self._series.excesses = traces, self._rank_evidence.excesses
        steps = Steps.join([leader.steps for leader in leaders]) if leaders else None
        shared = [numbers for rank, numbers in self._finder.prefills.items() if rank.shares_collectives]
        shared_prefills = np.concatenate([[], *shared])
        report = Report(
            findings=find(
                steps,
                stages,
                work,
                groups,
                conditions,
                verdict,
                front_end,
                self._finder.roles,
                shared_prefills,
                limits,
                requests.tails if requests else [],
                _shares_of_parts(served) if requests else {},
                hangs,
                faults,
            ),
            stages=stages,
            requests=requests,
            hangs=hangs,
            stall_groups=groups,
            stalls=[with_gpu(stall, gpus) for stall in list_stalls(stalled)],
            conditions=conditions,
            front_end_pauses=front_end,
            work=work,
            limits=limits,
            traces=[file for file, _ in files],
            ranks=verdict,
            phases=[phase for run in sources.runs for phase in run.manifest.phases],
            captures=self._costs,
            notes=[*self._notes(logs), *dict.fromkeys(sources.problems + limiter.problems)],
            startup=read_startup(sources.processes, [run.manifest for run in sources.runs]),
            gpus=health,
        )
        return report, self._series

    def _add_log(self, logged: LogActivity) -> None:
        rank = logged.rank
        self._logged.add(rank)
        self._rank_evidence.add_log(logged)
        self._add_steps(logged, logged)
        for index, (place, capture) in enumerate(self._captures):
            if (place, capture.rank) == (rank.place, rank.number):
                self._costs[index] = cost_of_capture(capture, logged.steps)

    def _add_trace(self, traced: TraceActivity) -> None:
        self._rank_evidence.add_traces([traced])
        if traced.has_steps and traced.rank not in self._logged:
            self._add_steps(traced, LogActivity.without_pauses(traced))

    def _add_steps(self, activity: Activity, logged: LogActivity) -> None:
        rank, steps = logged.rank, logged.steps
        # Steps without their kernels look short, and would make the others look like stalls.
        self._finder.add(
            logged, not isinstance(activity, TraceActivity) or activity.lacks_kernels.mean() <= _MOST_LACKING
        )
        self._step_counts[rank] += len(steps)
        if self._leaders.includes(activity.rank):
            self._series.leaders.append(activity)

    def _notes(self, logs: list[LogActivity]) -> list[str]:
        return [
            f"the step log of {log.rank.name} is full: {_what_is_left(log)}; --step-log-size keeps more"
            for log in logs
            if log.overwritten and not self._selection.history
        ]


def _shares_of_parts(served: ServedRequests) -> dict[str, float]:
    parts_ns = served.parts_ns.sum(axis=1)
    return {part: share_of(ns, parts_ns.sum()) for part, ns in zip(PARTS, parts_ns, strict=True)}


def _what_is_left(log: LogActivity) -> str:
    parts = [f"it begins at step {log.steps.number[0]:,}"] if "steps" in log.overwritten else []
    if "spans" in log.overwritten and log.has_spans.any():
        parts.append(f"its spans begin at step {log.steps.number[log.has_spans][0]:,}")
    elif "spans" in log.overwritten:
        parts.append("no step has all its spans")
    parts += [
        f"its oldest {name_of_records(kind)} are overwritten"
        for kind in log.overwritten
        if kind not in ("steps", "spans")
    ]
    return ", and ".join(parts)
