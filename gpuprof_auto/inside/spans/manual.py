"""Spans written by hand, under the names that SGLang gives its own helpers."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

from gpuprof_auto.inside import core, torch_api
from gpuprof_auto.inside.core.conditions import LOGGING, TRACING
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans.span import Span
from gpuprof_auto.inside.wrapping.wrappers import wrap, wrap_descriptor
from gpuprof_auto.settings.options import Settings, load_settings

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Color = str | int | None

_JOURNAL = Journal()  # they work without a session, and may be made before there is one
_SETTINGS = Guard(_JOURNAL, "NVTX", "bad-setting").call(load_settings, os.environ) or Settings()
_DISABLED = _SETTINGS.disable
_GATES = _SETTINGS.nvtx
_NO_SPAN = nullcontext()


class _Range:
    def __init__(self, span: Span) -> None:
        self._scopes = (span,)
        self._entered: list[core.Entered] = []

    def __enter__(self) -> None:
        self._entered.append(core.enter(self._scopes, 0))

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().leave()


def profile_range(
    debug_name: str, *, color: _Color = None, nvtx_enabled: bool = False
) -> AbstractContextManager[None]:
    """A span around a `with` block.

    It is a torch annotation while any torch profiler runs, and an NVTX range if `nvtx_enabled` or
    the `user` NVTX group is on. Under torch.compile it does nothing.
    """
    return _range(debug_name, color, nvtx_enabled or "user" in _GATES)


def profile_method(
    debug_name: str, *, color: _Color = None, nvtx_enabled: bool = False
) -> Callable[[_Function], _Function]:
    """`profile_range` as a decorator, for functions, methods, coroutines and generators."""
    return _decorator(debug_name, color, nvtx_enabled or "user" in _GATES)


def scheduler_nvtx_method(
    debug_name: str, *, color: _Color = None, nvtx_enabled: bool = "scheduler" in _GATES
) -> Callable[[_Function], _Function]:
    """`profile_method`, with NVTX when the `scheduler` group is on."""
    return _decorator(debug_name, color, nvtx_enabled)


def operations_nvtx_range(
    debug_name: str, *, color: _Color = None, nvtx_enabled: bool = "operations" in _GATES
) -> AbstractContextManager[None]:
    """`profile_range`, with NVTX when the `operations` group is on."""
    return _range(debug_name, color, nvtx_enabled)


def forward_nvtx_range(
    debug_name: str, *, color: _Color = None, nvtx_enabled: bool = "forward" in _GATES
) -> AbstractContextManager[None]:
    """`profile_range`, with NVTX when the `forward` group is on."""
    return _range(debug_name, color, nvtx_enabled)


def _range(name: str, color: _Color, nvtx: bool) -> AbstractContextManager[None]:
    if torch_api.is_dynamo_tracing() or _DISABLED:
        return _NO_SPAN
    if not (nvtx or core.holds(TRACING | LOGGING)) or torch_api.dynamo_frame_hook():
        return _NO_SPAN
    return _Range(_span(str(name), color, nvtx))


@functools.lru_cache(maxsize=1024)
def _span(name: str, color: _Color, nvtx: bool) -> Span:
    return core.shielded(Span, name, _JOURNAL, color, nvtx)


def _decorator(name: str, color: _Color, nvtx: bool) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        if _DISABLED:
            return function
        scopes = [_span(str(name), color, nvtx)]
        return cast(_Function, wrap_descriptor(function, lambda inner: wrap(inner, scopes)))

    return decorate


for _helper in (_range, profile_range, operations_nvtx_range, forward_nvtx_range):
    torch_api.keep_dynamo_out_of(_helper.__code__)
if core.why_not_native:
    torch_api.keep_dynamo_out_of(core.holds.__code__)
