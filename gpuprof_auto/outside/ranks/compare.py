"""Gathering the evidence on every rank, and comparing those that can be compared."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuprof_auto.outside.advice import with_commands
from gpuprof_auto.outside.evidence.activity import LogActivity, TraceActivity
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.health.answer import GpuFault, Gpus, find_faults
from gpuprof_auto.outside.ranks.assessments import LOGS, PREFLIGHT, TRACES, Assessment, Comparison, Excess
from gpuprof_auto.outside.ranks.comparable import replica_steps
from gpuprof_auto.outside.ranks.from_logs import RankSteps, compare_logs
from gpuprof_auto.outside.ranks.from_traces import compare_traces
from gpuprof_auto.outside.ranks.peers import working_groups
from gpuprof_auto.outside.ranks.replicas import Replica, compare_replicas
from gpuprof_auto.outside.ranks.verdict import Verdict, excesses_behind_verdict, verdict_of
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.runs.preflight import read_preflight
from gpuprof_auto.outside.traces.columns import NOT_FOUND
from gpuprof_auto.preflight.compare import COPY_DOUBT, COPY_TEST, HOST_TEST, RankSpeed

_MOST_STEPS = 1024 * 10_000  # of all ranks together; the latest count
_FEWEST_STEPS_EACH = 1000


def judge_ranks(sources: Sources) -> Verdict:
    rank_evidence = RankEvidence(sources)
    for logged in sources.logs():
        rank_evidence.add_log(logged)
    for _, processes in sources.traces():
        rank_evidence.add_traces(processes)
    faults = list(find_faults(Gpus(sources).health(sources.period), sources.ranks))
    return rank_evidence.verdict(faults, tells_all_faults=True)


class RankEvidence:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._most_steps = max(_MOST_STEPS // max(len(sources.ranks), 1), _FEWEST_STEPS_EACH)
        self._logs: dict[JobRank, RankSteps] = {}
        self._traces: defaultdict[JobRank, list[TraceActivity]] = defaultdict(list)
        self.excesses: dict[JobRank, Excess] = {}  # behind the last verdict

    def add_log(self, logged: LogActivity) -> None:
        """Of a rank that was restarted, the last life counts."""
        if len((log := RankSteps.of(logged, self._most_steps)).steps):
            self._logs[logged.rank] = log

    def add_traces(self, processes: list[TraceActivity]) -> None:
        for traced in (one for one in processes if one.rank.job != NOT_FOUND):
            self._traces[traced.rank].append(traced)

    def verdict(self, faults: Sequence[GpuFault] = (), tells_all_faults: bool = False) -> Verdict:
        """Otherwise it tells only those of slow ranks."""
        within, log_replicas = self._compare_logs()
        more, trace_replicas = self._compare_traces()
        within += more
        slow_replicas = {
            assessment.rank.replica
            for comparison in within
            for assessment in comparison.assessments
            if assessment.is_slow
        }
        between = [
            assessment
            for replicas, source in ((log_replicas, LOGS), (trace_replicas, TRACES))
            for alike in group_by(replicas, lambda r: (r.ranks[0].pp, len(r.ranks)))
            for assessment in (compare_replicas(alike, source).assessments if len(alike) > 1 else ())
            if assessment.rank.replica not in slow_replicas  # its other ranks are slow only because they wait
        ]
        comparisons = [*within, Comparison([*between, *self._preflight()])]
        verdict = verdict_of(self._sources.ranks, comparisons, self._sources.unread)
        self.excesses = excesses_behind_verdict(self._sources.ranks, comparisons)
        slow = {(rank.rank, rank.path) for rank in verdict.ranks if rank.slow}
        names = {rank.name for rank in self._sources.ranks if (rank.number, str(rank.place)) in slow}
        told = [fault for fault in faults if tells_all_faults or fault.rank_name in names]
        advice = [fault.next_step for fault in told if fault.rank_name in names or not slow]
        verdict = replace(
            verdict,
            sentences=verdict.sentences + [fault.sentence for fault in told],
            next_step=advice[0] if advice else verdict.next_step,
        )
        return with_commands([verdict], self._sources)[0]

    def lateness_by_logs(self) -> dict[JobRank, float]:
        """The share of the time for which its peers waited, for each rank that steps with others."""
        return {
            assessment.rank: assessment.share
            for comparison in self._compare_logs()[0]
            for assessment in comparison.assessments
        }

    def _compare_logs(self) -> tuple[list[Comparison], list[Replica]]:
        comparisons, replicas = [], []
        for group in working_groups(self._logs):
            logs = [self._logs[rank] for rank in group]
            shares = group_by(logs, lambda log: log.rank.dp)
            if comparison := compare_logs(logs) if len(logs) > 1 else None:
                comparisons.append(comparison)
                replicas.append(Replica(group, logs[0].steps, logs[0].steps.cycle_ns))
            elif len(shares) > 1:  # a share with no batch skips that step's number
                comparisons += filter(None, (compare_logs(share) for share in shares if len(share) > 1))
            else:
                replicas += (Replica([g.rank], g.steps, g.steps.cycle_ns - g.wait_ns) for g in logs)
        return comparisons, replicas

    def _compare_traces(self) -> tuple[list[Comparison], list[Replica]]:
        comparisons, replicas = [], []
        for group in working_groups(self._traces):
            captures = [capture for capture in self._captures(group) if len(capture) > 1]
            alike = group_by(captures, lambda capture: tuple(trace.rank for trace in capture))
            compared = list(filter(None, map(compare_traces, alike)))
            comparisons += compared
            if not group[0].is_named:  # they may as well be of different runs
                continue
            for ranks in [group] if compared else [[rank] for rank in group]:
                if steps := replica_steps(self._traces[ranks[0]]):
                    replicas.append(Replica(ranks, steps, steps.cycle_ns))
        return comparisons, replicas

    def _captures(self, group: list[JobRank]) -> list[list[TraceActivity]]:
        """Launchers on two nodes name one capture differently, and vLLM's names do not tell; order does."""
        is_one_folder = len({rank.place for rank in group}) == 1

        def kind(trace: TraceActivity) -> str | int:
            return trace.capture if is_one_folder else int(np.bincount(trace.steps.stage).argmax())

        together = defaultdict(list)
        for rank in group:
            for alike in group_by(self._traces[rank], kind):
                for position, trace in enumerate(alike):
                    together[kind(trace), position].append(trace)
        return list(together.values())

    def _preflight(self) -> Iterator[Assessment]:
        for runs in group_by(
            (run for run in self._sources.runs if run.workers), lambda run: run.workers[0][0].job
        ):
            workers = [worker for run in runs for worker in run.workers]
            ranks = {rank.number: rank for rank, _ in workers}
            threshold = runs[0].manifest.recorded_settings().preflight_threshold
            result = read_preflight([process for _, process in workers], threshold)
            if result:
                yield from (_slow_at_start_up(ranks[one.rank], one) for one in result.ranks if one.slow)


def _slow_at_start_up(rank: JobRank, measured: RankSpeed) -> Assessment:
    """The copy decides only if no other test was slow, since it cannot tell a GPU from its host."""
    test = min(measured.slow_tests, key=lambda test: (test == COPY_TEST, measured.relative_speed[test]))
    speed = measured.relative_speed[test]
    evidence = f"at start-up its {test} test ran at {speed:.2f} of the fastest"
    cause: str | None = "device"
    if test == HOST_TEST or measured.device == "CPU":
        cause = "host"
    elif test == COPY_TEST:
        cause, evidence = None, f"{evidence}; {COPY_DOUBT}"
    return Assessment(rank, PREFLIGHT, share=1 - speed, is_slow=True, cause=cause, evidence=evidence)
