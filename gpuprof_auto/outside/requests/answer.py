"""The answer of `gpuprof requests`, as it is printed."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np

from gpuprof_auto.outside.advice import with_commands
from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.period import WHOLE_RUN
from gpuprof_auto.outside.requests import parts
from gpuprof_auto.outside.requests.lives import ABORTED, FINISHES, UNFINISHED
from gpuprof_auto.outside.requests.reasons import explain
from gpuprof_auto.outside.requests.served import ServedRequests, between_tokens_ns, first_token_ns
from gpuprof_auto.outside.requests.tails import Tail, tails_of
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ms, as_time, in_time


@dataclass(frozen=True)
class Percentiles:
    p50: float | None
    p99: float | None

    @classmethod
    def of(cls, times_ns: Column) -> "Percentiles":
        known_ns = times_ns[~np.isnan(times_ns)]
        return cls(*map(as_ms, np.percentile(known_ns, [50, 99]))) if len(known_ns) else cls(None, None)


@dataclass(frozen=True)
class Request:
    id: str
    arrived: str
    rank: int | None  # the first of those that served it
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    ttft_ms: float | None
    tpot_ms: float | None
    total_ms: float
    finish: str
    preemptions: int
    cause: str
    reason: str | None
    behind: list[str]
    parts_ms: dict[str, float]
    sentence: str
    next_step: str | None


@dataclass(frozen=True)
class Requests:
    count: int
    aborted: int
    unfinished: int
    ttft_ms: Percentiles
    tpot_ms: Percentiles
    tails: list[Tail]
    requests: list[Request]
    notes: list[str]
    schema: int = 1


def describe_requests(
    served: ServedRequests, sources: Sources, most: int, among: Column | None = None
) -> Requests:
    lives = served.lives
    slowest = describe_slowest(served, np.arange(len(lives)) if among is None else among, most)
    return Requests(
        count=len(lives),
        aborted=int((lives.finish == ABORTED).sum()),
        unfinished=int((lives.finish == UNFINISHED).sum()),
        ttft_ms=Percentiles.of(first_token_ns(lives)),
        tpot_ms=Percentiles.of(between_tokens_ns(lives)),
        tails=with_commands(tails_of(served), sources),
        requests=with_commands(slowest, sources),
        notes=_notes(served, sources),
    )


def describe_slowest(served: ServedRequests, among: Column, most: int) -> list[Request]:
    rows = among[np.argsort(-served.lives.total_ns[among], kind="stable")[:most]]
    return [
        _describe(served, row, name) for row, name in zip(rows.tolist(), served.ids_of(rows), strict=True)
    ]


def _describe(served: ServedRequests, row: int, request_id: str) -> Request:
    rows = np.array([row])
    life, part = served.lives[rows], int(served.cause[row])
    why = explain(served, rows, part, life.left_ns, names_others=True)
    rank = served.replicas[int(life.scheduler[0])].rank
    (first_ns,), (between_ns,) = first_token_ns(life), between_tokens_ns(life)
    prompt, cached, output = (
        int(count[0]) if count[0] >= 0 else None
        for count in (life.prompt_tokens, life.cached_tokens, life.output_tokens)
    )
    return Request(
        id=request_id,
        arrived=as_time(int(life.arrived_ns[0])),
        rank=rank.number if rank else None,
        prompt_tokens=prompt,
        cached_tokens=cached,
        output_tokens=output,
        ttft_ms=None if np.isnan(first_ns) else as_ms(first_ns),
        tpot_ms=None if np.isnan(between_ns) else as_ms(between_ns),
        total_ms=as_ms(life.total_ns[0]),
        finish=FINISHES[life.finish[0]],
        preemptions=int((served.preemptions.request == row).sum()),
        cause=parts.PARTS[part],
        reason=why.reason,
        behind=list(why.behind),
        parts_ms=dict(zip(parts.PARTS, map(as_ms, served.parts_ns[:, row]), strict=True)),
        sentence=_sentence(served, row, first_ns, why.phrase),
        next_step=why.next_step if served.excess_ns[row] else None,
    )


def _sentence(served: ServedRequests, row: int, first_ns: float, phrase: str) -> str:
    part, finish = served.cause[row], served.lives.finish[row]
    total_ns, part_ns, early_ns = (
        served.parts_ns[:, row].sum(),
        served.parts_ns[part, row],
        served.first_parts_ns[part, row],
    )
    whole = f"{in_time(total_ns)} " + {ABORTED: "until it was aborted", UNFINISHED: "and unfinished"}.get(
        finish, "in all"
    )
    if not served.excess_ns[row]:
        is_known = served.replicas[int(served.lives.scheduler[row])].rank is not None
        return f"{whole}, about what a request of its size takes alone." if is_known else f"{whole}."
    if 2 * early_ns > part_ns and not np.isnan(first_ns):
        return f"{in_time(first_ns)} to the first token, {in_time(early_ns)} of it {phrase}."
    if part == parts.OTHER_PREFILLS and not np.isnan(first_ns):
        share = (part_ns - early_ns) / max(total_ns - first_ns, 1)
        return f"{whole}, with {share:.0%} of its decode, {in_time(part_ns - early_ns)}, spent {phrase}."
    alone = (
        f" Alone, that takes {in_time(part_ns - served.excess_ns[row])}."
        if part in (parts.PREFILL, parts.DECODE)
        else ""
    )
    return f"{whole}, {in_time(part_ns)} of it {phrase}.{alone}"


def _notes(served: ServedRequests, sources: Sources) -> list[str]:
    notes = []
    if served.since_ns > sources.period.since_ns:
        since = datetime.fromisoformat(as_time(served.since_ns))
        notes.append(
            f"a step log is full, so requests before {since:%F %T} are lost; --step-log-size keeps more"
        )
    if any(replica.rank is None for index, replica in served.replicas.items() if index >= 0):
        notes.append(
            "the steps of some requests are not in these runs, so their stalls and waits for other prefills"
            " are unknown; if they ran on another node, add its folder"
        )
    return notes if len(served) else [*notes, why_no_requests(served, sources)]


def why_no_requests(served: ServedRequests, sources: Sources) -> str:
    manifests = [run.manifest for run in sources.runs]
    if not manifests:
        return "traces have no record of requests: give a run directory that gpuprof-run made"
    if all(manifest.format_version < 2 for manifest in manifests):
        return "this run has no record of requests, since the gpuprof that made it kept none: run it again"
    settings = [manifest.recorded_settings() for manifest in manifests]
    if not all(own.requests and own.step_log for own in settings):
        return "this run has no record of requests: run it again without --no-requests and --no-step-log"
    if sources.period != WHOLE_RUN:
        return "the step logs have no request that arrived in that period"
    if served.logs:
        return "these runs have no record of requests from a scheduler: add the folder of its node"
    return (
        "this run has no record of requests: none has come yet, or its engine's probe table does not"
        " follow them."
        " Those of SGLang, vLLM and Transformers do"
    )
