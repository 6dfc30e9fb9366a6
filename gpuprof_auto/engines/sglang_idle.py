"""Why SGLang's scheduler runs no batch. Its own `is_fully_idle` can block, and counts transfers as work."""

from typing import Any


def why_no_batch(scheduler: Any) -> bool | str:
    is_paused = getattr(scheduler, "_engine_paused", False) or getattr(
        getattr(scheduler, "pause_state", None), "paused", False
    )
    return "waiting" if not is_paused and _has_requests_that_could_run(scheduler) else True


def _has_requests_that_could_run(scheduler: Any) -> bool:
    if getattr(scheduler, "waiting_queue", None) or getattr(scheduler, "chunked_req", None):
        return True
    running = getattr(getattr(scheduler, "running_batch", None), "reqs", ())
    if not all(request.finished() for request in running):
        return True
    # On a decode server. Requests that are still with their prefill server do not wait for this one.
    if (without_room := getattr(scheduler, "disagg_decode_prealloc_queue", None)) is None:
        return False
    entries = without_room.queue.items() if hasattr(without_room.queue, "items") else without_room.queue
    return bool(getattr(without_room, "retracted_queue", None)) or any(e.waiting_for_input for e in entries)
