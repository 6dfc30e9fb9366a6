"""How far each stage is from what the hardware could do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.evidence.activity import Activity, LogActivity, TraceActivity
from gpuprof_auto.outside.evidence.steps import DECODE, MIXED, PREFILL, UNKNOWN
from gpuprof_auto.outside.limits.config import UnknownModel
from gpuprof_auto.outside.limits.devices import Peaks, known_devices, peaks_of
from gpuprof_auto.outside.limits.needs import Load, Model, Need, Parallelism
from gpuprof_auto.outside.limits.precision import BITS_16, FP8
from gpuprof_auto.outside.limits.shape import FAMILIES
from gpuprof_auto.outside.ranks.peers import shares_collectives
from gpuprof_auto.outside.runs.job_ranks import JobRank
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.words import as_ms
from gpuprof_auto.rundir.records import ModelFound
from gpuprof_auto.settings.windows import STAGES

MEMORY, COMPUTE = "memory", "compute"

_MOST_OTHER_LAYERS = 0.2  # a model's first layers may be unlike the rest, and so go uncounted
_PEAK_FLAGS = "--device, or --peak-gbps and --peak-tflops"


@dataclass(frozen=True)
class Given:
    """What the user says of the model and the hardware. It counts for more than the input."""

    config: Mapping[str, Any] | None = None
    device: str | None = None
    peak_gbps: float | None = None
    peak_tflops: float | None = None
    tensor_ranks: int | None = None

    def __post_init__(self) -> None:
        if self.device is not None and not peaks_of(self.device) and not (self.peak_gbps or self.peak_tflops):
            raise InputError(
                f"--device {self.device!r} is not known: give --peak-gbps and --peak-tflops, or one of"
                f" {', '.join(known_devices())}"
            )


@dataclass(frozen=True)
class Limit:
    """Means of one step on one rank. What needs the device's peaks is None without them."""

    stage: str
    device: str | None
    bytes: int
    flops: int
    measured_ms: float
    bound: str | None = None
    least_ms: float | None = None
    share_of_peak: float | None = None
    share_of_peak_by_kind: dict[str, float] = field(default_factory=dict)  # where there are kernels
    gain_of_twice_the_batch: float | None = None  # in tokens/s, at the same share of peak
    notes: list[str] = field(default_factory=list)


class Limits:
    def __init__(self, given: Given, found: Mapping[JobRank, ModelFound], ranks: list[JobRank]) -> None:
        self._given, self._found, self._ranks = given, found, ranks
        self.problems: list[str] = []

    def of_stages(self, leaders: Sequence[Activity], traces: Sequence[TraceActivity]) -> list[Limit]:
        limits = [limit for stage in (PREFILL, DECODE, MIXED) for limit in self._of(stage, leaders, traces)]
        if self._given.config is not None and not limits and not self.problems:
            self.problems.append(
                "no distance to the limit: it takes whole steps whose stage and tokens are known"
            )
        return limits

    def _of(
        self, stage: int, leaders: Sequence[Activity], traces: Sequence[TraceActivity]
    ) -> Iterator[Limit]:
        """By the log if there is one, since it has far more steps, and their contexts."""
        activity = next((one for one in leaders if _usable(one, stage).any()), None)
        if activity is None:
            return
        found = self._found.get(activity.rank)
        name = self._given.device or (found and found.device) or getattr(activity, "device", None) or None
        if (model := self._model(activity.rank, found, is_wanted=name is not None)) is None:
            return
        if found is None and not self._given.tensor_ranks and _is_split_unknown(activity, self._ranks):
            self.problems.append(
                "no distance to the limit: the traces do not tell over how many ranks the model is split."
                " Give those of all ranks, or --tp"
            )
            return
        peaks = peaks_of(name) or Peaks()
        peaks = replace(peaks, gbps=self._given.peak_gbps or peaks.gbps)
        rates = _flop_rates(model, peaks, self._given.peak_tflops)
        load, time_ns = _load_and_time(activity, stage)
        needs = model.needs(load)
        limit = Limit(
            STAGES[stage],
            name,
            round(sum(need.bytes.mean() for need in needs.values())),
            round(sum(need.flops.mean() for need in needs.values())),
            as_ms(time_ns.mean()),
            notes=list(_notes(model, activity, stage, found)),
        )
        if not peaks.gbps and not rates:
            what = f"the peaks of {name} are not known" if name else "the device is not known"
            yield replace(limit, notes=[f"{what}: give {_PEAK_FLAGS}", *limit.notes])
            return
        memory_ns, compute_ns = _least_ns(needs, peaks, rates)
        least_ns = float(np.maximum(memory_ns, compute_ns).mean())
        if least_ns > time_ns.mean():
            yield replace(
                limit,
                notes=["it ran faster than this model could on this device: check --model and --device"],
            )
            return
        notes = limit.notes + ([] if peaks.gbps else ["only compute is counted: give --peak-gbps"])
        notes += (
            [] if rates else [f"only memory is counted: give --peak-tflops, for {model.precision.arithmetic}"]
        )
        is_by_memory = memory_ns.sum() >= compute_ns.sum()
        gain = None
        if is_by_memory and rates and stage == DECODE and (load.context > 0).all():
            twice = Load._make([*(2 * column for column in load[:4]), load.is_decode])
            gain = round(
                2 * least_ns / float(np.maximum(*_least_ns(model.needs(twice), peaks, rates)).mean()), 2
            )
        traced = next(
            (t for t in traces if t.rank == activity.rank and t.gpu and _usable(t, stage).any()), None
        )
        yield replace(
            limit,
            bound=MEMORY if is_by_memory else COMPUTE,
            least_ms=as_ms(least_ns),
            share_of_peak=round(least_ns / float(time_ns.mean()), 4),
            share_of_peak_by_kind=_by_kind(model, traced, stage, peaks, rates) if traced else {},
            gain_of_twice_the_batch=gain,
            notes=notes,
        )

    def _model(self, rank: JobRank, found: ModelFound | None, is_wanted: bool) -> Model | None:
        config = self._given.config if self._given.config is not None else found.config if found else None
        if config is None:
            return None
        split = _split(rank, self._ranks)
        try:
            return Model.of(config, replace(split, tensor=self._given.tensor_ranks or split.tensor), found)
        except UnknownModel as reason:
            if is_wanted or self._given.config is not None:
                self.problems.append(
                    f"no distance to the limit for this model: {reason}. --model takes the config.json of"
                    f" {', '.join(FAMILIES)}"
                )
            return None


def _usable(activity: Activity, stage: int) -> Column:
    steps = activity.steps
    rows = (steps.stage == stage) & (steps.tokens > 0) & (steps.batch_size > 0)
    if isinstance(activity, TraceActivity):
        return np.asarray(rows & ~activity.lacks_kernels & activity.has_steps)
    rows &= steps.is_undisturbed
    return np.asarray(rows & (steps.device_ns >= 0) if (steps.device_ns >= 0).any() else rows)


def _load_and_time(activity: Activity, stage: int) -> tuple[Load, Column]:
    steps = activity.steps[rows := _usable(activity, stage)]
    pairs = activity.pairs[rows] if isinstance(activity, TraceActivity) else np.full(len(steps), UNKNOWN)
    if stage == MIXED:  # a mean request would stand for neither its prompts nor its decodes
        pairs = np.where(pairs > 0, pairs, np.maximum(steps.context, steps.tokens))
    load = Load(steps.batch_size, steps.tokens, steps.context, pairs, stage == DECODE)
    return load, np.where(steps.device_ns > 0, steps.device_ns, steps.time_ns)


def _split(rank: JobRank, ranks: list[JobRank]) -> Parallelism:
    job = [other for other in ranks if other.job == rank.job and other.is_named] or [rank]
    replicas, stages = (1 + max(getattr(other, axis) or 0 for other in job) for axis in ("dp", "pp"))
    stage = [other for other in job if other.pp == rank.pp]
    tensor = sum(other.dp == rank.dp for other in stage)
    if len(job) < rank.world_size:
        tensor = max(rank.world_size // replicas // stages, 1)
    return Parallelism(tensor, replicas if shares_collectives(stage) else 1, stages)


def _is_split_unknown(activity: Activity, ranks: list[JobRank]) -> bool:
    rank = activity.rank
    if not rank.is_named:
        return _has_collectives(activity)
    job = [other for other in ranks if other.job == rank.job]
    return len(job) < rank.world_size and (rank.dp, rank.pp) != (None, None)


def _has_collectives(activity: Activity) -> bool:
    return isinstance(activity, TraceActivity) and len(activity.collectives.name) > 0


def _flop_rates(model: Model, peaks: Peaks, given_tflops: float | None) -> dict[str, float]:
    """In FLOPs a nanosecond, by part. Empty if a peak is not known."""
    of_layers = given_tflops or {BITS_16: peaks.tflops, FP8: peaks.fp8_tflops}.get(model.precision.arithmetic)
    of_the_rest = given_tflops or peaks.tflops
    if not of_layers or not of_the_rest:
        return {}
    return dict.fromkeys(("matmul", "moe"), of_layers * 1e3) | dict.fromkeys(
        ("head", "attention"), of_the_rest * 1e3
    )


def _least_ns(needs: Mapping[str, Need], peaks: Peaks, rates: Mapping[str, float]) -> tuple[Column, Column]:
    """By step: for its bytes, and for its FLOPs. 0 where that peak is not known."""
    memory_ns = np.sum([need.bytes for need in needs.values()], axis=0) / (peaks.gbps or np.inf)
    return memory_ns, np.sum([need.flops / rates.get(part, np.inf) for part, need in needs.items()], axis=0)


def _by_kind(
    model: Model, traced: TraceActivity, stage: int, peaks: Peaks, rates: Mapping[str, float]
) -> dict[str, float]:
    load, _ = _load_and_time(traced, stage)
    needs, shares = model.needs(load), {}
    spent_ns = traced.named.launched.by(lambda one: one.kind).totals(1.0 * _usable(traced, stage))
    for kind, parts in (("matmul", ("matmul", "head")), ("moe", ("moe",)), ("attention", ("attention",))):
        least_ns = np.maximum(*_least_ns({part: needs[part] for part in parts}, peaks, rates)).sum()
        is_known = kind != "attention" or (load.context > 0).all()
        if is_known and 0 < least_ns <= spent_ns.get(kind, 0):  # else its kernels go by other names
            shares[kind] = round(float(least_ns / spent_ns[kind]), 4)
    return shares


def _notes(model: Model, activity: Activity, stage: int, found: ModelFound | None) -> Iterator[str]:
    steps, expected = activity.steps[_usable(activity, stage)], model.shape.layers / model.split.stages
    layers = activity.named.layers if isinstance(activity, TraceActivity) else None
    if found is None and layers and abs(layers / expected - 1) > _MOST_OTHER_LAYERS:
        yield f"the trace shows {layers} layers and the model has {model.shape.layers}: check --model"
    if (steps.context <= 0).any():
        yield (
            "no context length is known, so the bound is from the weights alone"
            if stage == DECODE
            else "no context length is known, so no prompt is taken to have a cached prefix"
        )
    if isinstance(activity, LogActivity) and steps.is_launch_bound.mean() > 0.5:
        yield "its time includes waiting for launches, which only a capture can take out"
    if (steps.drafted > 0).any():
        yield "its time includes drafting, and its bytes and FLOPs do not"
    if found is None and model.split.tensor > 1:
        yield f"the model is taken to be split over {model.split.tensor} ranks by tensor parallelism"
    if found is None and model.split == Parallelism() and _has_collectives(activity):
        yield "this rank is taken to have the whole model, though it runs collectives: see --tp"
    if model.shape.experts.layers:
        yield "tokens are taken to choose their experts evenly"
