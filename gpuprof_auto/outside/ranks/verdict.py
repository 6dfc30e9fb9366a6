"""One answer from all the assessments."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuprof_auto.outside.ranks.assessments import LOGS, PREFLIGHT, TRACES, Assessment, Comparison, Excess
from gpuprof_auto.outside.runs.job_ranks import JobRank, absent_ranks
from gpuprof_auto.outside.tables import Cell, Table
from gpuprof_auto.outside.words import capitalized, counted, in_ms, name_ranks

SLOW_RANK, HEALTHY, NOT_ENOUGH_EVIDENCE = "slow_rank", "healthy", "not_enough_evidence"

_NO_PEER = "no other rank of the same pipeline stage and role has steps or collectives to compare with"
_UNNAMED = "the traces do not tell their ranks, so some may be missing or be of other runs"
_CAPTURE = "Capture 20 steps on every rank: gpuprof capture RUN any:20"
_NEXT_STEPS = {
    "device": "Drain that GPU, and check its clocks with gpuprof preflight.",
    "host": "Look at what else runs on its cores, and at its NUMA binding; its GPU is not the cause.",
    "load": "Balance the requests; the hardware is not the cause.",
    None: f"To tell its GPU from its host: {_CAPTURE[0].lower()}{_CAPTURE[1:]}",
}
_RARELY = "Otherwise it keeps up, so look at those moments, which are listed as stalls: gpuprof report RUN"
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
    pid: int | None = None  # where several processes have this rank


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
                f"pid {r.pid}" if r.pid else r.path if has_jobs else None,
                100.0 * r.excess_share,
                r.cost_ms_per_step or None,
                r.cause,
            ]
            for r in self.ranks
        ]
        headers = ["rank", "label", "host", "which", "% over peers", "cost, ms a step", "cause"]
        return Table("Ranks, the most suspect first", headers, rows if len(rows) > 1 else [])


def verdict_of(ranks: list[JobRank], comparisons: list[Comparison], unread: Sequence[Path] = ()) -> Verdict:
    final = _final_assessments(ranks, comparisons)
    slow, doubtful = (
        [assessment for assessment in final if assessment.is_slow],
        [assessment for assessment in final if assessment.doubt],
    )
    rotating_ns = max((comparison.rotating_ns or 0 for comparison in comparisons), default=0)
    next_step: str | None = None
    if slow:
        verdict, next_step = SLOW_RANK, _RARELY if slow[0].pattern == "rare" else _NEXT_STEPS[slow[0].cause]
        sentences = [_describe_slow(assessment) for assessment in slow[:_MOST_NAMED]]
        if len(slow) > _MOST_NAMED:
            sentences.append(f"{len(slow) - _MOST_NAMED} more ranks are slow.")
    elif len(final) < 2:
        verdict, sentences = (
            NOT_ENOUGH_EVIDENCE,
            [f"Not enough evidence: found {counted(len(final), 'rank')}."],
        )
        next_step = "Give the run or the traces of every rank, or of several replicas."
    elif not all(rank.is_named for rank in ranks):
        verdict, sentences = NOT_ENOUGH_EVIDENCE, _doubts(final, [_UNNAMED])
        next_step = "Put each trace's rank in its name or folder, as in rank3.pt.trace.json or rank3/."
    elif reasons := _reasons(doubtful, absent_ranks(ranks), unread):
        verdict, sentences = NOT_ENOUGH_EVIDENCE, _doubts(final, reasons)
        has_peers = any(assessment.doubt != _NO_PEER for assessment in doubtful)
        next_step = (
            _CAPTURE
            if has_peers or not doubtful
            else f"Run gpuprof preflight, or {_CAPTURE[0].lower()}{_CAPTURE[1:]}"
        )
    else:
        basis = " and ".join(sorted({assessment.source for assessment in final}))
        verdict, sentences = (
            HEALTHY,
            [f"No slow rank: by their {basis}, none of the {len(final)} lags its peers."],
        )
    brief = [assessment for assessment in final if assessment.evidence and not assessment.is_slow]
    sentences += [
        f"{capitalized(assessment.rank.name)} was late at times: {assessment.evidence}."
        for assessment in brief[:_MOST_NAMED]
    ]
    if rotating_ns and not slow:
        sentences.append(
            f"The late rank rotates, at a cost of {in_ms(rotating_ns)} a step, so draining one cannot help:"
            " look for uneven batches or a busy host."
        )
    return Verdict(
        verdict, sentences, next_step, round(rotating_ns / 1e6, 4) or None, list(map(_entry, final))
    )


def excesses_behind_verdict(ranks: list[JobRank], comparisons: list[Comparison]) -> dict[JobRank, Excess]:
    """From the kind of evidence that put the first suspect first. Empty unless that went step by step."""
    if ranks:
        first = _final_assessments(ranks, comparisons)[0]
        alike = [
            comparison
            for comparison in comparisons
            if comparison.excesses and comparison.assessments[0].source == first.source
        ]
        if deciding := [
            comparison
            for comparison in alike
            if any(assessment is first for assessment in comparison.assessments)
        ]:
            return {
                rank: own for comparison in (*alike, *deciding) for rank, own in comparison.excesses.items()
            }
    return {}


def _final_assessments(ranks: list[JobRank], comparisons: list[Comparison]) -> list[Assessment]:
    """One for each rank, the most suspect first."""
    about = defaultdict(list)
    for assessment in (assessment for comparison in comparisons for assessment in comparison.assessments):
        about[assessment.rank].append(assessment)
    final = [_most_telling(about[rank] or [Assessment(rank, "", doubt=_NO_PEER)]) for rank in ranks]
    return sorted(final, key=lambda assessment: (not assessment.is_slow, -assessment.share))


def _most_telling(assessments: list[Assessment]) -> Assessment:
    """A profiler slows the host, and the start-up benchmark is brief: both yield to undisturbed steps."""
    cleared_by = {assessment.source for assessment in assessments if assessment.is_healthy}

    def is_overruled(assessment: Assessment) -> bool:
        is_profilers_doing = assessment.source == TRACES and assessment.cause == "host" and LOGS in cleared_by
        return is_profilers_doing or (assessment.source == PREFLIGHT and bool(cleared_by))

    return max(
        (assessment for assessment in assessments if not is_overruled(assessment)),
        key=lambda assessment: (
            assessment.is_slow,
            assessment.is_healthy,
            assessment.cause is not None,
            assessment.cost_ns is not None,
            assessment.source == LOGS,
            assessment.share,
        ),
    )


def _describe_slow(assessment: Assessment) -> str:
    rank = assessment.rank
    where, cause = (
        f" on {rank.host}" if rank.host else "",
        f" ({assessment.cause})" if assessment.cause else "",
    )
    return f"{capitalized(rank.name)}{where} is slow{cause}: {assessment.evidence}."


def _reasons(doubtful: list[Assessment], absent: list[int], unread: Sequence[Path]) -> list[str]:
    reasons = [*dict.fromkeys(assessment.doubt for assessment in doubtful if assessment.doubt)]
    if absent:
        reasons.append(f"no step log or trace of {name_ranks(absent)} was given")
    return reasons + [f"{file.name} could not be read" for file in unread[:_MOST_NAMED]]


def _doubts(final: list[Assessment], reasons: list[str]) -> list[str]:
    first = final[0]
    suspect = f"The first suspect is {first.rank.name}, which lags its peers by {first.share:.0%}."
    return [f"Not enough evidence: {'; '.join(reasons)}.", *([suspect] if first.share > 0.05 else [])]


def _entry(assessment: Assessment) -> RankVerdict:
    rank = assessment.rank
    cost_ns = assessment.cost_ns if assessment.is_slow else 0
    return RankVerdict(
        rank=rank.number,
        label=rank.label if rank.is_named else "unnamed",
        host=rank.host,
        path=str(rank.place),
        slow=assessment.is_slow,
        cause=assessment.cause,
        cost_ms_per_step=None if cost_ns is None else round(cost_ns / 1e6, 4),
        excess_share=round(assessment.share, 4),
        pattern=assessment.pattern,
        since_step=assessment.since_step,
        evidence=assessment.evidence or assessment.doubt or f"in step with its peers [{assessment.source}]",
        pid=rank.pid,
    )
