"""What SGLang's scheduler is doing. Nothing here reads a tensor, which would sync the device."""

from functools import partial
from typing import Any

from . import sglang_rank, sglang_warmup
from .sglang_drafts import describe_drafts
from .sglang_group import describe_in_group
from .sglang_idle import why_no_batch

# None for a batch that does no work. The reader of traces uses this table too.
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
    "IDLE": None,
    "DUMMY_FIRST": None,
    "PREBUILT": None,
}

_passes_since_batch = 0


def has_run_no_batch(scheduler: Any, *args: Any, **kwargs: Any) -> bool | str:
    """Every loop, paused or not, handles its input once a pass."""
    global _passes_since_batch
    _passes_since_batch += 1
    # A pipeline visits one micro-batch a pass, and some are empty while it is busy.
    return (
        _passes_since_batch > 1
        and _passes_since_batch
        > (getattr(scheduler, "pp_loop_size", None) or getattr(scheduler, "pp_size", 1))
        and why_no_batch(scheduler)
    )


def describe_batch(scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    global _passes_since_batch
    mode = batch.forward_mode._name_  # read before the call: speculative workers overwrite it
    has_drafts = getattr(scheduler, "draft_worker", None) is not None
    context: Any = getattr(batch, "seq_lens_sum", False)
    if context is None and mode == "DECODE" and not has_drafts:
        context = partial(getattr, batch, "seq_lens_sum")  # the forward works it out, and leaves it there
        is_real = (requests := batch.reqs) and not str(requests[0].rid).startswith(sglang_warmup.unreal_ids)
        if is_real and not sglang_rank.shares_collectives:  # most steps
            _passes_since_batch, size = 0, len(requests)
            return {"stage": "decode", "mode": mode, "batch_size": size, "tokens": size, "context": context}
    elif type(context) is not int:
        context = _context_of(batch.reqs)
    if mode == "PREBUILT":  # it has no forward, but may run an idle batch inside
        _passes_since_batch = 0
        return None
    if mode == "EXTEND" and getattr(batch, "decoding_reqs", None) is batch.reqs:
        mode = "DECODE"  # run as an extend, so that it can replay the same graph as a peer's prefill
    step = _describe(mode, batch, context)
    if mode == "DECODE" and has_drafts:
        step |= describe_drafts(scheduler, len(batch.reqs))
    return describe_in_group(step, batch) if sglang_rank.shares_collectives else step


def describe_prefill_batch(server: Any, batch: Any) -> dict[str, Any]:
    tokens = sum(request.extend_input_len for request in batch.reqs)
    return _describe("EXTEND", batch, _context_of(batch.reqs)) | {"tokens": tokens}


def describe_decode_batch(server: Any, batch: Any) -> dict[str, Any]:
    return _describe("DECODE", batch, _context_of(batch.reqs))


def _describe(mode: str, batch: Any, context: Any) -> dict[str, Any]:
    global _passes_since_batch
    _passes_since_batch = 0
    stage, requests, is_real = STAGE_OF_MODE.get(mode, "other"), batch.reqs, False
    # extend_num_tokens keeps its prefill value during decode.
    extend_tokens = None if stage == "decode" else getattr(batch, "extend_num_tokens", None)
    if stage:
        for request in requests:
            if is_real := not str(request.rid).startswith(sglang_warmup.unreal_ids):
                break
    return {
        "stage": stage or "other",
        "mode": mode,
        "batch_size": len(requests),
        "tokens": len(requests) if extend_tokens is None else int(extend_tokens),
        "context": context,
        "warmup": not is_real,
    }


def _context_of(requests: list[Any]) -> int:
    return sum([len(request.origin_input_ids) + len(request.output_ids) for request in requests])


def is_target_model(graph_runner: Any, *args: Any, **kwargs: Any) -> bool:
    return not getattr(graph_runner.model_runner, "is_draft_worker", False)


def loaded_model(result: None, runner: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    cache_dtype = getattr(getattr(runner, "server_args", None), "kv_cache_dtype", None)
    return {"model": runner.model, "cache_dtype": cache_dtype}


def server_settings(runner: Any, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    if (given := getattr(runner, "server_args", None)) is None:
        return None
    names = getattr(given, "__struct_fields__", None) or vars(given)
    return {name: getattr(given, name) for name in names}


def operation_name(debug_name: str, **kwargs: Any) -> str:
    return debug_name
