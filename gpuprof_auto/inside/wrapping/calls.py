"""The wrapper around one call, which is most of what runs on a server's hot path.

It is a real function, since torch.compile, pickle and inspect all want one. The core does its work.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from gpuprof_auto.inside import core, torch_api
from gpuprof_auto.inside.wrapping.scope import Function, Scope

# Its own names end in two underscores, to keep clear of the parameters'.
_TEMPLATE = """
def wrap(function__, scopes__, result_scopes__, leading__):
    span__ = scopes__ and scopes__[0]

    def {name}({parameters}):
        if torch_api__.is_dynamo_tracing():
            return function__({arguments})
        {shortcut}
        entered__ = core__.enter(scopes__, 1, {shown})
        try:
            result__ = function__({arguments})
        finally:
            entered__.leave()
        {afterwards}
        return result__

    return {name}
"""
_NOTIFY = "core__.enter(result_scopes__, 0, result__, {shown}).leave()"
_REPLACE = f"if (replacement__ := {_NOTIFY}) is not None: return replacement__"

# `enter` and `leave` of the twin, written out for one span that nothing traces.
_TWIN_SHORTCUT = """
        if not (span__.when & twin__.conditions or twin__.profiler_namespace["_is_profiler_enabled"]):
            if (
                rings__.claim is None or (name__ := span__.code) < 0
                or not (slot__ := next__(rings__.span_slots, 0) or rings__.take_span_slot())
            ):
                return function__({arguments})
            log__ = rings__.memory
            rings__.pack_span(log__, slot__, 0, thread__ := get_ident__(), name__, start__ := now_ns__())
            try:
                return function__({arguments})
            finally:
                rings__.pack_span(log__, slot__, now_ns__(), thread__, name__, start__)
"""
_ANY_ARGUMENTS = "*args, **kwargs"
_NAMESPACE: dict[str, Any] = {"torch_api__": torch_api, "core__": core}

if core.why_not_native:
    from gpuprof_auto.inside.core.twin import rings, scopes, shield

    _NAMESPACE |= {"twin__": scopes, "rings__": rings, "next__": next}
    _NAMESPACE |= {f"{name}__": vars(rings)[name] for name in ("get_ident", "now_ns")}
    for _function in (rings.take_span_slot, scopes.Entered.__enter__, scopes.enter_each):
        torch_api.keep_dynamo_out_of(_function.__code__, with_callees=True)
    for _code in shield.entry_points:  # `enter` must still see that it is inside a compiled call
        torch_api.keep_dynamo_out_of(_code, with_callees=_code is not scopes.enter.__code__)


def wrap_call(
    function: Function,
    scopes: Sequence[Scope],
    result_scopes: Sequence[Scope] = (),
    leading: tuple[Any, ...] | None = None,
) -> Function:
    """Hooks get the arguments just as the caller gave them, after `leading` if a call returned `function`."""
    name, parameters, arguments = "scoped", _ANY_ARGUMENTS, _ANY_ARGUMENTS
    if leading is None and getattr(function, "__name__", None) == torch_api.MODULE_CALL_NAME:
        # With stacks on, torch's profiler reads `self` from every frame that runs the code of
        # Module.__call__. So it needs that name, and code that no other wrapper shares, or torch segfaults.
        name, parameters, arguments = "module_call", f"self, /, {parameters}", f"self, {arguments}"
    shown = ("*leading__, " if leading else "") + arguments
    afterwards = "" if not result_scopes else _REPLACE if result_scopes[0].replaces_result else _NOTIFY
    wrap = _compile(name, parameters, arguments, shown, "", afterwards.format(shown=shown))
    return wrap(function, tuple(scopes), tuple(result_scopes), leading)


def wrap_call_in_span(function: Function, span: Scope) -> Function:
    """With the function's own parameters: `*args, **kwargs` costs half as much again, and C stack."""
    if not inspect.isfunction(function) or function.__name__ == torch_api.MODULE_CALL_NAME:
        return wrap_call(function, [span])
    parameters, arguments = _parameters_and_arguments(function.__code__)
    shortcut = _TWIN_SHORTCUT.format(arguments=arguments) if core.why_not_native else ""
    spanned = _compile("spanned", parameters, arguments, "", shortcut, "")(function, (span,), (), ())
    spanned.__defaults__, spanned.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return spanned


def _parameters_and_arguments(code: CodeType) -> tuple[str, str]:
    names, rest, keywords = inspect.getargs(code)
    positional, keyword_only = names[: code.co_argcount], names[code.co_argcount :]
    starred, double_starred = [f"*{rest}"] if rest else [], [f"**{keywords}"] if keywords else []
    separator = ["*"] if keyword_only and not rest else []
    parameters = [*positional, *starred, *separator, *keyword_only, *double_starred]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    arguments = [*positional, *starred, *(f"{name}={name}" for name in keyword_only), *double_starred]
    return ", ".join(parameters), ", ".join(arguments)


@functools.cache
def _compile(
    name: str, parameters: str, arguments: str, shown: str, shortcut: str, afterwards: str
) -> Callable[..., Function]:
    source, namespace = _TEMPLATE.format_map(locals()), dict(_NAMESPACE)
    exec(compile(source, "<gpuprof wrapper>", "exec"), namespace)
    wrap: Callable[..., Function] = namespace["wrap"]
    torch_api.keep_dynamo_out_of(wrap(None, None, None, None).__code__)
    return wrap
