"""--fail-above: it fails on a clear regression, and passes only where the runs rule one out."""

import math
from collections.abc import Iterator

from gpuprof_auto.outside.diff.matching import SLOWER
from gpuprof_auto.outside.diff.results import Diff, Gate, StageChange
from gpuprof_auto.outside.words import counted

PASSED, FAILED, UNDECIDED = "passed", "failed", "not_enough_evidence"
MEASURES = {"ttft": "the time to the first token", "tpot": "the time between tokens"}

_LEAST_STAGE = 0.1  # of either run's time; a smaller stage can fail the gate, but need not pass it
_LEAST_MATCHED = 0.5
_MOST_TIMES = 100


def judge(diff: Diff, limit: float) -> Gate:
    if regressions := list(_regressions(diff, limit)):
        return Gate(limit, FAILED, regressions)
    doubts = list(_doubts(diff, limit))
    return Gate(limit, UNDECIDED if doubts else PASSED, doubts)


def _regressions(diff: Diff, limit: float) -> Iterator[str]:
    for name, stage in diff.stages.items():
        if stage.verdict == SLOWER and stage.change > limit:
            yield f"{name} is {stage.change:.1%} slower"
        elif stage.mean_change > max(limit, stage.mean_noise + stage.noise):
            yield f"{name} is {stage.mean_change:.1%} slower with its stalls, which gpuprof report lists"
    if (rate := diff.throughput) and rate.verdict == SLOWER and rate.change > limit:
        yield f"the throughput fell by {1 - 1 / (1 + rate.change):.1%}"
    for measure, time in diff.request_times.items():
        if time.verdict == SLOWER and time.change > limit and time.at_like_load:
            yield f"{MEASURES[measure]} is {time.change:.1%} longer"


def _doubts(diff: Diff, limit: float) -> Iterator[str]:
    if not diff.stages:
        yield "no stage could be compared: run both with the same requests"
    if diff.stages:
        for name, batches in diff.batches.items():
            if max(batches.old_share_of_time, batches.new_share_of_time) >= _LEAST_STAGE:
                yield from _doubts_of_stage(name, diff.stages.get(name), limit)
    for measure, time in diff.request_times.items():
        if time.verdict == SLOWER and time.change > limit:
            yield (
                f"{MEASURES[measure]} is {time.change:.1%} longer, but under another load: run both with as"
                " many clients"
            )


def _doubts_of_stage(name: str, stage: StageChange | None, limit: float) -> Iterator[str]:
    if stage is None:
        yield f"too few {name} steps match: run both with the same requests, and at least 8 times as many"
    elif stage.matched_share < _LEAST_MATCHED:
        yield (
            f"the matched {name} steps stand for only {stage.matched_share:.0%} of the runs: give both"
            " the same"
            " requests and limits, and then run them until every batch size and context recurs"
        )
    elif stage.change + stage.noise > limit:
        yield f"{name} may be up to {stage.change + stage.noise:.1%} slower: {_how_much_more(stage, limit)}"
    elif stage.mean_change > limit:
        yield (
            f"{name} is {stage.mean_change:.1%} slower with its stalls, which may be chance: run both 4"
            " times as long"
        )


def _how_much_more(stage: StageChange, limit: float) -> str:
    """Noise falls with the root of the length, until it settles the matter one way or the other."""
    room = limit - stage.change if stage.change < limit else stage.change
    times = math.ceil(min(stage.noise / max(room, 1e-9), _MOST_TIMES) ** 2)
    if times > _MOST_TIMES:
        return (
            f"that would take over {_MOST_TIMES} times as many steps, so use a quieter machine or a wider"
            " limit"
        )
    times = max(times, 2)
    return (
        f"run both about {times} times as long, for {counted(times * stage.matched_steps, 'matched step')}."
        " If the noise does not fall, the machine's speed varies"
    )
