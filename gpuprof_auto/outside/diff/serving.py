"""What steps of equal size cannot show: the throughput, the mix of batches, and the requests' own times."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuprof_auto.outside.diff.matching import (
    FASTER,
    MOST_BLOCKS,
    SLOWER,
    UNCHANGED,
    Samples,
    match_samples,
    noise_of,
    verdict_of,
)
from gpuprof_auto.outside.evidence.activity import Activity
from gpuprof_auto.outside.evidence.steps import DECODE, OTHER, Steps
from gpuprof_auto.outside.requests.lives import FINISHED
from gpuprof_auto.outside.requests.served import ServedRequests, between_tokens_ns, first_token_ns
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ms
from gpuprof_auto.settings.windows import STAGES

_FEWEST_STEPS, _LEAST_WAITING = 16, 0.2  # of the time, for a run to show what the server can do
_FEWEST_REQUESTS = 8
_LIKE_WORK, _LIKE_LOAD, _LIKE_LENGTH = 1.25, 1.1, 1.1  # ratios
_SHORT_CONTEXT = 256  # costs next to nothing


@dataclass(frozen=True)
class Throughput:
    """Of one replica, in generated tokens a second."""

    verdict: str
    old_tokens_per_s: float
    new_tokens_per_s: float
    change: float  # these two are shares of the old time a token
    noise: float
    waited_in: list[str]  # OLD, NEW or both; a run without a queue gives what it can do at least


@dataclass(frozen=True)
class Batches:
    old_mean_size: float | None
    new_mean_size: float | None
    old_share_of_time: float
    new_share_of_time: float


@dataclass(frozen=True)
class RequestTime:
    verdict: str
    matched_requests: int
    old_ms: float
    new_ms: float
    change: float
    noise: float
    at_like_load: bool  # about as many requests were in the server at once


def compare_throughput(old: ServedRequests, new: ServedRequests) -> Throughput | None:
    """None unless requests waited, and both runs had like work."""
    (before, old_waited), (after, new_waited) = _at_capacity(old), _at_capacity(new)
    if before is None or after is None or not (old_waited or new_waited) or not _is_like_work(before, after):
        return None
    old_ns, new_ns = (steps.cycle_ns.sum() / _generated(steps).sum() for steps in (before, after))
    change, noise = float(new_ns / old_ns - 1), float(np.hypot(_noise(before), _noise(after)))
    verdict = verdict_of(change, noise)
    if not {SLOWER: new_waited, FASTER: old_waited, UNCHANGED: old_waited and new_waited}[verdict]:
        return None  # the other may only have had less to do
    waited_in = [name for name, waited in (("OLD", old_waited), ("NEW", new_waited)) if waited]
    rates = (round(float(1e9 / ns), 1) for ns in (old_ns, new_ns))
    return Throughput(verdict, next(rates), next(rates), round(change, 5), round(noise, 5), waited_in)


def compare_batches(old: Sequence[Activity], new: Sequence[Activity]) -> dict[str, Batches]:
    runs = [Steps.join([activity.steps for activity in own]) for own in (old, new)]
    found = {}
    for code, name in enumerate(STAGES):
        stages = [steps[(steps.stage == code) & ~steps.is_filler] for steps in runs]
        if any(stages):
            sizes = [own.batch_size[own.batch_size >= 0] for own in stages]
            means = [round(float(own.mean()), 2) if len(own) else None for own in sizes]
            shares = [
                round(float(own.cycle_ns.sum() / max(steps.cycle_ns.sum(), 1)), 4)
                for own, steps in zip(stages, runs, strict=True)
            ]
            found[name] = Batches(means[0], means[1], shares[0], shares[1])
    return found


def compare_request_times(old: ServedRequests, new: ServedRequests) -> dict[str, RequestTime]:
    found = {}
    if len(old) and len(new):
        for measure in ("ttft", "tpot"):
            times = match_samples(_samples(old, measure), _samples(new, measure))
            if times and times.matched >= _FEWEST_REQUESTS:
                found[measure] = RequestTime(
                    verdict=verdict_of(times.change, times.noise),
                    matched_requests=times.matched,
                    old_ms=as_ms(times.old_ns),
                    new_ms=as_ms(times.new_ns),
                    change=round(times.change, 5),
                    noise=round(times.noise, 5),
                    at_like_load=_is_within(_in_server(old), _in_server(new), _LIKE_LOAD),
                )
    return found


def _at_capacity(served: ServedRequests) -> tuple[Steps | None, bool]:
    """The steps during which requests waited, or else all, and which of the two."""
    replicas = [replica for replica in served.replicas.values() if replica.rank]
    if not replicas:
        return None, False
    steps = Steps.join([replica.steps for replica in replicas])
    is_used = np.concatenate([replica.steps.is_undisturbed for replica in replicas]) & (steps.stage != OTHER)
    waited = steps[is_used & np.concatenate([replica.has_queue for replica in replicas])]
    has_waited = (
        len(waited) >= _FEWEST_STEPS and waited.cycle_ns.sum() >= _LEAST_WAITING * steps.cycle_ns.sum()
    )
    chosen = waited if has_waited else steps[is_used]
    return chosen if len(chosen) >= _FEWEST_STEPS and (chosen.batch_size > 0).all() else None, bool(
        has_waited
    )


def _generated(steps: Steps) -> Column:
    return np.where(steps.stage == DECODE, steps.useful_tokens, steps.batch_size).clip(min=1)


def _is_like_work(old: Steps, new: Steps) -> bool:
    """As many prompt tokens for each generated one, and as long contexts."""

    def work(steps: Steps) -> tuple[float, float]:
        fed = np.where(steps.stage == DECODE, _generated(steps), steps.tokens.clip(min=1)).sum()
        context = steps.context.clip(min=0).sum() / steps.batch_size.sum()
        return float(fed / _generated(steps).sum()), float(context + _SHORT_CONTEXT)

    return all(_is_within(*pair, _LIKE_WORK) for pair in zip(work(old), work(new), strict=True))


def _noise(steps: Steps) -> float:
    blocks = zip(
        *(np.array_split(column, MOST_BLOCKS) for column in (steps.cycle_ns, _generated(steps))), strict=True
    )
    return noise_of([np.log(max(time_ns.sum(), 1) / tokens.sum()) for time_ns, tokens in blocks])


def _samples(served: ServedRequests, measure: str) -> Samples:
    lives = served.lives
    times_ns = first_token_ns(lives) if measure == "ttft" else between_tokens_ns(lives)
    rows = np.flatnonzero((times_ns > 0) & (lives.finish == FINISHED) & (lives.prompt_tokens > 0))
    rows = rows[np.argsort(lives.arrived_ns[rows], kind="stable")]
    other = (
        lives.prompt_tokens - lives.cached_tokens.clip(min=0) if measure == "ttft" else lives.output_tokens
    )
    prompt, other = (
        (np.log(own[rows].clip(min=1)) / np.log(_LIKE_LENGTH)).astype(int)
        for own in (lives.prompt_tokens, other)
    )
    return Samples(prompt * 1024 + other, times_ns[rows])


def _in_server(served: ServedRequests) -> float:
    """The requests that one finds there halfway through its life, on average."""
    lives = served.lives
    middle_ns = lives.arrived_ns + lives.total_ns // 2
    arrived, ended = (
        np.searchsorted(np.sort(ns), middle_ns, "right") for ns in (lives.arrived_ns, lives.end_ns)
    )
    return max(float((arrived - ended).mean()), 1)


def _is_within(one: float, other: float, ratio: float) -> bool:
    return max(one, other) <= ratio * min(one, other)
