"""A request's way through Transformers' continuous batching."""

import time
from typing import Any

from .transformers import describe_request, entries_with_prompts

Events = list[dict[str, Any]] | None

_is_first_rank = True  # every tensor-parallel rank runs the same scheduler
_without_token: dict[str, Any] = {}
_preempted: set[str] = set()


def remember_rank(manager: Any, *args: Any, **kwargs: Any) -> None:
    global _is_first_rank
    _is_first_rank = getattr(manager, "is_tp_driver", True)


def queued(scheduler: Any, state: Any, *args: Any, **kwargs: Any) -> Events:
    if not _is_first_rank or (rid := state.request_id) in _preempted:
        return None
    if hasattr(state, "initial_tokens"):
        prompt, arrived_ns = state.initial_tokens, int(state.created_time * 1e9)
    else:  # before 5.0, the stamp is the wall clock's
        prompt, arrived_ns = (
            state.prompt_ids,
            time.monotonic_ns() - int((time.time() - state.created_time) * 1e9),
        )
    return [
        {"id": rid, "event": "arrived", "time_ns": arrived_ns},
        {"id": rid, "event": "queued", "prompt_tokens": len(prompt)},
    ]


def scheduled(manager: Any, *args: Any, **kwargs: Any) -> Events:
    if not _is_first_rank:
        return None
    events = []
    for entry in entries_with_prompts(manager):
        state, (is_prefill, tokens) = getattr(entry, "state", entry), describe_request(entry)
        if is_prefill:
            _without_token[state.request_id] = state
            cached = max(state.position_offset - tokens, 0)
            events.append({"id": state.request_id, "event": "scheduled", "cached_tokens": cached})
    if _preempted:  # one whose cache was kept on the CPU comes back without a prefill
        _preempted.difference_update(
            resumed := _preempted & manager.batch_processor.scheduler.active_requests.keys()
        )
        events += [{"id": rid, "event": "resumed"} for rid in resumed]
    return events or None


def first_tokens(result: None, *args: Any, **kwargs: Any) -> Events:
    if not _without_token:
        return None
    answered = [rid for rid, state in _without_token.items() if state.generated_len()]
    return [{"id": _without_token.pop(rid).request_id, "event": "first_token"} for rid in answered]


def left(scheduler: Any, request_id: str, *args: Any, **kwargs: Any) -> Events:
    if not _is_first_rank or (state := scheduler.active_requests.get(request_id)) is None:
        return None
    had_no_token = _without_token.pop(request_id, None) is not None
    events = [{"id": request_id, "event": "first_token"}] if had_no_token and state.generated_len() else []
    if getattr(state, "lifespan", (0, 0))[1] < 0:  # it has not ended
        _preempted.add(request_id)
        return [*events, {"id": request_id, "event": "preempted"}]
    return [*events, _end("aborted" if state.status.name == "FAILED" else "finished", state)]


def cancelled(scheduler: Any, *args: Any, **kwargs: Any) -> Events:
    if not _is_first_rank or not scheduler._requests_to_cancel:
        return None
    known = scheduler.waiting_requests | scheduler.active_requests
    return [_end("aborted", known[rid]) for rid in list(scheduler._requests_to_cancel) if rid in known]


def failed(router: Any, state: Any, *args: Any, **kwargs: Any) -> Events:
    return [_end("aborted", state)] if _is_first_rank else None


def read_load(has_batch: bool, processor: Any, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    if not _is_first_rank:
        return None
    scheduler, cache = processor.scheduler, processor.cache
    running, waiting = len(scheduler.active_requests), len(scheduler.waiting_requests)
    most_running = getattr(scheduler, "max_requests_per_batch", None)
    if hasattr(cache, "compute_free_capacity"):
        cache_use = 1 - cache.compute_free_capacity()
    else:
        cache_use = 1 - cache.get_num_free_blocks() / cache.num_blocks
    held_by = None
    if waiting and most_running and running >= most_running:
        held_by = "limit"
    elif waiting and (_is_blocked(scheduler) or 1 - cache_use <= getattr(scheduler, "safety_margin", 0)):
        held_by = "cache"
    load = {"running": running, "waiting": waiting, "most_running": most_running}
    return load | {"held_by": held_by, "cache_use": cache_use}


def _is_blocked(scheduler: Any) -> bool:
    """After a preemption, until a request ends."""
    return bool(getattr(scheduler, "block_new_requests", False))


def _end(name: str, state: Any) -> dict[str, Any]:
    """A preempted request may have begun anew, with what it had generated as part of its prompt."""
    _without_token.pop(state.request_id, None)
    _preempted.discard(state.request_id)
    prompt_tokens = getattr(state, "_true_initial_tokens", 0)
    earlier = len(state.initial_tokens) - prompt_tokens if prompt_tokens else 0
    return {"id": state.request_id, "event": name, "output_tokens": earlier + state.generated_len()}
