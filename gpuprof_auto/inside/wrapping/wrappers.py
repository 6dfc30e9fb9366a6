"""Choosing the wrapper for a callable, and making it look like the callable."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import wrapt

from gpuprof_auto.inside.wrapping import suspending
from gpuprof_auto.inside.wrapping.calls import wrap_call, wrap_call_in_span
from gpuprof_auto.inside.wrapping.scope import Extent, Function, Scope

_CONTEXT_MANAGER_CODE = contextlib.contextmanager(iter).__code__


def wrap(function: Function, scopes: Sequence[Scope], returns_context: bool = False) -> Function:
    """`scopes` are outermost first."""
    wrapper = function
    if wrap_suspending := _suspending_wrapper(function, returns_context):
        at_once = [Extent.CALL] if inspect.iscoroutinefunction(function) else [Extent.CALL, Extent.RESULT]
        if later := [scope for scope in scopes if scope.extent not in at_once]:
            wrapper = functools.update_wrapper(wrap_suspending(function, later), function)
        scopes = [scope for scope in scopes if scope.extent in at_once]
    result_scopes = [scope for scope in scopes if scope.extent is Extent.RESULT]
    scopes = [scope for scope in scopes if scope.extent is not Extent.RESULT]
    if len(scopes) == 1 and not scopes[0].reads_arguments and not result_scopes:
        wrapper = wrap_call_in_span(wrapper, scopes[0])
    elif scopes or result_scopes or wrapper is function:
        wrapper = wrap_call(wrapper, scopes, result_scopes)
    return functools.update_wrapper(wrapper, function)


def _suspending_wrapper(
    function: Function, returns_context: bool
) -> Callable[[Function, Sequence[Scope]], Function] | None:
    if inspect.isasyncgenfunction(function):
        return suspending.wrap_async_generator
    if inspect.iscoroutinefunction(function):
        return suspending.wrap_coroutine
    if getattr(getattr(function, "__code__", None), "co_flags", 0) & inspect.CO_ITERABLE_COROUTINE:
        return suspending.wrap_awaitable_generator
    if inspect.isgeneratorfunction(function):
        return suspending.wrap_generator
    if returns_context or getattr(function, "__code__", None) is _CONTEXT_MANAGER_CODE:
        return suspending.wrap_context_manager
    return None


def wrap_descriptor(original: Any, decorate: Callable[[Function], Function]) -> Any:
    """Apply `decorate` to whatever a class or module holds, keeping how it binds and what it looks like."""
    if type(original) in (staticmethod, classmethod):
        return type(original)(wrap_descriptor(original.__func__, decorate))
    if isinstance(original, type) or not callable(original):
        raise TypeError(f"it is a {type(original).__name__}, not a function or method")
    wrapper = decorate(original)
    if inspect.isfunction(original) and _kind(wrapper) == _kind(original):
        return wrapper
    return _CallableProxy(original, wrapper)


class _CallableProxy(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """Calls `wrapper`, and is `original` in all else. Slower than a closure, so only for odd callables."""

    def __init__(self, original: Any, wrapper: Function) -> None:
        super().__init__(original)
        self._self_wrapper = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_wrapper(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(type(self.__wrapped__), "__get__"):
            return self
        bound = self.__wrapped__.__get__(instance, owner)
        return MethodType(self, instance) if getattr(bound, "__self__", None) is instance else bound

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr(self, "__qualname__", None) or self.__wrapped__.__reduce_ex__(protocol)


def _kind(function: Function) -> tuple[bool, ...]:
    checks = (inspect.isasyncgenfunction, inspect.iscoroutinefunction, inspect.isgeneratorfunction)
    return tuple(check(function) for check in checks)
