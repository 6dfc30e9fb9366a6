"""One process of a trace as evidence."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.activity import GpuTime, TraceActivity
from gpuprof_auto.outside.evidence.callers import find_operators
from gpuprof_auto.outside.evidence.gpu_streams import blocking_calls, without_early_starts
from gpuprof_auto.outside.evidence.idle import end_of_earlier_work_ns, is_frame_of_program, share_out_idle
from gpuprof_auto.outside.evidence.intervals import IntervalSet, Nesting
from gpuprof_auto.outside.evidence.kernels import Kernels
from gpuprof_auto.outside.evidence.kinds import kind_of_layer, kind_of_work
from gpuprof_auto.outside.evidence.labels import StepLabels, find_steps, is_step_label, stage_of_capture
from gpuprof_auto.outside.evidence.losses import find_losses, steps_that_lack_kernels
from gpuprof_auto.outside.evidence.named_work import Launched, NamedWork, name_work
from gpuprof_auto.outside.evidence.process_events import ProcessEvents
from gpuprof_auto.outside.evidence.roles import Roles
from gpuprof_auto.outside.evidence.spans import BETWEEN_STEPS, IN_STEP, Intervals, SpansOfSteps
from gpuprof_auto.outside.evidence.steps import OTHER, PREFILL, UNKNOWN, Breakdown, Steps, gaps_between
from gpuprof_auto.outside.graphs.library import GraphLibrary
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.traces.collectives import find_collectives, is_collective
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Column, map_rows
from gpuprof_auto.outside.traces.model import (
    ANNOTATION,
    DRIVER,
    OPERATOR,
    PYTHON_FRAME,
    RUNTIME,
    Events,
    Trace,
    replays_graph,
)

_PIECE = "Trace"  # the category of the slice that torch draws over all that it recorded
_YEAR_2001_NS = 10**18  # an earlier time counts from boot
_SERIAL_NUMBERS = re.compile(r", (seq|op_id|sizes) = .*")  # that torch's emit_nvtx adds to each name
_LEAST_IDLE_FOR_FRAMES = 0.02  # there are far more of them than of anything else


class TraceContext(NamedTuple):
    """What is known of a trace from elsewhere."""

    file: Path
    capture: str
    step_numbers: list[int]
    layer_heads: set[str]  # what the paths of layers begin with
    graphs: GraphLibrary


def read_traced(trace: Trace, process: ProcessEvents, rank: JobRank, known: TraceContext) -> TraceActivity:
    return _Reader(trace, process, known).read(rank)


class _Reader:
    def __init__(self, trace: Trace, process: ProcessEvents, known: TraceContext) -> None:
        self._trace, self._process, self._known, self._names = trace, process, known, trace.names.all
        annotations = self._on_host(ANNOTATION)
        is_layer = self._is_named(annotations, lambda name: name.partition(".")[0] in known.layer_heads)
        is_span = self._is_named(
            annotations, lambda name: not is_step_label(name) and not is_collective(name)
        )
        self._layer_spans, self._own_spans = annotations[is_layer], annotations[is_span & ~is_layer]
        calls = self._on_host(RUNTIME, DRIVER)
        self._replays = calls[self._is_named(calls, replays_graph)]
        self._syncs = trace.events[blocking_calls(trace, process)]
        self._work = without_early_starts(trace, trace.events[process.work])
        self._launch_ns = np.where(
            process.call == NOT_FOUND, self._work.start_ns, trace.events.start_ns[process.call]
        )
        self._is_collective = find_collectives(trace)
        self._communicates = self._is_collective[process.work]
        is_on_host = self._is_collective & process.on_host & trace.slices_of(ANNOTATION, OPERATOR)
        self._host_collectives = trace.events[is_on_host]
        first_ns, self._last_ns = trace.time_range_ns()
        pieces = trace.events[trace.slices_of(_PIECE)]  # in a merged trace, those of every rank
        self._piece_start_ns = np.r_[first_ns, IntervalSet(pieces.start_ns, pieces.end_ns - 1).start_ns[1:]]
        self._marked = find_steps(annotations, self._names, stage_of_capture(known.capture))
        self._labelled = self._marked or self._pieces_as_steps()
        self._step_of_work = self._step_at(self._launch_ns)
        self._losses = find_losses(trace, process, self._marked)
        self._lacks_kernels = steps_that_lack_kernels(
            trace, process, self._losses, self._labelled, self._marked is not None, self._step_of_work
        )

    def read(self, rank: JobRank) -> TraceActivity:
        has_gpu, zero_ns = len(self._work) > 0, self._trace.base_ns
        busy_ns, exposed_ns, compute_ns, communication_ns = self._gpu_time()
        steps = self._steps(busy_ns, ready_ns := self._ready_ns())
        idle, step_of_idle = self._idle(steps)
        idle_ns = self._by_step(step_of_idle, idle.end_ns - idle.start_ns)
        kernels, work = self._kernels_in_time(), self._kernels() if has_gpu else self._operators()
        return TraceActivity(
            rank=rank,
            steps=steps,
            spans=self._spans(steps, ready_ns),
            roles=Roles.of({}),
            has_spans=np.ones(len(steps), bool),
            zero_unix_ns=zero_ns if zero_ns + self._last_ns > _YEAR_2001_NS else None,
            capture=self._known.capture,
            has_steps=self._marked is not None,
            work=work,
            named=self._named_work() if has_gpu else NamedWork(work.by(_as_launched), None, {}, 0, 0),
            gpu=GpuTime(busy_ns, compute_ns, communication_ns, exposed_ns, idle_ns) if has_gpu else None,
            idle=self._idle_by(idle, step_of_idle, steps, []),
            idle_by_operator=self._idle_by(
                idle, step_of_idle, steps, self._code(idle.total_ns, busy_ns.sum())
            ),
            layers=self._layers(),
            pairs=self._labelled.pairs,
            device=self._device(),
            kernels=kernels,
            collectives=kernels.totals_at(kernels.named(is_collective)),
            losses=self._losses,
            lacks_kernels=self._lacks_kernels,
        )

    def _pieces_as_steps(self) -> StepLabels:
        start_ns, stage = self._piece_start_ns, stage_of_capture(self._known.capture)
        unknown = (np.full(len(start_ns), UNKNOWN),) * 4
        end_ns = np.r_[start_ns[1:], self._last_ns]
        on_host = self._on_host(ANNOTATION, OPERATOR, RUNTIME, DRIVER)
        busiest = np.full(len(start_ns), np.bincount(on_host.track, minlength=1).argmax())
        return StepLabels(start_ns, end_ns, busiest, np.full(len(start_ns), stage), *unknown)

    def _ready_ns(self) -> Column:
        """By step: when the start of the profiler no longer held it up, or 0."""
        start_ns, work = self._labelled.start_ns, self._work
        ready_ns = np.zeros(len(start_ns), np.int64)
        setting_up = self._trace.events[self._trace.slices_named(lambda name: "Buffer" in name, "overhead")]
        calls = self._trace.events[self._process.call]
        has_returned = (self._process.call != NOT_FOUND) & ~np.isin(calls.start_ns, self._syncs.start_ns)
        queued_ns = np.where(has_returned, calls.end_ns, self._launch_ns)
        for step in np.flatnonzero(np.diff(self._piece_at(start_ns), prepend=-1)).tolist():
            if (rows := self._step_of_work == step).any():
                set_up_ns = setting_up.end_ns[setting_up.end_ns <= work.start_ns[rows].min()].max(initial=0)
                ready_ns[step] = max(end_of_earlier_work_ns(work[rows], queued_ns[rows]), set_up_ns)
        return ready_ns

    def _steps(self, busy_ns: Column, ready_ns: Column) -> Steps:
        start_ns, end_ns, _, stage, batch_size, tokens, context, _ = self._labelled
        # A trace does not say when the engine was idle, but only a prefill can follow that.
        follows_idle = (np.diff(self._piece_at(start_ns), prepend=-1) != 0) | (stage == PREFILL)
        numbers, is_timed = self._known.step_numbers, ~self._lacks_kernels & (len(self._work) > 0)
        return Steps.of(
            device_end_ns=np.where(
                is_timed,
                np.maximum.accumulate(np.where(is_timed, self._latest_by_step(self._work.end_ns), 0)),
                0,
            ),
            device_start_ns=self._first_work_ns(),
            launched_ns=self._latest_by_step(self._launch_ns),
            ready_ns=ready_ns,
            number=np.array(numbers if len(numbers) == len(stage) else range(1, len(stage) + 1)),
            stage=stage,
            batch_size=batch_size,
            tokens=tokens,
            context=context,
            start_ns=start_ns,
            end_ns=end_ns,
            gap_ns=gaps_between(start_ns, end_ns, follows_idle),
            follows_idle=follows_idle,
            device_ns=np.where(is_timed, busy_ns, UNKNOWN),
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

    def _idle(self, steps: Steps) -> tuple[IntervalSet, Column]:
        """What the kernels leave of each step's place on the timeline, and the step of each stretch."""
        work, start_ns, end_ns = self._work, steps.done_ns - steps.cycle_ns, steps.done_ns
        if self._marked is None:  # the program may not have begun, or may be over
            start_ns = np.maximum(start_ns, self._first_work_ns())
            end_ns = self._latest_by_step(work.end_ns)
        rows = np.flatnonzero((steps.device_ns >= 0) & (end_ns > start_ns))
        if not len(rows):
            return IntervalSet(rows, rows), rows
        first_ns, last_ns, owner = IntervalSet(work.start_ns, work.end_ns).gaps_in(
            start_ns[rows], end_ns[rows]
        )
        # Stretches of two steps may touch, and a Cover would join them.
        idle = IntervalSet(first_ns, last_ns - (np.r_[first_ns[1:], 0] == last_ns))
        return idle, rows[owner][np.searchsorted(first_ns, idle.start_ns)]

    def _idle_by(self, idle: IntervalSet, step: Column, steps: Steps, code: list[Events]) -> Breakdown[str]:
        """Calls that wait for the GPU come first, so that their time is not put down to the host."""
        names = [*(_SERIAL_NUMBERS.sub("", name) if ", " in name else name for name in self._names), IN_STEP]
        in_steps = Events.of(steps.start_ns, duration_ns=steps.wall_ns, kind=0, track=0, name=len(names) - 1)
        spans, threads = self._own_spans, np.unique(self._labelled.track)
        spans = spans[np.diff(np.searchsorted(steps.start_ns, [spans.start_ns, spans.end_ns]), axis=0)[0] < 2]
        is_own = np.isin(spans.track, threads)
        layers = [self._syncs, *code, spans[is_own], spans[~is_own], in_steps]
        return share_out_idle(idle, step, layers, [*names, BETWEEN_STEPS])

    def _code(self, idle_ns: int, busy_ns: int) -> list[Events]:
        """The outermost operators, and the program's own frames on the threads that step."""
        if idle_ns <= _LEAST_IDLE_FOR_FRAMES * busy_ns:
            return []
        operators = find_operators(self._trace, self._process.on_host)
        is_outermost = Nesting(operators.start_ns, operators.end_ns, operators.track).parent == NOT_FOUND
        frames = self._trace.events[self._trace.slices_named(is_frame_of_program, PYTHON_FRAME)]
        return [operators[is_outermost], frames[np.isin(frames.track, self._labelled.track)]]

    def _spans(self, steps: Steps, ready_ns: Column) -> Breakdown[str]:
        """Calls that wait for the GPU count as spans, but for what they waited as the profiler started."""
        parts = self._own_spans, self._syncs
        columns = (
            np.concatenate([getattr(p, c) for p in parts]) for c in ("name", "start_ns", "end_ns", "track")
        )
        names = [_SERIAL_NUMBERS.sub("", name) if ", " in name else name for name in self._names]
        spans = SpansOfSteps(names, Roles.of({}), Intervals(*columns), steps, self._labelled.track)
        until_ns = np.r_[ready_ns, 0][self._step_at(self._syncs.start_ns)]
        aside = IntervalSet(self._syncs.start_ns, np.minimum(self._syncs.end_ns, until_ns))
        return spans.share_out(lambda start_ns, end_ns: end_ns - start_ns - aside.within(start_ns, end_ns))

    def _named_work(self) -> NamedWork:
        trace, process, known = self._trace, self._process, self._known
        graphs = known.graphs.name_replays(trace, process, self._marked, known.file)
        is_forward = (self._labelled.stage != OTHER) & (self._marked is not None)
        return name_work(
            trace, process, self._step_of_work, self._work.duration_ns, is_forward, graphs, known.layer_heads
        )

    def _device(self) -> str | None:
        """ROCm numbers the GPUs of its kernels in another way, so only a node of one model tells."""
        listed = self._trace.header.get("deviceProperties")
        names = (
            {str(one.get("name")) for one in listed if isinstance(one, dict) and one.get("name")}
            if isinstance(listed, list)
            else set()
        )
        return names.pop() if len(names) == 1 and len(self._work) else None

    def _kernels(self) -> Breakdown[str]:
        return Breakdown.of(self._names, self._work.name, self._step_of_work, self._work.duration_ns)

    def _operators(self) -> Breakdown[str]:
        is_wanted = self._trace.slices_of(OPERATOR) | self._is_collective
        operators = self._trace.events[is_wanted & self._process.on_host]
        own_ns = Nesting(operators.start_ns, operators.end_ns, operators.track).own(operators.duration_ns)
        return Breakdown.of(self._names, operators.name, self._step_at(operators.start_ns), own_ns)

    def _layers(self) -> Breakdown[str]:
        """With all that lies inside each."""
        layers = self._layer_spans[:0] if len(self._work) else self._layer_spans
        used, name = np.unique(layers.name, return_inverse=True)
        kinds = [kind_of_layer(self._names[code]) for code in used]
        return Breakdown.of(kinds, name, self._step_at(layers.start_ns), layers.duration_ns)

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

    def _first_work_ns(self) -> Column:
        return np.asarray(self._last_ns - self._latest_by_step(self._last_ns - self._work.start_ns))

    def _latest_by_step(self, time_ns: Column) -> Column:
        """Of a time for each piece of work; 0 for a step that has none."""
        latest_ns = np.zeros(len(self._labelled.stage) + 1, np.int64)
        np.maximum.at(latest_ns, self._step_of_work, time_ns)
        return latest_ns[:-1]

    def _on_host(self, *categories: str) -> Events:
        return self._trace.events[self._trace.slices_of(*categories) & self._process.on_host]

    def _is_named(self, events: Events, test: Callable[[str], object]) -> Column:
        return map_rows(lambda code: bool(test(self._names[code])), events.name).astype(bool)


def _as_launched(operator: str) -> Launched:
    return Launched(operator, kind_of_work(operator))
