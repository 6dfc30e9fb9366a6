"""What one step holds, and the name of its span."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuprof_auto.inside import torch_api
from gpuprof_auto.rundir.names import step_label
from gpuprof_auto.settings.windows import STAGES


class Step(NamedTuple):
    stage: str
    batch_size: int | None = None
    tokens: int | None = None
    mode: str | None = None  # the engine's word for it, if that says more than the stage
    is_real: bool = True  # False for warm-up, health checks and empty batches
    is_inferred: bool = False
    engine_reports_idle: bool = False  # so a capture can run on past the step, to take in its results
    is_continued: bool = False  # by another call, after which the engine's hook calls `finish`
    context: int | None = None  # the tokens that its requests attend to, in all
    marks_device_work: bool = False  # its GPU work is on the stream of a `device_work` probe

    @property
    def label(self) -> str:
        return step_label(self.stage, self.batch_size, self.tokens, self.mode)


def step_from_description(description: Mapping[str, Any], default_stage: str) -> Step:
    """Check what a probe's `describe` function returned."""
    stage = description.get("stage", default_stage)
    sizes = [description.get(key) for key in ("batch_size", "tokens", "context")]
    if stage not in STAGES:
        raise ValueError(f"describe gave a stage other than {', '.join(STAGES)}")
    if not all(size is None or (type(size) is int and 0 <= size < 2**40) for size in sizes):
        # int(tensor) would sync.
        raise TypeError("describe must give batch_size, tokens and context as plain int")
    return Step(stage, sizes[0], sizes[1], is_real=not description.get("warmup"), context=sizes[2])


def infer_step(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Step:
    """Guess from the token ids: `input_ids`, or else the first tensor given. Only shapes are read."""
    torch = torch_api.torch
    if torch is None:
        return Step("other")
    candidates = (kwargs.get("input_ids"), *args, *kwargs.values())
    ids = next((value for value in candidates if isinstance(value, torch.Tensor)), None)
    if ids is None or ids.is_nested or not ids.dim():
        return Step("other")
    if ids.dtype not in (torch.int32, torch.int64) or ids.dim() > 2:
        return Step("other", int(ids.shape[0]))
    batch_size, length = map(int, ids.shape) if ids.dim() == 2 else (1, int(ids.shape[0]))
    return Step("prefill" if length > 1 else "decode", batch_size, batch_size * length, is_inferred=True)
