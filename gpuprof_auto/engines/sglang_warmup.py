"""Marking the server's own warm-up in its request ids, so that every rank can tell it from real traffic.

The mark follows the warm-up's thread or task, not a span of time: clients may already be sending.
"""

import functools
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_WARMUP_ID = "GPUPROF_WARMUP_"
_WARMUP_LENGTHS = (8, 1)  # in new tokens

_HTTP_CLIENTS = (("requests.sessions", "Session", "request"), ("aiohttp.client", "ClientSession", "_request"))
_INFERENCE_PATHS = ("/generate", "/encode", "/v1/chat/completions")

unreal_ids: tuple[str, ...] = (_WARMUP_ID, "HEALTH_CHECK")  # what they begin with
_awaits_rust_warmup = os.environ.get("SGLANG_RUST_SERVER", "").lower() in ("1", "true", "yes", "y", "on")
_warming_up = ContextVar("gpuprof_warming_up", default=False)


@contextmanager
def mark_requests(*args: Any, **kwargs: Any) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_warming_up.reset, _warming_up.set(True))
        for module, name, method in _HTTP_CLIENTS:
            if client := getattr(sys.modules.get(module), name, None):
                undo.callback(setattr, client, method, send := getattr(client, method))
                setattr(client, method, _marking(send))
        yield


def mark_direct_request(manager: Any, obj: Any, request: Any = None, *args: Any, **kwargs: Any) -> None:
    """Named warm-ups skip HTTP. And before 0.4 a health check had an ordinary id."""
    is_health_check = getattr(request, "scope", {}).get("path") == "/health_generate"
    if (_warming_up.get() or is_health_check) and getattr(obj, "rid", "") is None:
        obj.rid = _new_ids({name: getattr(obj, name, None) for name in ("text", "input_ids")})


def notice_rust_warmup(scheduler: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    """The Rust server sends its warm-up with an ordinary id. It is the first short, greedy request."""
    global unreal_ids, _awaits_rust_warmup
    if not _awaits_rust_warmup or request.rid.startswith(unreal_ids):
        return
    if scheduler.server_args.skip_server_warmup:
        _awaits_rust_warmup = False
    elif (sampling := request.sampling_params).top_k == 1 and sampling.max_new_tokens in _WARMUP_LENGTHS:
        unreal_ids, _awaits_rust_warmup = (*unreal_ids, request.rid), False


def _marking(send: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(send)
    def mark_and_send(*args: Any, **kwargs: Any) -> Any:
        url, body = args[2] if len(args) > 2 else kwargs.get("url"), kwargs.get("json")
        is_inference = str(url).endswith(_INFERENCE_PATHS) and isinstance(body, dict)
        if _warming_up.get() and is_inference and kwargs["json"].get("rid") is None:
            kwargs["json"] = {**kwargs["json"], "rid": _new_ids(kwargs["json"])}
        return send(*args, **kwargs)

    return mark_and_send


def _new_ids(body: Mapping[str, Any]) -> str | list[str]:
    """One id for a single prompt, and a list of them for a batch."""
    prompts = body.get("text") or body.get("input_ids")
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
        return [_WARMUP_ID + uuid.uuid4().hex for _ in prompts]
    return _WARMUP_ID + uuid.uuid4().hex
