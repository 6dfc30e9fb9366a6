"""Replacing one attribute through wrapt, in a way that can be undone."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import wrapt

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.wrapping.scope import Function, Scope
from gpuprof_auto.inside.wrapping.wrappers import wrap, wrap_descriptor


class Patch:
    """`path` may be dotted. `decorate` gets the plain function, whichever way it is bound."""

    def __init__(self, target: Any, path: str, decorate: Callable[[Function], Function]) -> None:
        self._owner, self._name, self._original = wrapt.resolve_path(target, path)
        self._is_inherited = self._name not in getattr(self._owner, "__dict__", (self._name,))
        factory: Any = self._build  # wrapt takes any factory, though its types ask for a proxy
        self.wrapper = wrapt.wrap_object(self._owner, self._name, factory, (decorate,))

    @property
    def current(self) -> Any:
        """What is in its place now, or None."""
        return inspect.getattr_static(self._owner, self._name, None)

    def undo(self) -> bool:
        """Declines if someone has since wrapped our wrapper: taking it out would take out theirs."""
        if self.current is not self.wrapper:
            return False
        if self._is_inherited:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)
        return True

    def _build(self, original: Any, decorate: Callable[[Function], Function]) -> Any:
        if self._is_inherited and isinstance(self._owner, type) and _is_ordinary_function(original):
            original = _call_to_super(self._owner, self._name, original)
        return wrap_descriptor(original, decorate)


def add_scopes(target: Any, path: str, *scopes: Scope) -> Patch:
    return Patch(target, path, functools.partial(wrap, scopes=scopes))


def call_before(target: Any, path: str, callback: Callable[[], object], guard: Guard) -> Patch:
    return add_scopes(target, path, Scope(guard, lambda *args, **kwargs: callback()))


def _is_ordinary_function(function: Any) -> bool:
    suspends = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    return inspect.isfunction(function) and not function.__code__.co_flags & suspends


def _call_to_super(owner: type, name: str, inherited: Function) -> Function:
    """Look the method up on each call, as Python would: torch.fx, for one, swaps it in the base class."""

    def inherited_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)

    torch_api.keep_dynamo_out_of(inherited_call.__code__)
    return functools.update_wrapper(inherited_call, inherited)
