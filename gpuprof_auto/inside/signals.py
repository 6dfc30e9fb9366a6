"""Keeping our code out of the way of the program's signal handlers.

A handler runs in whatever Python is running. In ours, its exception would be taken for our own error, or
leave a capture half started. So it is held until our code returns, as it would be for a C function.
"""

import ctypes
import functools
import importlib
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from gpuprof_auto.inside import core, torch_api

_signal: Any = importlib.import_module("_signal")  # which `signal` looks into on each call
_Handler = Callable[[int, FrameType | None], object]


class SignalHandlers:
    def __init__(self) -> None:
        self._held: dict[int, _Handler] = {}
        self._is_delivering = False
        self._set, self._get = _signal.signal, _signal.getsignal

    def install(self, undo: ExitStack) -> None:
        def set_handler(number: int, handler: Any, /) -> Any:
            return _unwrapped(self._set(number, self._wrapped(handler)))

        _replace(_signal, "signal", set_handler, undo)
        _replace(_signal, "getsignal", lambda number, /: _unwrapped(self._get(number)), undo)
        self._change_all(self._wrapped)
        undo.callback(self._change_all, _unwrapped)
        for module, name in [(_signal, "signal"), (_signal, "pthread_sigmask")] + [
            (importlib.import_module("faulthandler"), name) for name in ("enable", "disable")
        ]:
            _replace(module, name, _without_our_sigbus_handler(getattr(module, name)), undo)

    def restart_in_child(self) -> None:
        self._held.clear()

    def receive(self, handler: _Handler, number: int, frame: FrameType | None) -> None:
        if not core.is_shielded(frame):
            self._held.pop(number, None)
            handler(number, frame)
            return
        # Python makes one pending call at a time, so nothing could be delivered during a delivery.
        if self._is_delivering or (number == signal.SIGINT and number in self._held):
            try:
                handler(number, frame)
            except Exception as error:  # a guard would take it for ours
                handler = functools.partial(_raise, error)
            else:
                return
        self._held[number] = handler
        core.after_shield(self._deliver)

    def _deliver(self) -> None:
        frame = sys._getframe().f_back
        if core.is_shielded(frame):
            core.after_shield(self._deliver)
            return
        try:
            self._is_delivering = True
            for number in list(self._held):
                if handler := self._held.pop(number, None):
                    handler(number, frame)
        finally:
            self._is_delivering = False
            if self._held:
                core.call_on_main_thread(self._deliver)

    def _wrapped(self, handler: Any) -> Any:
        return _Held(self.receive, _unwrapped(handler)) if callable(handler) else handler

    def _change_all(self, change: Callable[[Any], Any]) -> None:
        if threading.current_thread() is not threading.main_thread():
            core.call_on_main_thread(functools.partial(core.shielded, self._change_on_main_thread, change))
        else:
            self._change_on_main_thread(change)

    def _change_on_main_thread(self, change: Callable[[Any], Any]) -> None:
        sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(256)
        for number in range(1, signal.NSIG):
            if callable(handler := self._get(number)):
                # Python would install its C handler anew, over any that a library has put there since.
                sigaction(number, None, action)
                self._set(number, change(handler))
                sigaction(number, action, None)


class _Held(functools.partial[None]):
    """What Python has in place of a handler of the program's."""


def _raise(error: Exception, number: int, frame: FrameType | None) -> None:
    raise error


def _unwrapped(handler: Any) -> Any:
    return handler.args[0] if isinstance(handler, _Held) else handler


def _without_our_sigbus_handler(function: Callable[..., Any]) -> Callable[..., Any]:
    """So that faulthandler never chains to it, and it goes back on top before our next write."""

    def call(*args: Any, **kwargs: Any) -> Any:
        core.uninstall_sigbus()
        try:
            return function(*args, **kwargs)
        finally:
            core.uninstall_sigbus()

    return call


def _replace(module: Any, name: str, function: Callable[..., Any], undo: ExitStack) -> None:
    original = getattr(module, name)
    undo.callback(setattr, module, name, original)
    setattr(module, name, functools.update_wrapper(function, original))


torch_api.keep_dynamo_out_of(SignalHandlers.receive.__code__)
torch_api.keep_dynamo_out_of(SignalHandlers._deliver.__code__)
