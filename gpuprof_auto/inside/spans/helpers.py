"""Spans written by hand, under the names that SGLang gives its own helpers."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.log import rings
from gpuprof_auto.inside.spans import markers
from gpuprof_auto.inside.spans.span import OpenSpan, Span
from gpuprof_auto.inside.spans.wrappers import SpanScope, wrap, wrap_descriptor
from gpuprof_auto.settings.options import Settings, load_settings

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Color = str | int | None

_settings = Fuse("NVTX", "bad-setting").call(load_settings, os.environ) or Settings()
_DISABLED = _settings.disable
_GATES = _settings.nvtx
_NO_SPAN = nullcontext()


class _Range:
    def __init__(self, span: Span) -> None:
        self._span = span
        self._opened: list[OpenSpan] = []

    def __enter__(self) -> None:
        self._opened.append(self._span.open())

    def __exit__(self, *exception: object) -> None:
        self._span.close(self._opened.pop())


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
    if (
        not (nvtx or torch_api.profiler._is_profiler_enabled or markers.is_sending or rings.is_wanted)
        or torch_api.dynamo_frame_hook()
    ):
        return _NO_SPAN
    return _Range(Span(name, color, nvtx))


def _decorator(name: str, color: _Color, nvtx: bool) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        if _DISABLED:
            return function
        scope = SpanScope(Span(name, color, nvtx))
        return cast(_Function, wrap_descriptor(function, lambda inner: wrap(inner, scope)))

    return decorate


for _helper in (_range, profile_range, operations_nvtx_range, forward_nvtx_range):
    torch_api.keep_dynamo_out_of(_helper.__code__)
