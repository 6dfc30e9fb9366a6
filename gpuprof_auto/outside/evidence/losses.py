"""Kernels that were launched and are not in the trace. Tracers drop them without a word."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.intervals import IntervalSet
from gpuprof_auto.outside.evidence.labels import StepLabels, steps_of
from gpuprof_auto.outside.evidence.process_events import ProcessEvents, split_by_process
from gpuprof_auto.outside.evidence.steps import OTHER
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, look_up
from gpuprof_auto.outside.traces.model import (
    DRIVER,
    NO_LINK,
    RUNTIME,
    Events,
    Trace,
    replays_graph,
)

_LAUNCH = re.compile(r"Launch\w*Kernel|GraphLaunch")
_LEAST_KEPT = 0.9  # of the fullest replay of its kind; variants of one graph differ a little
_FEW_LAUNCHES = 0.01
_LEAST_OF_USUAL = 0.25  # a step's kernels; an eager step may have twice those of a graph
_MOST_EMPTY = 0.25  # of a replay's time; real ones have under 0.03
_LONGEST_PAUSE_NS = 10_000  # between two kernels of a replay, on average
_LATEST_START_NS = 100_000  # of a kernel, after its launch, on a free GPU


class Losses(NamedTuple):
    launches: int
    lost: Events  # calls whose kernels are missing, all or some
    lost_replays: int
    unfinished: Events  # calls whose kernels may not have ended when the trace did


def find_losses(trace: Trace, process: ProcessEvents, steps: StepLabels | None) -> Losses:
    is_call = trace.slices_of(RUNTIME, DRIVER) & process.on_host
    calls = trace.events[is_call & trace.named(_LAUNCH.search) & (trace.events.link != NO_LINK)]
    calls = calls[~_builds_graph(trace, is_call, calls)]
    calls, work = calls[np.argsort(calls.start_ns, kind="stable")], trace.events[process.work]
    by_link = np.argsort(calls.link)
    call_of_work = look_up(calls.link[by_link], work.link, by_link)
    # A runtime call and the driver's call inside it have one link.
    first_of_link = look_up(calls.link[by_link], calls.link, by_link)
    kernels = np.bincount(call_of_work + 1, minlength=len(calls) + 1)[1:][first_of_link]
    is_replay = trace.names.where(replays_graph)[calls.name]
    is_short = (kernels == 0) | is_replay & _has_holes(calls, work, call_of_work, kernels)
    if steps and is_replay.any():
        is_short[is_replay] |= _has_fewer_than_its_like(calls[is_replay], kernels[is_replay], steps)
    if _count_unlinked(process, work) >= is_short.sum():  # it is the links that were lost
        is_short[:] = False
    is_unfinished = is_short & _may_outlast(trace, calls, work, kernels)
    is_doubtful = np.isin(calls.link, trace.doubtful_links)  # counted among the trace's repairs
    is_lost = is_short & ~is_unfinished & ~is_doubtful
    return Losses(len(calls), calls[is_lost], int((is_lost & is_replay).sum()), calls[is_unfinished])


def steps_that_lack_kernels(
    trace: Trace,
    process: ProcessEvents,
    losses: Losses,
    steps: StepLabels,
    are_marked: bool,
    step_of_work: Column,
) -> Column:
    """A piece that marks no steps is not given up for a few launches."""

    def count_by_step(launch_ns: Column) -> Column:
        return np.bincount(
            np.searchsorted(steps.start_ns, launch_ns, "right"), minlength=len(steps.stage) + 1
        )[1:]

    calls = trace.events[trace.slices_of(RUNTIME, DRIVER) & process.on_host]
    doubtful_ns = calls.start_ns[np.isin(calls.link, trace.doubtful_links) & (calls.link != NO_LINK)]
    lacks = count_by_step(np.r_[losses.lost.start_ns, losses.unfinished.start_ns, doubtful_ns]) > 0
    if not are_marked:
        is_little = len(losses.lost) + len(doubtful_ns) <= _FEW_LAUNCHES * losses.launches
        return lacks & (bool(losses.lost_replays) or not is_little)
    if not len(step_of_work):
        return lacks
    # A tracer whose buffer is full loses the launches too.
    kernels = np.bincount(step_of_work + 1, minlength=len(steps.stage) + 1)[1:]
    for stage in set(steps.stage.tolist()) - {OTHER}:
        alike = steps.stage == stage
        lacks |= alike & (kernels < _LEAST_OF_USUAL * np.quantile(kernels[alike], 0.75, method="higher"))
    wall_ns = steps.end_ns - steps.start_ns
    is_stub = (steps.stage == OTHER) & (2 * wall_ns < np.median(wall_ns))  # as torch's last step is
    return np.asarray(lacks | ((kernels == 0) & (steps.batch_size != 0) & ~is_stub))


def check_launches(trace: Trace) -> list[Losses]:
    """For each process."""
    return [find_losses(trace, process, steps_of(trace, process)) for process in split_by_process(trace)]


def describe_losses(losses: Sequence[Losses]) -> str | None:
    lost, replays = sum(len(one.lost) for one in losses), sum(one.lost_replays for one in losses)
    if not lost:
        return None
    words = f"the tracer lost kernels of {lost:,} of its {sum(one.launches for one in losses):,} launches"
    if replays:
        words += f" (graph replays: {replays:,}; ROCm before 7.2.2 does that, so upgrade or turn graphs off)"
    return words


def _builds_graph(trace: Trace, is_call: Column, calls: Events) -> Column:
    """While a graph is captured, a launch only adds a node. The trace may have begun inside a capture."""
    begins, ends = (
        np.sort(trace.events.start_ns[is_call & trace.named(re.compile(f"Stream{word}Capture").search)])
        for word in ("Begin", "End")
    )
    was_open = len(ends) > 0 and not (begins < ends[0]).any()
    return np.searchsorted(begins, calls.start_ns) + was_open > np.searchsorted(ends, calls.start_ns)


def _count_unlinked(process: ProcessEvents, work: Events) -> int:
    """Work without a launch, but for that which was launched before the trace began."""
    is_linked = process.call != NOT_FOUND
    first_ns = work.start_ns[is_linked].min() if is_linked.any() else 0
    return int((work.start_ns[~is_linked] >= first_ns).sum())


def _has_holes(calls: Events, work: Events, call_of_work: Column, kernels: Column) -> Column:
    """Once a graph is launched, nothing keeps its kernels apart but other work."""
    first_ns, last_ns = np.full(len(calls), np.iinfo(np.int64).max), calls.end_ns
    is_linked = call_of_work != NOT_FOUND
    np.minimum.at(first_ns, call_of_work[is_linked], work.start_ns[is_linked])
    np.maximum.at(last_ns, call_of_work[is_linked], work.end_ns[is_linked])
    first_ns = first_ns.clip(calls.end_ns, last_ns)
    empty_ns = last_ns - first_ns - IntervalSet(work.start_ns, work.end_ns).within(first_ns, last_ns)
    return np.asarray(empty_ns > np.maximum(_MOST_EMPTY * (last_ns - first_ns), _LONGEST_PAUSE_NS * kernels))


def _has_fewer_than_its_like(replays: Events, kernels: Column, steps: StepLabels) -> Column:
    """Steps of one stage and size that replay as many graphs replay the same ones."""
    step = np.searchsorted(steps.start_ns, replays.start_ns, "right") - 1
    first, end = np.searchsorted(step, step), np.searchsorted(step, step, "right")
    keys = (
        steps.stage[step],
        steps.batch_size[step],
        steps.tokens[step],
        end - first,
        np.arange(len(step)) - first,
    )
    kind = np.unique(keys, axis=1, return_inverse=True)[1].ravel()
    most = np.zeros(len(kind), np.int64)
    np.maximum.at(most, kind, kernels)
    return np.asarray((step >= 0) & (steps.batch_size[step] > 0) & (kernels < _LEAST_KEPT * most[kind]))


def _may_outlast(trace: Trace, calls: Events, work: Events, kernels: Column) -> Column:
    """The last launches, if the trace ends too soon for one more kernel to have been recorded."""
    last_recorded = np.flatnonzero(kernels).max(initial=0)
    free_ns = max(work.end_ns.max(initial=0), calls.end_ns[last_recorded:][:2].max(initial=0))
    due_ns = free_ns + _LATEST_START_NS + work.duration_ns.max(initial=0)
    ends_too_soon = kernels.any() and trace.time_range_ns()[1] <= due_ns
    return np.asarray(ends_too_soon & (np.arange(len(calls)) >= last_recorded))
