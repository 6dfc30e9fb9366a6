"""The wrapper for a plain span, which is most of what runs on a server's hot path.

It is compiled with the function's own parameters, since `*args, **kwargs` would cost half as much again.
"""

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.log import rings
from gpuprof_auto.inside.spans import markers
from gpuprof_auto.inside.spans.span import Span

# Its own names end in two underscores, to keep clear of the parameters'.
_TEMPLATE = """
def wrap(function__, span__):
    def spanned({parameters}):
        if torch_api__.is_dynamo_tracing():
            return function__({arguments})
        if (
            span__.nvtx or torch_api__.profiler._is_profiler_enabled
            or markers__.is_sending or rings__.is_pending
        ):
            if torch_api__.dynamo_frame_hook():
                return function__({arguments})
            opened__ = span__.open()
            try:
                return function__({arguments})
            finally:
                span__.close(opened__)
        if (slots__ := rings__.span_slots) is None or (name__ := span__.log_name) is None:
            return function__({arguments})
        # rings.open_span and rings.close, written out.
        slot__, thread__, start__ = next__(slots__), rings__.this_thread(), rings__.now_ns()
        rings__.pack_span(rings__.memory, slot__, 0, thread__, name__, start__)
        try:
            return function__({arguments})
        finally:
            rings__.pack_span(rings__.memory, slot__, rings__.now_ns(), thread__, name__, start__)

    return spanned
"""
_ANY_ARGUMENTS = "*args, **kwargs"


def wrap_in_span(function: Callable[..., Any], span: Span) -> Callable[..., Any]:
    if not inspect.isfunction(function):
        return _compile(_ANY_ARGUMENTS, _ANY_ARGUMENTS)(function, span)
    spanned = _compile(*_parameters_and_arguments(function.__code__))(function, span)
    spanned.__defaults__, spanned.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return spanned


def _parameters_and_arguments(code: CodeType) -> tuple[str, str]:
    names, rest, keywords = inspect.getargs(code)
    positional, keyword_only = names[: code.co_argcount], names[code.co_argcount :]
    starred, double_starred = [f"*{rest}"] * bool(rest), [f"**{keywords}"] * bool(keywords)
    parameters = [*positional, *(starred or ["*"] * bool(keyword_only)), *keyword_only, *double_starred]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    arguments = [*positional, *starred, *(f"{name}={name}" for name in keyword_only), *double_starred]
    return ", ".join(parameters), ", ".join(arguments)


@functools.cache
def _compile(parameters: str, arguments: str) -> Callable[[Callable[..., Any], Span], Callable[..., Any]]:
    namespace: dict[str, Any] = {
        "torch_api__": torch_api,
        "markers__": markers,
        "rings__": rings,
        "next__": next,
    }
    exec(
        compile(_TEMPLATE.format(parameters=parameters, arguments=arguments), "<gpuprof span>", "exec"),
        namespace,
    )
    torch_api.keep_dynamo_out_of(namespace["wrap"](None, None).__code__)
    return namespace["wrap"]  # type: ignore[no-any-return]
