"""One answer from all the opinions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuprof_auto.outside.evidence.members import Member
from gpuprof_auto.outside.ranks.opinions import LOGS, PREFLIGHT, TRACES, Excess, Hearing, Opinion
from gpuprof_auto.outside.ranks.peers import partition
from gpuprof_auto.outside.tables import Cell, Table
from gpuprof_auto.outside.words import as_ranges, counted, in_ms

SLOW_RANK, HEALTHY, NOT_ENOUGH_EVIDENCE = "slow_rank", "healthy", "not_enough_evidence"

_NO_PEER = "no other rank of the same pipeline stage and role has steps or collectives to compare with"
_UNNAMED = "the traces do not tell their ranks, so some may be missing or be of other runs"
_CAPTURE = "Capture 20 steps on every rank: gpuprof capture RUN decode:20, or --capture any:20."
_NEXT_STEPS = {
    "device": "Drain that GPU, and check its clocks with gpuprof preflight.",
    "host": "Look at what else runs on its cores, and at its NUMA binding; its GPU is not the cause.",
    "load": "Balance the requests; the hardware is not the cause.",
    None: f"To tell its GPU from its host: {_CAPTURE[0].lower()}{_CAPTURE[1:]}",
}
_RARELY = "Otherwise it keeps up, so look at those moments: gpuprof report RUN lists them as stalls."
_MOST_NAMED = 8


@dataclass(frozen=True)
class RankVerdict:
    rank: int
    label: str
    host: str | None
    path: str
    slow: bool
    cause: str | None
    cost_ms_per_step: float | None
    excess_share: float
    pattern: str | None
    since_step: int | None
    evidence: str


@dataclass(frozen=True)
class Verdict:
    verdict: str
    sentences: list[str]
    next_step: str | None
    rotating_cost_ms_per_step: float | None
    ranks: list[RankVerdict]  # the most suspect first
    schema: int = 1

    def lines(self) -> list[str]:
        return [*self.sentences, *filter(None, [self.next_step])]

    def table(self) -> Table:
        has_jobs = len({rank.rank for rank in self.ranks}) < len(self.ranks)
        rows: list[list[Cell]] = [
            [
                r.rank,
                r.label,
                r.host,
                r.path * has_jobs,
                100.0 * r.excess_share,
                r.cost_ms_per_step or None,
                r.cause,
            ]
            for r in self.ranks
        ]
        headers = ["rank", "label", "host", "path", "% over peers", "cost, ms a step", "cause"]
        return Table("Ranks, the most suspect first", headers, rows if len(rows) > 1 else [])


def reach_verdict(members: list[Member], hearings: list[Hearing], unread: Sequence[Path] = ()) -> Verdict:
    final = _final_opinions(members, hearings)
    slow, doubtful = [o for o in final if o.is_slow], [o for o in final if o.doubt]
    rotating_ns = max((hearing.rotating_ns or 0 for hearing in hearings), default=0)
    next_step: str | None = None
    if slow:
        verdict, next_step = SLOW_RANK, _RARELY if slow[0].pattern == "rare" else _NEXT_STEPS[slow[0].cause]
        sentences = [_accuse(opinion) for opinion in slow[:_MOST_NAMED]]
        sentences += [f"{len(slow) - _MOST_NAMED} more ranks are slow."] * (len(slow) > _MOST_NAMED)
    elif len(final) < 2:
        verdict, sentences = (
            NOT_ENOUGH_EVIDENCE,
            [f"Not enough evidence: found {counted(len(final), 'rank')}."],
        )
        next_step = "Give the run or the traces of every rank, or of several replicas."
    elif not all(member.is_named for member in members):
        verdict, sentences = NOT_ENOUGH_EVIDENCE, _doubts(final, [_UNNAMED])
        next_step = "Put each trace's rank in its name or folder, as in rank3.pt.trace.json or rank3/."
    elif reasons := _reasons(doubtful, _absent(members), unread):
        verdict, sentences = NOT_ENOUGH_EVIDENCE, _doubts(final, reasons)
        has_peers = any(opinion.doubt != _NO_PEER for opinion in doubtful)
        next_step = _CAPTURE if has_peers or not doubtful else f"{_CAPTURE} Or run gpuprof preflight."
    else:
        basis = " and ".join(sorted({opinion.source for opinion in final}))
        verdict, sentences = (
            HEALTHY,
            [f"No slow rank: by their {basis}, none of the {len(final)} lags its peers."],
        )
    brief = [opinion for opinion in final if opinion.evidence and not opinion.is_slow]
    sentences += [f"R{o.member.name[1:]} was late at times: {o.evidence}." for o in brief[:_MOST_NAMED]]
    if rotating_ns and not slow:
        sentences.append(
            f"The late rank rotates, at a cost of {in_ms(rotating_ns)} a step, so draining one cannot help:"
            " look for uneven batches or a busy host."
        )
    return Verdict(
        verdict, sentences, next_step, round(rotating_ns / 1e6, 4) or None, list(map(_entry, final))
    )


def excesses_behind_verdict(members: list[Member], hearings: list[Hearing]) -> dict[Member, Excess]:
    """From the kind of evidence that put the first suspect first. Empty unless that went step by step."""
    for first in _final_opinions(members, hearings)[:1]:
        alike = [h for h in hearings if h.excesses and h.opinions[0].source == first.source]
        if deciding := [h for h in alike if any(opinion is first for opinion in h.opinions)]:
            return {member: own for h in (*alike, *deciding) for member, own in h.excesses.items()}
    return {}


def _final_opinions(members: list[Member], hearings: list[Hearing]) -> list[Opinion]:
    """One for each member, the most suspect first."""
    about = defaultdict(list)
    for opinion in (opinion for hearing in hearings for opinion in hearing.opinions):
        about[opinion.member].append(opinion)
    final = [_weigh(about[member] or [Opinion(member, "", doubt=_NO_PEER)]) for member in members]
    return sorted(final, key=lambda opinion: (not opinion.is_slow, -opinion.share))


def _weigh(opinions: list[Opinion]) -> Opinion:
    """A profiler slows the host, and the start-up benchmark is brief: both yield to undisturbed steps."""
    cleared_by = {opinion.source for opinion in opinions if opinion.clears}

    def is_overruled(opinion: Opinion) -> bool:
        is_profilers_doing = opinion.source == TRACES and opinion.cause == "host" and LOGS in cleared_by
        return is_profilers_doing or (opinion.source == PREFLIGHT and bool(cleared_by))

    return max(
        (opinion for opinion in opinions if not is_overruled(opinion)),
        key=lambda o: (
            o.is_slow,
            o.clears,
            o.cause is not None,
            o.cost_ns is not None,
            o.source == LOGS,
            o.share,
        ),
    )


def _accuse(opinion: Opinion) -> str:
    member = opinion.member
    where, cause = f" on {member.host}" * bool(member.host), f" ({opinion.cause})" * bool(opinion.cause)
    return f"R{member.name[1:]}{where} is slow{cause}: {opinion.evidence}."


def _reasons(doubtful: list[Opinion], absent: list[int], unread: Sequence[Path]) -> list[str]:
    reasons = [*dict.fromkeys(opinion.doubt for opinion in doubtful if opinion.doubt)]
    if absent:
        reasons.append(f"there is nothing of rank {as_ranges(absent)}")
    return reasons + [f"{file.name} could not be read" for file in unread[:_MOST_NAMED]]


def _doubts(final: list[Opinion], reasons: list[str]) -> list[str]:
    first = final[0]
    suspect = f"The first suspect is {first.member.name}, which lags its peers by {first.share:.0%}."
    return [f"Not enough evidence: {'; '.join(reasons)}.", *[suspect] * (first.share > 0.05)]


def _absent(members: list[Member]) -> list[int]:
    return [
        number
        for job in partition(members, lambda member: member.job)
        for number in set(range(max(job[0].rank.world_size, *(member.rank.number for member in job))))
        - {member.rank.number for member in job}
    ]


def _entry(opinion: Opinion) -> RankVerdict:
    member = opinion.member
    cost_ns = opinion.cost_ns if opinion.is_slow else 0
    return RankVerdict(
        rank=member.rank.number,
        label=member.rank.label if member.is_named else "unnamed",
        host=member.host,
        path=str(member.place),
        slow=opinion.is_slow,
        cause=opinion.cause,
        cost_ms_per_step=None if cost_ns is None else round(cost_ns / 1e6, 4),
        excess_share=round(opinion.share, 4),
        pattern=opinion.pattern,
        since_step=opinion.since_step,
        evidence=opinion.evidence or opinion.doubt or f"in step with its peers [{opinion.source}]",
    )
