"""Wrappers for what runs later than its call: generators, coroutines and context managers."""

import contextlib
import sys
import types
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import Any

from gpuprof_auto.inside import core, torch_api
from gpuprof_auto.inside.wrapping.scope import Extent, Function, Scope

# What these put between two frames of the program's. Until Python 3.12, the call of `send` counts too.
_FRAMES = 2 if sys.version_info >= (3, 12) else 3

_Scopes = tuple[Scope, ...]


def wrap_generator(
    function: Function, scopes: Sequence[Scope], unbroken: Sequence[Extent] = (Extent.YIELDS,)
) -> Function:
    whole, stretch = _split(scopes, *unbroken)

    def scoped(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if torch_api.is_dynamo_tracing():
            return (yield from function(*args, **kwargs))
        with core.enter(whole, 0, *args, **kwargs):
            return (yield from _in_stretches(function(*args, **kwargs), stretch, args, kwargs))

    return scoped


def wrap_awaitable_generator(function: Function, scopes: Sequence[Scope]) -> Function:
    return types.coroutine(wrap_generator(function, scopes, (Extent.YIELDS, Extent.AWAITS)))


def wrap_coroutine(function: Function, scopes: Sequence[Scope]) -> Function:
    """Its result is what awaiting it gives."""
    afterwards, others = _split(scopes, Extent.RESULT)
    whole, stretch = _split(others, Extent.YIELDS, Extent.AWAITS)
    may_replace = bool(afterwards) and afterwards[0].replaces_result

    async def scoped(*args: Any, **kwargs: Any) -> Any:
        with core.enter(whole, 0, *args, **kwargs):
            result = await _in_stretches(function(*args, **kwargs), stretch, args, kwargs)
        replacement = core.enter(afterwards, 0, result, *args, **kwargs).leave()
        return replacement if may_replace and replacement is not None else result

    return scoped


def wrap_async_generator(function: Function, scopes: Sequence[Scope]) -> Function:
    whole, others = _split(scopes, Extent.YIELDS)
    each_item, stretch = _split(others, Extent.AWAITS)

    async def scoped(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resume, value = _first_item, inner
        with core.enter(whole, 0, *args, **kwargs):
            while True:
                try:
                    with core.enter(each_item, 0, *args, **kwargs):
                        item = await _in_stretches(resume(value), stretch, args, kwargs)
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


def wrap_context_manager(function: Function, scopes: Sequence[Scope]) -> Function:
    """The scopes cover the `with` block."""
    whole = tuple(scopes)

    @contextlib.contextmanager
    def scoped(*args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        is_traced = torch_api.is_dynamo_tracing()
        with (
            contextlib.nullcontext() if is_traced else core.enter(whole, 0, *args, **kwargs),
            function(*args, **kwargs) as value,
        ):
            yield value

    return scoped


def _first_item(inner: AsyncGenerator[Any, Any]) -> Any:
    """Unseen by the event loop, which would close it while its wrapper does."""
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(None, (lambda _: None) if hooks.finalizer else None)
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _split(scopes: Sequence[Scope], *extents: Extent) -> tuple[_Scopes, _Scopes]:
    return tuple(s for s in scopes if s.extent in extents), tuple(
        s for s in scopes if s.extent not in extents
    )


@types.coroutine
def _in_stretches(inner: Any, scopes: _Scopes, args: Any, kwargs: Any) -> Generator[Any, Any, Any]:
    """`yield from inner`, inside the scopes each time that it runs."""
    resume, value = inner.send, None
    while True:
        try:
            with core.enter(scopes, _FRAMES, *args, **kwargs):
                yielded = [resume(value)]
        except StopIteration as stop:
            return stop.value
        value = None  # like the item, it may be a tensor that the program expects to be freed
        try:
            resume, value = inner.send, (yield yielded.pop())
        except GeneratorExit:
            inner.close()
            raise
        except BaseException as error:
            resume, value = inner.throw, error
