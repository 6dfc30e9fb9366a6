"""One process of a trace as evidence."""

import re
from collections.abc import Callable

import numpy as np

from gpuprof_auto.outside.evidence.activity import GpuTime, Traced
from gpuprof_auto.outside.evidence.intervals import Cover, Nesting
from gpuprof_auto.outside.evidence.kernels import Kernels
from gpuprof_auto.outside.evidence.kinds import kind_of_layer
from gpuprof_auto.outside.evidence.labels import Labelled, find_steps, is_step_label, stage_of_capture
from gpuprof_auto.outside.evidence.losses import find_losses
from gpuprof_auto.outside.evidence.members import Member
from gpuprof_auto.outside.evidence.processes import Process
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.spans import Intervals, SpansOfSteps
from gpuprof_auto.outside.evidence.steps import PREFILL, UNKNOWN, Breakdown, Steps, gaps_between
from gpuprof_auto.outside.evidence.streams import blocking_calls, without_early_starts
from gpuprof_auto.outside.traces.collectives import find_collectives, is_collective
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, map_rows
from gpuprof_auto.outside.traces.model import (
    ANNOTATION,
    DRIVER,
    OPERATOR,
    RUNTIME,
    Events,
    Trace,
    replays_graph,
)

_PIECE = "Trace"  # the category of the slice that torch draws over all that it recorded
_FEW_LAUNCHES = 0.01
_YEAR_2001_NS = 10**18  # an earlier time counts from boot
_SERIAL_NUMBERS = re.compile(r", (seq|op_id|sizes) = .*")  # that torch's emit_nvtx adds to each name


def read_traced(
    trace: Trace,
    process: Process,
    member: Member,
    capture: str,
    numbers: list[int],
    layer_heads: set[str],
) -> Traced:
    """`numbers` are those of its steps, if known. `layer_heads` are what the paths of layers begin with."""
    return _Reader(trace, process, capture).read(member, numbers, layer_heads)


class _Reader:
    def __init__(self, trace: Trace, process: Process, capture: str) -> None:
        self._trace, self._process, self._capture, self._names = trace, process, capture, trace.names.all
        self._annotations = self._on_host(ANNOTATION)
        calls = self._on_host(RUNTIME, DRIVER)
        self._replays = calls[self._is_named(calls, replays_graph)]
        self._syncs = trace.events[blocking_calls(trace, process)]
        self._work = without_early_starts(trace, trace.events[process.work])
        self._launch_ns = np.where(
            process.call == NOT_FOUND, self._work.start_ns, trace.events.start_ns[process.call]
        )
        is_collective = find_collectives(trace)
        self._communicates = is_collective[process.work]
        is_on_host = is_collective & process.on_host & trace.slices_of(ANNOTATION, OPERATOR)
        self._host_collectives = trace.events[is_on_host]
        first_ns, last_ns = trace.time_range_ns()
        pieces = trace.events[trace.slices_of(_PIECE)]
        self._piece_start_ns = np.r_[first_ns, np.unique(pieces.start_ns)[1:]]
        self._last_ns = last_ns
        labelled = find_steps(self._annotations, self._names, stage_of_capture(capture))
        self._has_steps = labelled is not None
        self._labelled = labelled or self._pieces_as_steps()
        self._step_of_work = self._step_at(self._launch_ns)
        self._losses = find_losses(trace, process, labelled)
        self._lacks_kernels = self._steps_that_lack_kernels()

    def read(self, member: Member, numbers: list[int], layer_heads: set[str]) -> Traced:
        busy_ns, exposed_ns, compute_ns, communication_ns = self._gpu_time()
        steps = self._steps(numbers, busy_ns)
        idle, step_of_idle = self._idle(steps)
        idle_ns = self._by_step(step_of_idle, idle.end_ns - idle.start_ns)
        is_layer = self._is_named(self._annotations, lambda name: name.partition(".")[0] in layer_heads)
        spans = self._spans(self._annotations[~is_layer], steps)
        zero_ns, kernels = self._trace.base_ns, self._kernels_in_time()
        return Traced(
            member=member,
            steps=steps,
            spans=spans.share_out(),
            roles=Roles.of({}),
            has_spans=np.ones(len(steps), bool),
            zero_unix_ns=zero_ns if zero_ns + self._last_ns > _YEAR_2001_NS else None,
            capture=self._capture,
            has_steps=self._has_steps,
            work=self._kernels() if len(self._work) else self._operators(),
            gpu=GpuTime(busy_ns, compute_ns, communication_ns, exposed_ns, idle_ns)
            if len(self._work)
            else None,
            idle=spans.share_out(idle.within),
            layers=self._layers(self._annotations[is_layer]),
            kernels=kernels,
            collectives=kernels.totals_at(kernels.named(is_collective)),
            losses=self._losses,
            lacks_kernels=self._lacks_kernels,
        )

    def _steps_that_lack_kernels(self) -> Column:
        """A whole piece is not given up for a few launches."""
        launches, lost, lost_replays, unfinished = self._losses
        if not self._has_steps and not lost_replays and len(lost) <= _FEW_LAUNCHES * launches:
            return np.zeros(len(self._labelled.stage), bool)
        launch_ns = np.r_[lost.start_ns, unfinished.start_ns]
        return self._by_step(self._step_at(launch_ns), np.ones(len(launch_ns))) > 0

    def _pieces_as_steps(self) -> Labelled:
        start_ns, stage = self._piece_start_ns, stage_of_capture(self._capture)
        unknown = np.full(len(start_ns), UNKNOWN)
        end_ns = np.r_[start_ns[1:], self._last_ns]
        on_host = self._on_host(ANNOTATION, OPERATOR, RUNTIME, DRIVER)
        busiest = np.full(len(start_ns), np.bincount(on_host.track, minlength=1).argmax())
        return Labelled(start_ns, end_ns, busiest, np.full(len(start_ns), stage), unknown, unknown, unknown)

    def _steps(self, numbers: list[int], busy_ns: Column) -> Steps:
        start_ns, end_ns, _, stage, batch_size, tokens, context = self._labelled
        # A trace does not say when the engine was idle, but only a prefill can follow that.
        follows_idle = (np.diff(self._piece_at(start_ns), prepend=-1) != 0) | (stage == PREFILL)
        return Steps.of(
            number=np.array(numbers if len(numbers) == len(stage) else range(1, len(stage) + 1)),
            stage=stage,
            batch_size=batch_size,
            tokens=tokens,
            context=context,
            start_ns=start_ns,
            end_ns=end_ns,
            gap_ns=gaps_between(start_ns, end_ns, follows_idle),
            follows_idle=follows_idle,
            device_ns=np.where(self._lacks_kernels | (len(self._work) == 0), UNKNOWN, busy_ns),
            graph_replays=self._by_step(self._step_at(self._replays.start_ns), np.ones(len(self._replays))),
            is_captured=np.zeros(len(stage), bool),
        )

    def _gpu_time(self) -> tuple[Column, Column, Column, Column]:
        """Busy, exposed, compute and communication, by step."""

        def covered(rows: Column) -> Column:
            work, step = self._work[rows], self._step_of_work[rows]
            order = np.argsort(work.start_ns, kind="stable")
            start_ns, end_ns = work.start_ns[order], work.end_ns[order]
            reached_ns = np.r_[start_ns[:1], np.maximum.accumulate(end_ns)[:-1]]
            return self._by_step(step[order], (end_ns - np.maximum(start_ns, reached_ns)).clip(min=0))

        busy_ns, compute_ns = covered(np.arange(len(self._work))), covered(~self._communicates)
        return busy_ns, (busy_ns - compute_ns).clip(min=0), compute_ns, covered(self._communicates)

    def _idle(self, steps: Steps) -> tuple[Cover, Column]:
        """A gap belongs to the step whose work ends it. The engine's own idling is left out."""
        order = np.argsort(self._work.start_ns, kind="stable")
        work, before, step = self._work[order], self._step_of_work[order][:-1], self._step_of_work[order][1:]
        start_ns, end_ns = np.maximum.accumulate(work.end_ns)[:-1], work.start_ns[1:]
        start_ns = np.where(steps.follows_idle[step], np.maximum(start_ns, steps.start_ns[step]), start_ns)
        if not self._has_steps:
            start_ns = np.where(np.diff(self._piece_at(work.start_ns)), end_ns, start_ns)
        lacking = np.r_[0, np.cumsum(self._lacks_kernels)]
        may_be_filled = lacking[step + 1] > lacking[np.minimum(before, step).clip(min=0)]  # by lost kernels
        is_gap = (end_ns > start_ns) & (step != NOT_FOUND) & ~may_be_filled
        idle = Cover(start_ns[is_gap], end_ns[is_gap])
        return idle, step[is_gap][np.searchsorted(start_ns[is_gap], idle.start_ns)]

    def _spans(self, annotations: Events, steps: Steps) -> SpansOfSteps:
        """Calls that wait for the GPU count as spans, so that their time is not put down to the host."""
        is_span = self._is_named(
            annotations, lambda name: not is_step_label(name) and not is_collective(name)
        )
        parts = annotations[is_span], self._syncs
        columns = (
            np.concatenate([getattr(p, c) for p in parts]) for c in ("name", "start_ns", "end_ns", "track")
        )
        names = [_SERIAL_NUMBERS.sub("", name) for name in self._names]
        return SpansOfSteps(names, Roles.of({}), Intervals(*columns), steps, self._labelled.track)

    def _kernels(self) -> Breakdown:
        return Breakdown.of(self._names, self._work.name, self._step_of_work, self._work.duration_ns)

    def _operators(self) -> Breakdown:
        is_wanted = self._trace.slices_of(OPERATOR) | find_collectives(self._trace)
        operators = self._trace.events[is_wanted & self._process.on_host]
        own_ns = Nesting(operators.start_ns, operators.end_ns, operators.track).own(operators.duration_ns)
        return Breakdown.of(self._names, operators.name, self._step_at(operators.start_ns), own_ns)

    def _layers(self, layers: Events) -> Breakdown:
        """With all that lies inside each."""
        time_ns = layers.duration_ns
        if len(self._work) and len(layers):
            order = np.argsort(self._launch_ns)
            total_ns = np.r_[0, np.cumsum(self._work.duration_ns[order])]
            first, end = (
                np.searchsorted(self._launch_ns[order], t) for t in (layers.start_ns, layers.end_ns)
            )
            time_ns = total_ns[end] - total_ns[first]
        used, name = np.unique(layers.name, return_inverse=True)
        kinds = [kind_of_layer(self._names[code]) for code in used]
        return Breakdown.of(kinds, name, self._step_at(layers.start_ns), time_ns)

    def _kernels_in_time(self) -> Kernels:
        work, on_host = self._work, self._host_collectives
        is_replayed = self._is_named(self._trace.events[self._process.call], replays_graph)
        start_ns, end_ns = np.r_[work.start_ns, on_host.start_ns], np.r_[work.end_ns, on_host.end_ns]
        launch_ns = np.r_[np.where(is_replayed, work.start_ns, self._launch_ns), on_host.start_ns]
        used, name = np.unique(np.r_[work.name, on_host.name], return_inverse=True)
        return Kernels(
            names=[self._names[code] for code in used],
            name=name.astype(np.int32),
            step=np.r_[self._step_of_work, self._step_at(on_host.start_ns)].astype(np.int32),
            piece=self._piece_at(start_ns).astype(np.int32),
            start_ns=start_ns,
            end_ns=end_ns,
            launch_ns=launch_ns,
            syncs=np.asarray(np.searchsorted(np.sort(self._syncs.end_ns), launch_ns), np.int32),
            on_gpu=np.arange(len(name)) < len(work),
        )[np.argsort(end_ns, kind="stable")]

    def _step_at(self, time_ns: Column) -> Column:
        """What follows a step's label, such as sampling, is still that step's."""
        return np.asarray(np.searchsorted(self._labelled.start_ns, time_ns, "right") - 1)

    def _piece_at(self, time_ns: Column) -> Column:
        return np.asarray(np.searchsorted(self._piece_start_ns, time_ns, "right"))

    def _by_step(self, step: Column, amount: Column) -> Column:
        return np.bincount(step + 1, amount, len(self._labelled.stage) + 1)[1:].astype(np.int64)

    def _on_host(self, *categories: str) -> Events:
        return self._trace.events[self._trace.slices_of(*categories) & self._process.on_host]

    def _is_named(self, events: Events, test: Callable[[str], object]) -> Column:
        return map_rows(lambda code: bool(test(self._names[code])), events.name).astype(bool)
