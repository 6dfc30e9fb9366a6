"""What SGLang's scheduler is doing. Nothing here reads a tensor, which would sync the device."""

from typing import Any

from gpuprof_auto.inside.engines.sglang_rank import read_rank
from gpuprof_auto.inside.engines.sglang_warmup import UNREAL_REQUEST_IDS
from gpuprof_auto.inside.guard import warn
from gpuprof_auto.inside.spans.layers import layers
from gpuprof_auto.inside.steps.step import Step
from gpuprof_auto.inside.steps.stepper import stepper

# By name: the numbers shift between versions, and is_prefill() is true for speculative decoding.
STAGE_OF_MODE = {
    "PREFILL": "prefill",
    "EXTEND": "prefill",
    "SPLIT_PREFILL": "prefill",
    "DECODE": "decode",
    "TARGET_VERIFY": "decode",
    "DRAFT_EXTEND": "decode",
    "DRAFT_EXTEND_V2": "decode",
    "MIXED": "mixed",
}
_MODES_WITHOUT_WORK = ("IDLE", "DUMMY_FIRST", "PREBUILT")

_passes_since_batch = 0


def count_loop_pass(scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Every loop, paused or not, handles its input once a pass; so passes without a batch mean idle."""
    global _passes_since_batch
    if not stepper.is_worker:
        stepper.become_worker(read_rank(scheduler), "sglang")
    # A pipeline visits one micro-batch a pass, and some are empty while it is busy.
    if _passes_since_batch >= (getattr(scheduler, "pp_loop_size", None) or getattr(scheduler, "pp_size", 1)):
        stepper.idle()
    _passes_since_batch += 1


def describe_batch(scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Step:
    # Read before the call: speculative workers overwrite the mode.
    return _describe(
        batch.forward_mode.name,
        batch.reqs,
        getattr(batch, "extend_num_tokens", None),
        getattr(batch, "seq_lens_sum", None),
    )


def describe_prefill_batch(server: Any, batch: Any) -> Step:
    return _describe("EXTEND", batch.reqs, sum(request.extend_input_len for request in batch.reqs))


def describe_decode_batch(server: Any, batch: Any) -> Step:
    return _describe("DECODE", batch.reqs, None)


def _describe(mode: str, requests: list[Any], extend_tokens: Any, context: Any = None) -> Step:
    global _passes_since_batch
    _passes_since_batch = 0
    stage = STAGE_OF_MODE.get(mode, "other")
    # extend_num_tokens keeps its prefill value during decode.
    tokens = len(requests) if stage == "decode" or extend_tokens is None else int(extend_tokens)
    is_real = False
    for request in () if mode in _MODES_WITHOUT_WORK else requests:
        if is_real := not str(request.rid).startswith(UNREAL_REQUEST_IDS):
            break
    if type(context) is not int:
        context = sum([len(request.origin_input_ids) + len(request.output_ids) for request in requests])
    return Step(
        stage,
        len(requests),
        tokens,
        mode,
        is_real,
        engine_reports_idle=True,
        context=context,
        marks_device_work=True,
    )


def count_graph_replay(*args: Any, **kwargs: Any) -> None:
    stepper.count_graph_replay()


def name_layers(result: None, runner: Any, *args: Any, **kwargs: Any) -> None:
    layers.add_model(runner.model)


def operation_name(debug_name: str, **kwargs: Any) -> str:
    return debug_name


def warn_of_forward_thread(*args: Any, **kwargs: Any) -> None:
    if stepper.capturer.is_needed:
        warn(
            "forward-thread",
            "this SGLang runs the forward on another thread, so a capture misses its operators and spans"
            " (not its kernels): start it with --disable-overlap-schedule to see them",
        )
