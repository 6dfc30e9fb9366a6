"""The bytes that one rank must read, and the FLOPs that it must do, in each step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpuprof_auto.outside.limits.config import Config, UnknownModel
from gpuprof_auto.outside.limits.precision import (
    BITS_16,
    FP8,
    Precision,
    read_precision,
    unquantized,
    with_cache_dtype,
)
from gpuprof_auto.outside.limits.shape import Shape, read_shape, text_part
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.rundir.records import ModelFound

_PLAUSIBLE_BYTES = 0.4, 4.5  # a weight; an engine may keep some where torch does not list them


class Load(NamedTuple):
    """By step. A context or pairs that are not known are negative."""

    requests: Column
    tokens: Column
    context: Column
    pairs: Column  # of a query and a key
    is_decode: bool


class Need(NamedTuple):
    bytes: Column
    flops: Column


@dataclass(frozen=True)
class Parallelism:
    """How a job divides the model."""

    tensor: int = 1  # the ranks of one pipeline stage that run one batch
    replicas: int = 1  # with batches of their own, among which the experts are divided too
    stages: int = 1


@dataclass(frozen=True)
class Model:
    """One rank's part. Of a pipeline, a stage that does not have the output head."""

    shape: Shape
    precision: Precision
    split: Parallelism

    @classmethod
    def of(cls, values: Mapping[str, Any], split: Parallelism, found: ModelFound | None = None) -> "Model":
        """Raises UnknownModel. What a run has `found` counts for more than the config."""
        config = text_part(Config(values))
        shape, dtype = read_shape(config), (found and found.dtype) or config.text("dtype", "torch_dtype")
        try:
            model = cls(shape, read_precision(config, dtype), split)
        except UnknownModel:
            if found is None:
                raise
            model = cls(shape, replace(unquantized(dtype), arithmetic="an unknown precision"), split)
        return model._as_measured(found) if found else model

    def weight_bytes(self) -> tuple[float, float]:
        """Of its layers: those that every step reads, and all its experts."""
        attention, mlp, routers, experts = self._weights()
        size = self.precision
        return attention * size.attention + mlp * size.mlp + routers * size.head, experts * size.experts

    def needs(self, load: Load) -> dict[str, Need]:
        """By the kind of kernel that does it; and `head`, which is a matmul in the model's own precision."""
        shape, split, tokens = self.shape, self.split, load.tokens.astype(float)
        attention, mlp, routers, experts = self._weights()
        dense_bytes, expert_bytes = self.weight_bytes()
        head = shape.vocabulary * shape.hidden / split.tensor if split.stages == 1 else 0
        chosen = shape.experts.chosen / shape.experts.count
        touched = 1 - (1 - chosen) ** (tokens * split.replicas)  # under even routing
        return {
            "matmul": Need(np.full(len(tokens), dense_bytes), 2 * (attention + mlp + routers) * tokens),
            "head": Need(
                np.full(len(tokens), head * self.precision.head),
                2.0 * head * (tokens if load.is_decode else load.requests),
            ),
            "moe": Need(expert_bytes * touched, 2 * experts * chosen * tokens * split.replicas),
            "attention": self._attention(load),
        }

    def _weights(self) -> tuple[float, float, float, float]:
        """How many its layers have: of attention, MLPs, routers and experts."""
        shape, split, experts = self.shape, self.split, self.shape.experts
        widths = (shape.layers - experts.layers) * shape.mlp_width + experts.layers * experts.shared_width
        return (
            shape.layers * shape.attention_weights(split.tensor) / split.stages,
            3 * shape.hidden * widths / split.tensor / split.stages,
            experts.layers * shape.hidden * experts.count / split.stages,
            3
            * shape.hidden
            * experts.width
            * experts.count
            * experts.layers
            / split.tensor
            / split.replicas
            / split.stages,
        )

    def _attention(self, load: Load) -> Need:
        """Only sums over the requests are known, so each is taken to be of the mean size."""
        shape, requests = self.shape, load.requests.clip(min=1)
        new = load.tokens / requests
        # A prefill attends at least to itself.
        context = np.where(load.context > 0, load.context, 0 if load.is_decode else load.tokens) / requests
        pairs = np.where(load.pairs > 0, load.pairs, requests * _pairs(new, context, np.inf, load.is_decode))
        windowed_pairs = np.minimum(pairs, requests * _pairs(new, context, shape.window, load.is_decode))
        windowed_context = np.minimum(context, shape.window + new - 1)
        full, windowed = (
            n / self.split.stages for n in (shape.layers - shape.windowed_layers, shape.windowed_layers)
        )
        width = 2 * shape.head_size
        if latent := shape.latent:  # decode works on the compressed cache itself
            width = (
                2 * latent.rank + latent.rope_size if load.is_decode else shape.head_size + latent.value_size
            )
        token_bytes = shape.cached_values(self.split.tensor) * self.precision.cache
        return Need(
            token_bytes * requests * (full * context + windowed * windowed_context),
            2 * width * shape.heads / self.split.tensor * (full * pairs + windowed * windowed_pairs),
        )

    def _as_measured(self, found: ModelFound) -> "Model":
        """An engine may quantize a model as it loads it, and ranks may each have all of it."""
        measured = found.layer_bytes + found.expert_bytes
        whole = replace(self, split=Parallelism())
        model = whole if measured > 0.9 * sum(whole.weight_bytes()) else self
        precision, (attention, mlp, routers, experts) = model.precision, model._weights()
        least, most = _PLAUSIBLE_BYTES
        if model.split.stages == 1:  # stages differ in size
            if least < (size := (found.layer_bytes - routers * precision.head) / (attention + mlp)) < most:
                precision = replace(precision, attention=size, mlp=size)
            if experts and least < (size := found.expert_bytes / experts) < most:
                precision = replace(precision, experts=size)
        if "float8" in found.weight_dtype:
            precision = replace(precision, arithmetic=FP8)
        elif precision.arithmetic == FP8:  # they were repacked or widened, for a device without fp8
            precision = replace(precision, arithmetic=BITS_16)
        return replace(model, precision=with_cache_dtype(precision, found.cache_dtype))


def _pairs(new: Column, context: Column, window: float, is_decode: bool) -> Column:
    """Of one request, whose new tokens each see those before them within the window."""
    if is_decode:
        return np.asarray(new * np.minimum(context, window))

    def up_to(length: Column) -> Column:
        within = np.minimum(length, window)
        return np.asarray(within * (length - within / 2))

    return np.asarray(up_to(context) - up_to((context - new).clip(min=0)))
