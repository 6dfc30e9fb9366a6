"""A request's way through SGLang's scheduler. None of the request hooks runs in a plain decode step."""

from typing import Any

from . import sglang_rank, sglang_warmup

Events = list[dict[str, Any]] | None


def event(name: str, rid: str, role: str | None, **values: Any) -> dict[str, Any]:
    """A prefill server and a decode server may know a request by the same id."""
    return {"id": f"{role} {rid}" if role else rid, "name": rid, "event": name, **values}


def queued(scheduler: Any, req: Any, *args: Any, **kwargs: Any) -> Events:
    if not _is_followed(req) or req.is_retracted:
        return None
    return [_event("queued", req, prompt_tokens=len(req.origin_input_ids))]


def scheduled(result: None, batch: Any, *args: Any, **kwargs: Any) -> Events:
    return [
        _event("resumed" if req.output_ids else "scheduled", req, cached_tokens=req.cached_tokens)
        for req in batch.reqs
        if _is_followed(req)
    ]


def prefilled_elsewhere(result: None, batch: Any, *args: Any, **kwargs: Any) -> Events:
    """On a decode server, a request comes with its first token."""
    return [
        _event(name, req) for req in batch.reqs if _is_followed(req) for name in ("scheduled", "first_token")
    ]


def first_tokens(returned: None, processor: Any, batch: Any, *args: Any, **kwargs: Any) -> Events:
    return [
        _event("first_token", req, time_ns=int(_first_token_s(req) * 1e9))
        for req in batch.reqs
        if len(req.output_ids) == 1 and _is_followed(req)
    ]


def retracted(req: Any) -> Events:
    return [_event("preempted", req)] if _is_followed(req) else None


def released(owner: Any, req: Any, *args: Any, **kwargs: Any) -> Events:
    """Before 1.0, a retraction comes this way too."""
    if not _is_followed(req) or not req.finished():
        return None
    name = "aborted" if type(req.finished_reason).__name__ == "FINISH_ABORT" else "finished"
    return [_event(name, req, output_tokens=getattr(req, "finished_len", None) or len(req.output_ids))]


def cache_released(req: Any, tree_cache: Any, *args: Any, **kwargs: Any) -> Events:
    return released(tree_cache, req)


def given_up(retirer: Any, req: Any, *args: Any, **kwargs: Any) -> Events:
    return [_event("aborted", req, output_tokens=len(req.output_ids))] if _is_followed(req) else None


def read_load(plan: Any, scheduler: Any, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    if not sglang_rank.follows_requests or not hasattr(scheduler, "_add_request_to_queue"):
        return None
    slots, waiting = scheduler.req_to_token_pool, len(scheduler.waiting_queue)
    running, cap = slots.size - slots.available_size(), getattr(scheduler, "get_max_running_requests", None)
    most_running = cap() if cap else scheduler.max_running_requests
    held_by = None
    if waiting:
        held_by = "limit" if running >= most_running else _held_by(plan, scheduler)
    load = {"running": running, "waiting": waiting, "most_running": most_running, "held_by": held_by}
    return load | {"cache_use": _cache_use(scheduler)}


def _held_by(plan: Any, scheduler: Any) -> str | None:
    """The scheduler marks its batch as full for any of three reasons: the limit, the cache or adapters."""
    running, batch = (
        getattr(plan, "running_batch", scheduler.running_batch),
        getattr(plan, "batch_to_run", plan),
    )
    admitted = len(batch.reqs) if batch is not None and not batch.forward_mode.is_decode() else 0
    if scheduler.get_num_allocatable_reqs(len(running.reqs) + admitted) <= 0:  # of a pipeline's micro-batch
        return "limit"
    is_full = running.batch_is_full and not getattr(scheduler, "enable_lora", False)
    return "cache" if is_full or getattr(scheduler, "prefill_admission_no_token", False) else None


def _cache_use(scheduler: Any) -> float:
    """Prefixes that can be evicted count as free."""
    observer = getattr(scheduler, "pool_stats_observer", scheduler)
    if hasattr(observer, "get_pool_stats"):
        return float(observer.get_pool_stats().full_token_usage)
    if any(getattr(scheduler, f"is_hybrid{kind}", False) for kind in ("", "_gdn", "_swa", "_ssm")):
        return -1.0  # each kind of layer has a pool of its own
    free = scheduler.token_to_kv_pool_allocator.available_size() + scheduler.tree_cache.evictable_size()
    return float(1 - free / scheduler.max_total_num_tokens)


def _first_token_s(req: Any) -> float:
    """0 where the engine has no stamp of its own."""
    return float(getattr(getattr(req, "time_stats", None), "prefill_finished_time", 0))


def _is_followed(req: Any) -> bool:
    return sglang_rank.follows_requests and not req.rid.startswith(sglang_warmup.unreal_ids)


def _event(name: str, req: Any, **values: Any) -> dict[str, Any]:
    return event(name, req.rid, sglang_rank.role, **values)
