"""What vLLM's worker is doing, from the scheduler's output. That holds plain Python values only."""

import re
import sys
from typing import Any

from . import vllm_rank
from .vllm_drafts import describe_drafts

_WARMUP_ID = re.compile(r"_(\w+_)?warmup")  # _warmup_0_, _context_warmup_0_, _v2_mixed_warmup
_MOST_IN_FLIGHT = 64

_prompt_lengths: dict[str, int] = {}
# For each plain decode in flight, what its next would look like, and the context so far.
_next_decodes: dict[tuple[int, str, int], int] = {}


def loaded_model(result: None, worker: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return {"model": worker.get_model(), "cache_dtype": worker.vllm_config.cache_config.cache_dtype}


def engine_settings(worker: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    parts = ("model", "cache", "parallel", "scheduler", "compilation", "speculative", "attention", "lora")
    configs = {part: getattr(worker.vllm_config, f"{part}_config", None) for part in parts}
    return {
        f"{part}.{name}": value
        for part, config in configs.items()
        for name, value in getattr(config, "__dict__", {}).items()
    }


def has_output(output: Any, *args: Any, **kwargs: Any) -> bool:
    return output is not None


def runs_full_graph(*args: Any, **kwargs: Any) -> bool:
    context = sys.modules["vllm.forward_context"].get_forward_context()
    return bool(context.cudagraph_runtime_mode._name_ == "FULL")


def describe_batch(worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    requests, tokens = scheduler_output.num_scheduled_tokens, scheduler_output.total_num_scheduled_tokens
    running = scheduler_output.scheduled_cached_reqs
    # Requests join at the end. So with the same count, and the same last one a token on, none came or went.
    is_plain = tokens and tokens == len(requests) == len(running.req_ids)
    state = (tokens, running.req_ids[-1], running.num_computed_tokens[-1]) if is_plain else None
    if scheduler_output.finished_req_ids:
        _next_decodes.clear()
    if state in _next_decodes:
        context = _next_decodes.pop(state) + tokens
        step = {"stage": "decode", "batch_size": tokens, "tokens": tokens, "context": context}
    else:
        step = _describe_by_walking(scheduler_output)
        if not tokens:
            return None
        if not state or len(_next_decodes) > _MOST_IN_FLIGHT:
            _next_decodes.clear()
        if step["warmup"] or step["stage"] != "decode":
            state = None
    if state:
        _next_decodes[tokens, state[1], state[2] + 1] = step["context"]
    if vllm_rank.group:
        step["group"] = vllm_rank.group
    return step


def _describe_by_walking(scheduler_output: Any) -> dict[str, Any]:
    """The token count does not give the stage: a prompt may have one, and a speculative decode several."""
    requests, tokens = scheduler_output.num_scheduled_tokens, scheduler_output.total_num_scheduled_tokens
    new, running = scheduler_output.scheduled_new_reqs, scheduler_output.scheduled_cached_reqs
    prefills = len(new) - _prefilled_elsewhere(scheduler_output) + _later_prompt_chunks(scheduler_output)
    drafts = scheduler_output.scheduled_spec_decode_tokens
    return {
        "stage": "decode" if not prefills else "prefill" if prefills == len(requests) else "mixed",
        "batch_size": len(requests),
        "tokens": tokens,
        "context": tokens + sum(r.num_computed_tokens for r in new) + sum(running.num_computed_tokens),
        "warmup": bool(_WARMUP_ID.match(next(iter(requests), ""))),
        **(describe_drafts(drafts) if drafts else {}),
    }


def _prefilled_elsewhere(scheduler_output: Any) -> int:
    """A connector loads all of a new request's prompt but its last token."""
    if getattr(scheduler_output, "kv_connector_metadata", None) is None or vllm_rank.role == "prefill":
        return 0
    return sum(
        0 < request.num_computed_tokens == len(request.prompt_token_ids or ()) - 1
        for request in scheduler_output.scheduled_new_reqs
    )


def _later_prompt_chunks(scheduler_output: Any) -> int:
    running = scheduler_output.scheduled_cached_reqs
    if hasattr(running, "num_output_tokens"):
        tokens, drafts = scheduler_output.num_scheduled_tokens, scheduler_output.scheduled_spec_decode_tokens
        if scheduler_output.total_num_scheduled_tokens == len(tokens):
            return int(running.num_output_tokens.count(0))
        # After preemption, a request that has output computes its whole context again.
        progress = zip(running.req_ids, running.num_output_tokens, strict=True)
        return sum(not output or tokens[name] > 1 + len(drafts.get(name, ())) for name, output in progress)
    for request_id in scheduler_output.finished_req_ids:
        _prompt_lengths.pop(request_id, None)
    for request in scheduler_output.scheduled_new_reqs:
        _prompt_lengths[request.req_id] = len(request.prompt_token_ids or ())
    progress = zip(running.req_ids, running.num_computed_tokens, strict=True)
    return sum(computed < _prompt_lengths.get(request_id, 0) for request_id, computed in progress)
