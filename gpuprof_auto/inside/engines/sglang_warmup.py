"""Marking the server's own warm-up in its request ids, so that every rank can tell it from real traffic.

The mark follows the warm-up's thread or task, not a span of time: clients may already be sending.
"""

import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.patches import Patch
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope, wrap_call

_WARMUP_ID = "GPUPROF_WARMUP_"
UNREAL_REQUEST_IDS = (_WARMUP_ID, "HEALTH_CHECK")

_HTTP_CLIENTS = {"requests.sessions": "Session.request", "aiohttp.client": "ClientSession._request"}
_INFERENCE_PATHS = ("/generate", "/encode", "/v1/chat/completions")

_warming_up = ContextVar("gpuprof_warming_up", default=False)


@contextmanager
def mark_requests(*args: Any, **kwargs: Any) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_warming_up.reset, _warming_up.set(True))
        for module, method in _HTTP_CLIENTS.items():
            if module in sys.modules:
                undo.callback(Patch(sys.modules[module], method, partial(wrap_call, scope=_MarkPost())).undo)
        yield


def mark_direct_request(manager: Any, obj: Any, request: Any = None, *args: Any, **kwargs: Any) -> None:
    """Named warm-ups skip HTTP. And before 0.4 a health check had an ordinary id."""
    is_health_check = getattr(request, "scope", {}).get("path") == "/health_generate"
    if (_warming_up.get() or is_health_check) and getattr(obj, "rid", "") is None:
        obj.rid = _new_ids({name: getattr(obj, name, None) for name in ("text", "input_ids")})


class _MarkPost(Scope):
    def __init__(self) -> None:
        self._fuse = Fuse("marking the warm-up")

    def enter(self, args: Args, kwargs: Kwargs) -> None:
        if _warming_up.get():
            self._fuse.call(self._mark, args, kwargs)

    def _mark(self, args: Args, kwargs: Kwargs) -> None:
        url, body = kwargs.get("url") or args[2], kwargs.get("json")
        if str(url).endswith(_INFERENCE_PATHS) and isinstance(body, dict) and body.get("rid") is None:
            kwargs["json"] = {**body, "rid": _new_ids(body)}


def _new_ids(body: Mapping[str, Any]) -> str | list[str]:
    """One id for a single prompt, and a list of them for a batch."""
    prompts = body.get("text") or body.get("input_ids")
    if isinstance(prompts, list) and isinstance(prompts[0], str | list):
        return [_WARMUP_ID + uuid.uuid4().hex for _ in prompts]
    return _WARMUP_ID + uuid.uuid4().hex
