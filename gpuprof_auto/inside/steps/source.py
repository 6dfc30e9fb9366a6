"""Where steps come from. A step itself is the core's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpuprof_auto.inside import torch_api

Description = Mapping[str, Any]  # what a `describe` hook returns


@dataclass(slots=True)
class StepSource:
    name: str
    describe: Callable[..., Description | None]
    stage: str = "other"  # unless the description gives one
    is_continued: bool = False  # by another call, after which a probe ends the step
    idle_follows: bool = False  # the engine reports idleness, so a capture can take in the step's results
    has_work_probes: bool = False  # a `device_work` probe has been reached in one of its steps


class InferredStage(dict[str, Any]):
    """A description whose stage is a guess."""


def infer_step(*args: Any, **kwargs: Any) -> Description:
    """Guess from the token ids: `input_ids`, or else the first tensor given. Only shapes are read."""
    if (torch := torch_api.torch) is None:
        return {}
    candidates = (kwargs.get("input_ids"), *args, *kwargs.values())
    ids = next((value for value in candidates if isinstance(value, torch.Tensor)), None)
    if ids is None or ids.is_nested or not ids.dim():
        return {}
    if ids.dtype not in (torch.int32, torch.int64) or ids.dim() > 2:
        return {"batch_size": int(ids.shape[0])}
    batch_size, length = map(int, ids.shape) if ids.dim() == 2 else (1, int(ids.shape[0]))
    stage = "prefill" if length > 1 else "decode"
    return InferredStage(stage=stage, batch_size=batch_size, tokens=batch_size * length)


def infer_sizes(*args: Any, **kwargs: Any) -> Description:
    return {key: size for key, size in infer_step(*args, **kwargs).items() if key != "stage"}
