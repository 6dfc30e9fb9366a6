"""Running a scope around a callable of any kind, without changing what the caller sees."""

import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from types import MethodType
from typing import Any

import wrapt

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.spans.span import OpenSpan, Span
from gpuprof_auto.inside.spans.spanned import wrap_in_span

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Scope:
    """What happens around a call. Neither method may raise. This base does nothing."""

    # Spans nest per thread, so by default a scope is left whenever the function awaits or yields.
    lasts_through_awaits = False
    lasts_through_yields = False

    def enter(self, args: Args, kwargs: Kwargs) -> Any:
        """Returns what `exit` needs, or None if there is nothing to exit."""

    def exit(self, entered: Any) -> None:
        pass

    def switch_off(self) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, ()  # a copy that cloudpickle sends to another process is inert


class SpanScope(Scope):
    def __init__(self, span: Span) -> None:
        self.span = span

    def enter(self, args: Args, kwargs: Kwargs) -> OpenSpan | None:
        return self.span.open() if self.span.is_wanted() else None

    def exit(self, entered: OpenSpan) -> None:
        self.span.close(entered)

    def switch_off(self) -> None:
        self.span.switch_off()


def wrap(function: Function, scope: Scope, returns_context: bool = False) -> Function:
    """For a function that makes a context manager, the scope covers the `with` block."""
    if inspect.isasyncgenfunction(function):
        wrapper = _wrap_async_generator(function, scope)
    elif inspect.iscoroutinefunction(function):
        wrapper = _wrap_coroutine(function, scope)
    elif inspect.isgeneratorfunction(function):
        wrapper = _wrap_generator(function, scope)
    elif returns_context or getattr(function, "__code__", None) is _CONTEXT_MANAGER_CODE:
        wrapper = _wrap_context_manager(function, scope)
    elif getattr(function, "__name__", None) == torch_api.MODULE_CALL_NAME:
        wrapper = _wrap_module_call(function, scope)
    elif type(scope) is SpanScope:
        wrapper = wrap_in_span(function, scope.span)
    else:
        wrapper = wrap_call(function, scope)
    return functools.update_wrapper(wrapper, function)


def wrap_descriptor(original: Any, decorate: Callable[[Function], Function]) -> Any:
    """Apply `decorate` to whatever a class or module holds, keeping how it binds and what it looks like."""
    if type(original) in (staticmethod, classmethod):
        return type(original)(wrap_descriptor(original.__func__, decorate))
    if isinstance(original, type) or not callable(original):
        raise TypeError(f"it is a {type(original).__name__}, not a function or method")
    wrapper = decorate(original)
    if inspect.isfunction(original) and _kind(wrapper) == _kind(original):
        return wrapper
    return _Disguised(original, wrapper)


class _Disguised(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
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


def wrap_call(function: Function, scope: Scope) -> Function:
    def scoped(*args: Any, **kwargs: Any) -> Any:
        if torch_api.is_dynamo_tracing() or torch_api.dynamo_frame_hook():
            return function(*args, **kwargs)
        entered = scope.enter(args, kwargs)
        if entered is None:
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            scope.exit(entered)

    return scoped


def _wrap_module_call(function: Function, scope: Scope) -> Function:
    """With stacks on, torch's profiler reads `self` from every frame that runs `Module.__call__`'s code.

    So this wrapper has that name, and code that no other wrapper shares. Otherwise torch segfaults.
    """

    def module_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch_api.is_dynamo_tracing() or torch_api.dynamo_frame_hook():
            return function(self, *args, **kwargs)
        entered = scope.enter((self, *args), kwargs)
        try:
            return function(self, *args, **kwargs)
        finally:
            if entered is not None:
                scope.exit(entered)

    return module_call


class _Entered:
    """A scope as a `with` block."""

    def __init__(self, scope: Scope, args: Args, kwargs: Kwargs, when: bool = True) -> None:
        self._scope, self._args, self._kwargs, self._when = scope, args, kwargs, when
        self._entered = None

    def __enter__(self) -> None:
        if self._when and not torch_api.dynamo_frame_hook():
            self._entered = self._scope.enter(self._args, self._kwargs)

    def __exit__(self, *exception: object) -> None:
        if self._entered is not None:
            entered, self._entered = self._entered, None
            self._scope.exit(entered)


class _Resumptions:
    """Stands in for a generator or an awaitable, inside `block` each time that it runs."""

    def __init__(self, inner: Any, block: _Entered) -> None:
        self._inner, self._block = inner, block

    def __iter__(self) -> Any:
        return self

    __await__ = __iter__

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: object) -> Any:
        with self._block:
            return self._inner.send(value)

    def throw(self, *exception: object) -> Any:
        with self._block:
            return self._inner.throw(*exception)

    def close(self) -> None:
        self._inner.close()


def _wrap_generator(function: Function, scope: Scope) -> Function:
    def scoped(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if torch_api.is_dynamo_tracing():
            return (yield from function(*args, **kwargs))
        whole = scope.lasts_through_yields
        with _Entered(scope, args, kwargs, when=whole):
            return (
                yield from _Resumptions(function(*args, **kwargs), _Entered(scope, args, kwargs, not whole))
            )

    return scoped


async def _await_in(scope: Scope, awaitable: Any, args: Args, kwargs: Kwargs) -> Any:
    whole = scope.lasts_through_awaits
    with _Entered(scope, args, kwargs, when=whole):
        return await _Resumptions(awaitable, _Entered(scope, args, kwargs, when=not whole))


def _wrap_coroutine(function: Function, scope: Scope) -> Function:
    async def scoped(*args: Any, **kwargs: Any) -> Any:
        return await _await_in(scope, function(*args, **kwargs), args, kwargs)

    return scoped


def _wrap_async_generator(function: Function, scope: Scope) -> Function:
    async def scoped(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resume, value = inner.asend, None
        each_item = Scope() if scope.lasts_through_yields else scope
        with _Entered(scope, args, kwargs, when=scope.lasts_through_yields):
            while True:
                try:
                    item = await _await_in(each_item, resume(value), args, kwargs)
                except StopAsyncIteration:
                    return
                try:
                    resume, value = inner.asend, (yield item)
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    resume, value = inner.athrow, error

    return scoped


_CONTEXT_MANAGER_CODE = contextlib.contextmanager(iter).__code__


def _wrap_context_manager(function: Function, scope: Scope) -> Function:
    @contextlib.contextmanager
    def scoped(*args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        block = contextlib.nullcontext() if torch_api.is_dynamo_tracing() else _Entered(scope, args, kwargs)
        with block, function(*args, **kwargs) as value:
            yield value

    return scoped


torch_api.keep_dynamo_out_of(wrap_call(bool, Scope()).__code__)
torch_api.keep_dynamo_out_of(_wrap_module_call(bool, Scope()).__code__)
