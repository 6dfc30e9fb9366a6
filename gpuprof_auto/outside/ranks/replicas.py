"""Replicas, which never wait for each other. Their step times can be compared, at matched load."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.steps import Steps, medians_by
from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.ranks.assessments import TRACES, Comparison, not_slow, slow
from gpuprof_auto.outside.ranks.lateness import DEVICE_THRESHOLD, FEWEST_STEPS, Lateness, Others, judge
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.traces.columns import Column

_NO_OVERLAP = "its batches differ too much in size from those of the other replicas"


class Replica(NamedTuple):
    ranks: list[JobRank]
    steps: Steps  # of the first
    time_ns: Column


class _Judged(NamedTuple):
    late: Lateness
    rows: Column  # of the steps whose load some other replica had
    excess_ns: Column  # in each of those


def compare_replicas(replicas: list[Replica], source: str) -> Comparison:
    """Within each role. Where replicas share collectives, one's load does not explain its time."""
    independent = (replica for replica in replicas if not replica.ranks[0].shares_collectives)
    roles = group_by(independent, lambda replica: replica.ranks[0].role)
    return Comparison([o for alike in roles if len(alike) > 1 for o in _compare(alike, source).assessments])


def _compare(replicas: list[Replica], source: str) -> Comparison:
    loads = [replica.steps.load_bucket for replica in replicas]
    overall = _judge_at_matched_load(loads, [replica.time_ns for replica in replicas])
    on_device = _judge_at_matched_load(loads, [replica.steps.device_ns.clip(min=0) for replica in replicas])
    in_tail = _judge_at_matched_load(loads, [replica.steps.gpu_after_launch_ns for replica in replicas])
    comparison = Comparison()
    for replica, (late, rows, _), (device, _, device_excess_ns), (tail, _, _) in zip(
        replicas, overall, on_device, in_tail, strict=True
    ):
        first, steps = replica.ranks[0], replica.steps
        # Until the last launch, a log's time on the GPU may be spent waiting for a slow host.
        is_device_time_its_own = source == TRACES or (tail.pattern and 2 * tail.excess_ns > device.excess_ns)
        if (
            device.pattern
            and is_device_time_its_own
            and (not late.pattern or 2 * device.excess_ns > late.excess_ns)
        ):
            what = "its GPU takes longer than the other replicas' at the same load by"
            assessment = slow(first, source, device, "device", steps.number[rows], what)
        elif late.pattern:
            what = "it is slower than the other replicas at the same load by"
            is_on_gpu = 2 * device_excess_ns[late.first :].mean() > late.excess_ns
            cause = None if is_on_gpu or (device.pattern and not is_device_time_its_own) else "host"
            assessment = slow(first, source, late, cause, steps.number[rows], what)
        else:
            assessment = not_slow(first, source, late, None if len(rows) else _NO_OVERLAP)
        if assessment.is_slow and len(replica.ranks) > 1:
            assessment = replace(
                assessment, evidence=f"as one of {len(replica.ranks)} ranks, {assessment.evidence}"
            )
        comparison.assessments += [replace(assessment, rank=rank) for rank in replica.ranks]
    return comparison


def _judge_at_matched_load(loads: list[Column], times_ns: list[Column]) -> list[_Judged]:
    """One that slowed down must lag any like steps of its peers since then: they may have slowed too."""
    judged = _against_usual_times(loads, times_ns)
    if late_steps := [len(rows) - late.first for late, rows, _ in judged if late.pattern == "since"]:
        last = slice(-min(late_steps), None)
        lately = _against_usual_times([load[last] for load in loads], [own[last] for own in times_ns])
        for index, (whole, recent) in enumerate(zip(judged, lately, strict=True)):
            if whole.late.pattern == "since" and len(recent.rows) >= FEWEST_STEPS and not recent.late.pattern:
                judged[index] = whole._replace(late=recent.late)
    return judged


def _against_usual_times(loads: list[Column], times_ns: list[Column]) -> list[_Judged]:
    own = [medians_by(load, time_ns) for load, time_ns in zip(loads, times_ns, strict=True)]
    keys = np.unique(np.concatenate([own_keys for own_keys, _, _ in own]))
    medians_ns = np.full((len(own), len(keys)), np.nan, np.float32)
    for row, (own_keys, own_ns, _) in zip(medians_ns, own, strict=True):
        row[np.searchsorted(keys, own_keys)] = own_ns
    others, judged = Others(medians_ns), []
    for row, load, time_ns in zip(medians_ns, loads, times_ns, strict=True):
        peers_ns = others.median_without(row)[np.searchsorted(keys, load)]
        rows = np.flatnonzero(~np.isnan(peers_ns))
        excess_ns = time_ns[rows] - peers_ns[rows]
        late = judge(excess_ns, peers_ns[rows], DEVICE_THRESHOLD, peers_excess_ns=np.inf)
        judged.append(_Judged(late, rows, excess_ns))
    return judged
