"""A request's way into and out of SGLang's tokenizer manager."""

import time
from typing import Any

from . import sglang_warmup
from .sglang_requests import Events, event

_MOST_STREAMS = 1 << 16

_unanswered_streams: set[str] = set()


def sent(manager: Any, *args: Any, **kwargs: Any) -> Events:
    """One request or a batch. Before 0.5.10 they follow the client's own object, and then their wall time."""
    requests, events = args[0] if len(args) == 1 else args[1], []
    if len(_unanswered_streams) > _MOST_STREAMS:  # their clients went away
        _unanswered_streams.clear()
    for request in requests if isinstance(requests, list) else [requests]:
        if not request.rid.startswith(sglang_warmup.unreal_ids):
            arrived_ns = _arrival_ns(manager.rid_to_state.get(request.rid), args[-1])
            events.append(_event("arrived", request.rid, manager, time_ns=arrived_ns))
            events.append(
                _event("sent", request.rid, manager, prompt_tokens=len(request.input_ids or ()) or None)
            )
            if getattr(request, "stream", False):
                _unanswered_streams.add(request.rid)
    return events


def delivered(result: None, manager: Any, output: Any, *args: Any, **kwargs: Any) -> Events:
    """It runs for every batch of tokens, so it walks one only where a request begins or ends."""
    events = []
    if _unanswered_streams:
        _unanswered_streams.difference_update(answered := _unanswered_streams.intersection(output.rids))
        events += [_event("first_token_delivered", rid, manager) for rid in answered]
    if any(output.finished_reasons):
        events += [
            _event("aborted" if reason.get("type") == "abort" else "delivered", rid, manager)
            for rid, reason in zip(output.rids, output.finished_reasons, strict=True)
            if reason and not rid.startswith(sglang_warmup.unreal_ids)
        ]
    return events or None


def aborted(manager: Any, notice: Any, *args: Any, **kwargs: Any) -> Events:
    _unanswered_streams.discard(notice.rid)
    return [_event("aborted", notice.rid, manager)] if notice.rid in manager.rid_to_state else None


def _arrival_ns(state: Any, wall_time_s: object) -> int:
    if created_s := getattr(getattr(state, "time_stats", None), "created_time", 0):
        return int(created_s * 1e9)
    age_s = time.time() - wall_time_s if isinstance(wall_time_s, float) else 0
    return time.monotonic_ns() - int(max(age_s, 0) * 1e9)


def _event(name: str, rid: str, manager: Any, **values: Any) -> dict[str, Any]:
    mode = getattr(getattr(manager, "disaggregation_mode", None), "value", None)
    return event(name, rid, mode if mode in ("prefill", "decode") else None, **values)
