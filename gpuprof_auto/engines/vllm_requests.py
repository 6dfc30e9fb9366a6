"""A request's way through vLLM: its front end, and then its scheduler."""

import time
from typing import Any

Events = list[dict[str, Any]] | None

_FULL_CACHE = 0.9

_unanswered: set[str] = set()  # in the front end
_in_prompt: set[str] = set()  # scheduled, with a chunk still to come
_without_token: dict[str, Any] = {}  # scheduled


def sent(processor: Any, request: Any, *args: Any, **kwargs: Any) -> Events:
    if (rid := request.request_id) in processor.request_states:  # more input for a stream
        return None
    _unanswered.add(rid)
    arrived_ns = time.monotonic_ns() - int(max(time.time() - request.arrival_time, 0) * 1e9)
    return [
        {
            "id": rid,
            "event": "arrived",
            "time_ns": arrived_ns,
            "name": getattr(request, "external_req_id", None),
        },
        {"id": rid, "event": "sent", "prompt_tokens": len(request.prompt_token_ids or ()) or None},
    ]


def first_tokens_delivered(processor: Any, outputs: Any, *args: Any, **kwargs: Any) -> Events:
    if not _unanswered:
        return None
    _unanswered.difference_update(answered := _unanswered.intersection([one.request_id for one in outputs]))
    return [{"id": rid, "event": "first_token_delivered"} for rid in answered]


def delivered(processor: Any, state: Any, *args: Any, **kwargs: Any) -> Events:
    """Only the front end finds a stop string. The scheduler hears of it later, as an abort."""
    tokens = None if state.detokenizer is None else state.detokenizer.num_output_tokens()
    return [{"id": state.request_id, "event": "delivered", "output_tokens": tokens}]


def aborted(rids: list[str], *args: Any, **kwargs: Any) -> Events:
    _unanswered.difference_update(rids)
    return [{"id": rid, "event": "aborted"} for rid in rids]


def queued(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Events:
    if request.request_id in scheduler.requests:
        return None
    return [{"id": request.request_id, "event": "queued", "prompt_tokens": request.num_prompt_tokens}]


def scheduled(output: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Events:
    resumed = getattr(output.scheduled_cached_reqs, "resumed_req_ids", ())
    if not (output.scheduled_new_reqs or resumed or _in_prompt):
        return None
    cached = {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
    events = []
    for rid in (*cached, *resumed, *(rid for rid in _in_prompt if rid in output.num_scheduled_tokens)):
        request = scheduler.requests[rid]
        if request.num_computed_tokens < request.num_tokens:
            _in_prompt.add(rid)
        else:
            _in_prompt.discard(rid)
        if not request.num_output_tokens:
            _without_token[rid] = request
        name = "resumed" if request.num_output_tokens else "scheduled"
        events.append({"id": rid, "event": name, "cached_tokens": cached.get(rid)})
    return events


def first_tokens(result: Any, *args: Any, **kwargs: Any) -> Events:
    if not _without_token:
        return None
    answered = [rid for rid, request in _without_token.items() if request.num_output_tokens]
    return [{"id": _without_token.pop(rid).request_id, "event": "first_token"} for rid in answered]


def preempted(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Events:
    _in_prompt.discard(request.request_id)
    return [{"id": request.request_id, "event": "preempted"}]


def freed(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> Events:
    rid, tokens = request.request_id, request.num_output_tokens
    _in_prompt.discard(rid)
    is_aborted = request.status.name in ("FINISHED_ABORTED", "FINISHED_ERROR", "FINISHED_IGNORED")
    end = {"id": rid, "event": "aborted" if is_aborted else "finished", "output_tokens": tokens}
    was_without_token = _without_token.pop(rid, None) is not None
    return [{"id": rid, "event": "first_token"}, end] if was_without_token and tokens else [end]


def read_load(output: Any, scheduler: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    running, waiting = scheduler.get_request_counts()
    most_running = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
    cache_use, held_by = scheduler.kv_cache_manager.usage, None
    if waiting and running >= most_running:
        held_by = "limit"
    elif scheduler.waiting and output.total_num_scheduled_tokens < scheduler.max_num_scheduled_tokens:
        room = scheduler.kv_cache_manager.block_pool.get_num_free_blocks() * scheduler.cache_config.block_size
        if cache_use >= _FULL_CACHE or scheduler.waiting.peek_request().num_tokens >= room:
            held_by = "cache"
    load = {"running": running, "waiting": waiting, "most_running": most_running}
    return load | {"held_by": held_by, "cache_use": cache_use}
