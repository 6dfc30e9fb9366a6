"""Gathering the evidence on every rank, and hearing each group that can be compared."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuprof_auto.outside.evidence.activity import Logged, Traced
from gpuprof_auto.outside.evidence.members import Member
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.finish.preflight import read_preflight
from gpuprof_auto.outside.health.answer import Gpus, Trouble, find_troubles
from gpuprof_auto.outside.ranks.comparable import replica_steps
from gpuprof_auto.outside.ranks.from_logs import RankLog, compare_logs
from gpuprof_auto.outside.ranks.from_traces import compare_traces
from gpuprof_auto.outside.ranks.opinions import LOGS, PREFLIGHT, TRACES, Excess, Hearing, Opinion
from gpuprof_auto.outside.ranks.peers import partition, working_groups
from gpuprof_auto.outside.ranks.replicas import Replica, compare_replicas
from gpuprof_auto.outside.ranks.verdict import Verdict, excesses_behind_verdict, reach_verdict
from gpuprof_auto.outside.traces.columns import NOT_FOUND
from gpuprof_auto.preflight.compare import COPY_DOUBT, COPY_TEST, HOST_TEST, RankSpeed

_MOST_STEPS = 1024 * 10_000  # of all ranks together; the latest count
_FEWEST_STEPS_EACH = 1000


def judge_ranks(sources: Sources) -> Verdict:
    jury = Jury(sources)
    for logged in sources.logs():
        jury.add_log(logged)
    for _, processes in sources.traces():
        jury.add_traces(processes)
    troubles = list(find_troubles(Gpus(sources).health(sources.period)))
    return jury.verdict(troubles, tells_all_troubles=True)


class Jury:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._most_steps = max(_MOST_STEPS // max(len(sources.members), 1), _FEWEST_STEPS_EACH)
        self._logs: dict[Member, RankLog] = {}
        self._traces: defaultdict[Member, list[Traced]] = defaultdict(list)
        self.excesses: dict[Member, Excess] = {}  # behind the last verdict

    def add_log(self, logged: Logged) -> None:
        """Of a rank that was restarted, the last life counts."""
        if len((log := RankLog.of(logged, self._most_steps)).steps):
            self._logs[logged.member] = log

    def add_traces(self, processes: list[Traced]) -> None:
        for traced in (one for one in processes if one.member.job != NOT_FOUND):
            self._traces[traced.member].append(traced)

    def verdict(self, troubles: Sequence[Trouble] = (), tells_all_troubles: bool = False) -> Verdict:
        """Otherwise it tells only those of slow ranks."""
        within, log_replicas = self._hear_logs()
        more, trace_replicas = self._hear_traces()
        within += more
        culprits = {o.member.replica for hearing in within for o in hearing.opinions if o.is_slow}
        between = [
            opinion
            for replicas, source in ((log_replicas, LOGS), (trace_replicas, TRACES))
            for alike in partition(replicas, lambda r: (r.members[0].rank.pp, len(r.members)))
            for opinion in (compare_replicas(alike, source).opinions if len(alike) > 1 else ())
            if opinion.member.replica not in culprits  # its other ranks are slow only because they wait
        ]
        hearings = [*within, Hearing([*between, *self._preflight()])]
        verdict = reach_verdict(self._sources.members, hearings, self._sources.unread)
        self.excesses = excesses_behind_verdict(self._sources.members, hearings)
        slow = {(rank.rank, rank.path) for rank in verdict.ranks if rank.slow}
        names = {m.name for m in self._sources.members if (m.rank.number, str(m.place)) in slow}
        told = [trouble for trouble in troubles if tells_all_troubles or trouble.rank_name in names]
        advice = [trouble.next_step for trouble in told if trouble.rank_name in names or not slow]
        return replace(
            verdict,
            sentences=verdict.sentences + [trouble.sentence for trouble in told],
            next_step=advice[0] if advice else verdict.next_step,
        )

    def lateness_by_logs(self) -> dict[Member, float]:
        """The share of the time for which its peers waited, for each rank that steps with others."""
        return {
            opinion.member: opinion.share for hearing in self._hear_logs()[0] for opinion in hearing.opinions
        }

    def _hear_logs(self) -> tuple[list[Hearing], list[Replica]]:
        hearings, replicas = [], []
        for group in working_groups(self._logs):
            logs = [self._logs[member] for member in group]
            shares = partition(logs, lambda log: log.member.rank.dp)
            if hearing := compare_logs(logs) if len(logs) > 1 else None:
                hearings.append(hearing)
                replicas.append(Replica(group, logs[0].steps, logs[0].steps.cycle_ns))
            elif len(shares) > 1:  # a share with no batch skips that step's number
                hearings += filter(None, (compare_logs(share) for share in shares if len(share) > 1))
            else:
                replicas += (Replica([g.member], g.steps, g.steps.cycle_ns - g.wait_ns) for g in logs)
        return hearings, replicas

    def _hear_traces(self) -> tuple[list[Hearing], list[Replica]]:
        hearings, replicas = [], []
        for group in working_groups(self._traces):
            captures = [capture for capture in self._captures(group) if len(capture) > 1]
            alike = partition(captures, lambda capture: tuple(trace.member for trace in capture))
            heard = list(filter(None, map(compare_traces, alike)))
            hearings += heard
            if not group[0].is_named:  # they may as well be of different runs
                continue
            for members in [group] if heard else [[member] for member in group]:
                if steps := replica_steps(self._traces[members[0]]):
                    replicas.append(Replica(members, steps, steps.cycle_ns))
        return hearings, replicas

    def _captures(self, group: list[Member]) -> list[list[Traced]]:
        """Launchers on two nodes name one capture differently, and vLLM's names do not tell; order does."""
        is_one_folder = len({member.place for member in group}) == 1

        def kind(trace: Traced) -> str | int:
            return trace.capture if is_one_folder else int(np.bincount(trace.steps.stage).argmax())

        together = defaultdict(list)
        for member in group:
            for alike in partition(self._traces[member], kind):
                for position, trace in enumerate(alike):
                    together[kind(trace), position].append(trace)
        return list(together.values())

    def _preflight(self) -> Iterator[Opinion]:
        for runs in partition(
            (run for run in self._sources.runs if run.workers), lambda run: run.workers[0][0].job
        ):
            workers = [worker for run in runs for worker in run.workers]
            members = {member.rank.number: member for member, _ in workers}
            threshold = runs[0].manifest.recorded_settings().preflight_threshold
            result = read_preflight([process for _, process in workers], threshold)
            if result:
                yield from (_slow_at_start_up(members[rank.rank], rank) for rank in result.ranks if rank.slow)


def _slow_at_start_up(member: Member, rank: RankSpeed) -> Opinion:
    """The copy decides only if no other test was slow, since it cannot tell a GPU from its host."""
    test = min(rank.slow_tests, key=lambda test: (test == COPY_TEST, rank.relative_speed[test]))
    speed = rank.relative_speed[test]
    evidence = f"at start-up its {test} test ran at {speed:.2f} of the fastest"
    cause: str | None = "device"
    if test == HOST_TEST or rank.device == "CPU":
        cause = "host"
    elif test == COPY_TEST:
        cause, evidence = None, f"{evidence}; {COPY_DOUBT}"
    return Opinion(member, PREFLIGHT, share=1 - speed, is_slow=True, cause=cause, evidence=evidence)
