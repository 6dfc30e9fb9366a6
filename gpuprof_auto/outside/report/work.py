"""What the traces show of each stage: the GPU's time, kernels and layers. Means over steps and ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuprof_auto.outside.evidence.activity import Traced
from gpuprof_auto.outside.evidence.kinds import kind_of_work
from gpuprof_auto.outside.evidence.steps import Breakdown, mean_per_step
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ms
from gpuprof_auto.settings.windows import STAGES

WHOLE_TRACE = "whole trace"  # takes a stage's place where no steps are marked; each trace is then one step

_MOST_KERNELS = 200


@dataclass(frozen=True)
class Gpu:
    busy_ms: float
    idle_ms: float
    compute_ms: float
    communication_ms: float
    exposed_communication_ms: float
    idle_share: float  # of the median step
    idle_ms_by_span: dict[str, float]


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    calls_per_step: float
    ms_per_step: float


@dataclass(frozen=True)
class Work:
    steps: int
    gpu: Gpu | None
    ms_by_kind: dict[str, float]
    ms_by_layer: dict[str, float]
    kernels: list[Kernel]  # without a GPU, operators


def one_step_of(stage: str) -> str:
    return {WHOLE_TRACE: "the whole trace", "other": "a step"}.get(stage, f"a {stage} step")


def describe_work(traces: Sequence[Traced]) -> dict[str, Work]:
    """Without the steps whose kernels the tracer lost."""
    chosen = {
        stage: [(trace, trace.steps.stage == code) for trace in traces if trace.has_steps]
        for code, stage in enumerate(STAGES)
    }
    chosen[WHOLE_TRACE] = [(t, np.ones(len(t.steps), bool)) for t in traces if not t.has_steps]
    found = {}
    for stage, parts in chosen.items():
        whole = [(trace, rows & ~trace.lacks_kernels) for trace, rows in parts]
        parts = [(t, rows) for t, rows in whole if rows.any() and (t.work.names or t.layers.names)]
        if parts:
            found[stage] = _describe([(trace, rows) for trace, rows in parts if trace.gpu] or parts)
    return found


def _describe(parts: list[tuple[Traced, Column]]) -> Work:
    time_ns = mean_per_step([(trace.work, rows) for trace, rows in parts])
    calls = mean_per_step([(trace.work, rows) for trace, rows in parts], Breakdown.counts)
    kernels = [
        Kernel(name, kind_of_work(name), round(calls[name], 2), as_ms(ns)) for name, ns in time_ns.items()
    ]
    by_kind = dict.fromkeys((kernel.kind for kernel in kernels), 0.0)
    for kernel in kernels:
        by_kind[kernel.kind] += time_ns[kernel.name]
    layers = mean_per_step([(trace.layers, rows) for trace, rows in parts if trace.layers.names])
    return Work(
        steps=sum(int(rows.sum()) for _, rows in parts),
        gpu=_gpu(parts) if parts[0][0].gpu else None,
        ms_by_kind={kind: as_ms(ns) for kind, ns in sorted(by_kind.items(), key=lambda item: -item[1])},
        ms_by_layer={name: as_ms(ns) for name, ns in layers.items()},
        kernels=kernels[:_MOST_KERNELS],
    )


def _gpu(parts: list[tuple[Traced, Column]]) -> Gpu:
    busy, idle, compute, communication, exposed = (
        np.concatenate([getattr(trace.gpu, f"{field}_ns")[rows] for trace, rows in parts])
        for field in ("busy", "idle", "compute", "communication", "exposed")
    )
    by_span = mean_per_step([(trace.idle, rows) for trace, rows in parts])
    return Gpu(
        busy_ms=as_ms(busy.mean()),
        idle_ms=as_ms(idle.mean()),
        compute_ms=as_ms(compute.mean()),
        communication_ms=as_ms(communication.mean()),
        exposed_communication_ms=as_ms(exposed.mean()),
        idle_share=round(float(np.median(idle / (busy + idle).clip(min=1))), 4),
        idle_ms_by_span={name: as_ms(ns) for name, ns in by_span.items()},
    )
