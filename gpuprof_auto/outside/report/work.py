"""What the traces show of each stage: the GPU's time, kernels and layers. Means over steps and ranks."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from gpuprof_auto.outside.evidence.activity import TraceActivity
from gpuprof_auto.outside.evidence.named_work import Launched
from gpuprof_auto.outside.evidence.steps import Breakdown, mean_per_step
from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.traces.kernel_names import own_name
from gpuprof_auto.outside.words import as_ms
from gpuprof_auto.settings.windows import STAGES

WHOLE_TRACE = "whole trace"  # takes a stage's place where no steps are marked; each trace is then one step

_MOST_KERNELS, _MOST_SHAPES, _MOST_IDLE_PARTS = 200, 8, 50


@dataclass(frozen=True)
class Gpu:
    busy_ms: float
    idle_ms: float
    compute_ms: float
    communication_ms: float
    exposed_communication_ms: float
    idle_share: float  # of the median step
    idle_ms_by_span: dict[str, float]
    idle_ms_by_operator: dict[str, float]  # or by Python frame or span, where the host was in none


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    calls_per_step: float
    ms_per_step: float
    short_name: str
    operator: str | None  # these two are those under which it took longest
    shapes: str | None


@dataclass(frozen=True)
class Operator:
    name: str
    kernels_per_step: float
    ms_per_step: float
    ms_by_shapes: dict[str, float]


@dataclass(frozen=True)
class Work:
    steps: int
    gpu: Gpu | None
    ms_by_kind: dict[str, float]
    ms_by_layer: dict[str, float]
    kernels: list[Kernel]  # without a GPU, operators
    operators: list[Operator]  # that launched the kernels
    layer: list[Kernel]  # one layer's kernels in their order, with their time in all layers
    replayed_share: float  # of the kernels
    lacks_kernels: bool  # in every step, so its figures are too low and its idle time is not known


def one_step_of(stage: str) -> str:
    return {WHOLE_TRACE: "the whole trace", "other": "a step"}.get(stage, f"a {stage} step")


def describe_work(traces: Sequence[TraceActivity]) -> dict[str, Work]:
    """Without the steps whose kernels the tracer lost, unless there are no others."""
    chosen = {
        stage: [(trace, trace.steps.stage == code) for trace in traces if trace.has_steps]
        for code, stage in enumerate(STAGES)
    }
    chosen[WHOLE_TRACE] = [(t, np.ones(len(t.steps), bool)) for t in traces if not t.has_steps]
    found = {}
    for stage, parts in chosen.items():
        parts = [(t, rows) for t, rows in parts if rows.any() and (t.work.names or t.layers.names)]
        parts = [(trace, rows) for trace, rows in parts if trace.gpu] or parts
        whole = [(trace, own) for trace, rows in parts if (own := rows & ~trace.lacks_kernels).any()]
        if parts:
            found[stage] = _describe(whole or parts, lacks_kernels=not whole)
    return found


def _describe(parts: list[tuple[TraceActivity, Column]], lacks_kernels: bool) -> Work:
    launched = [(trace.named.launched, rows) for trace, rows in parts]
    time_ns, calls = mean_per_step(launched), mean_per_step(launched, Breakdown.counts)

    def ms_by(
        key: Callable[[Launched], Iterable[str]], among: Iterable[Launched] = time_ns
    ) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for one in among:
            totals.update(dict.fromkeys(filter(None, key(one)), time_ns[one]))
        return {name: as_ms(ns) for name, ns in totals.most_common()}

    def total(alike: list[Launched]) -> tuple[float, float]:
        return round(sum(calls[one] for one in alike), 2), as_ms(sum(time_ns[one] for one in alike))

    def kernel(alike: list[Launched]) -> Kernel:
        operator = next(iter(ms_by(lambda one: [one.operator], alike)), None)
        shapes = next(iter(ms_by(lambda one: [one.shapes] if one.operator == operator else [], alike)), None)
        kind, name = next(iter(ms_by(lambda one: [one.kind], alike))), alike[0].kernel
        return Kernel(name, kind, *total(alike), own_name(name), operator, shapes)

    def operator(alike: list[Launched]) -> Operator:
        by_shapes = islice(ms_by(lambda one: [one.shapes], alike).items(), _MOST_SHAPES)
        return Operator(alike[0].operator, *total(alike), dict(by_shapes))

    kernels = map(kernel, group_by(time_ns, lambda one: one.kernel))
    operators = map(operator, group_by((one for one in time_ns if one.operator), lambda one: one.operator))
    places = {key: place for trace, _ in parts for key, place in trace.named.places.items()}
    in_layers = group_by((one for one in time_ns if one.turn is not None), lambda one: (one.kernel, one.turn))
    in_layers.sort(key=lambda alike: places.get((alike[0].kernel, alike[0].turn or 0), 0))
    on_host = mean_per_step([(trace.layers, rows) for trace, rows in parts if trace.layers.names])
    every_kernel = sum(len(trace.kernels.name) for trace, _ in parts)
    return Work(
        steps=sum(int(rows.sum()) for _, rows in parts),
        gpu=_gpu(parts) if parts[0][0].gpu else None,
        ms_by_kind=ms_by(lambda one: [one.kind]),
        ms_by_layer=ms_by(lambda one: one.modules) or {name: as_ms(ns) for name, ns in on_host.items()},
        kernels=sorted(kernels, key=lambda one: -one.ms_per_step)[:_MOST_KERNELS],
        operators=sorted(operators, key=lambda one: -one.ms_per_step)[:_MOST_KERNELS],
        layer=[one for one in map(kernel, in_layers[:_MOST_KERNELS]) if one.calls_per_step > 1],
        replayed_share=round(
            sum(trace.named.replayed_kernels for trace, _ in parts) / max(every_kernel, 1), 4
        ),
        lacks_kernels=lacks_kernels,
    )


def _gpu(parts: list[tuple[TraceActivity, Column]]) -> Gpu:
    busy, idle, compute, communication, exposed = (
        np.concatenate([getattr(trace.gpu, f"{field}_ns")[rows] for trace, rows in parts])
        for field in ("busy", "idle", "compute", "communication", "exposed")
    )
    by_span = mean_per_step([(trace.idle, rows) for trace, rows in parts])
    by_operator = mean_per_step([(trace.idle_by_operator, rows) for trace, rows in parts])
    return Gpu(
        busy_ms=as_ms(busy.mean()),
        idle_ms=as_ms(idle.mean()),
        compute_ms=as_ms(compute.mean()),
        communication_ms=as_ms(communication.mean()),
        exposed_communication_ms=as_ms(exposed.mean()),
        idle_share=round(float(np.median(idle / (busy + idle).clip(min=1))), 4),
        idle_ms_by_span={name: as_ms(ns) for name, ns in by_span.items()},
        idle_ms_by_operator={name: as_ms(ns) for name, ns in islice(by_operator.items(), _MOST_IDLE_PARTS)},
    )
