"""Holding the program's signal handlers back while our code runs.

Python runs a handler as a function begins, and after a call of a C function. So an entry point of the
twin counts as shielded from its first instruction, and ends in `[*shield.due]`, which is not a call.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Shield(threading.local):
    depth = 0
    due: Iterable[object] = ()


shield = _Shield()
entry_points: set[CodeType] = set()


def entry_point(function: _Function) -> _Function:
    entry_points.add(function.__code__)
    return function


@entry_point
def shielded(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    shield.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        shield.depth -= 1
        if not shield.depth:
            [*shield.due]


def is_shielded(frame: FrameType | None) -> bool:
    """Whether this thread, interrupted in that frame, is in our code."""
    if frame is not None and frame.f_code is _PendingCall.__bool__.__code__:
        frame = frame.f_back
    return shield.depth > 0 or (frame is not None and frame.f_code in entry_points)


def after_shield(callback: Callable[[], object]) -> None:
    """`call_on_main_thread`, once this thread has left our code."""
    shield.due = map(_add_pending_call, [_pending_call(callback)])


def call_on_main_thread(callback: Callable[[], object]) -> bool:
    """Between two instructions, where what it raises is raised. False if Python has too many such calls."""
    return not _add_pending_call(_pending_call(callback))


class _PendingCall:
    """Called through `PyObject_IsTrue`, since a ctypes callback would swallow the exception."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def __bool__(self) -> bool:
        self._callback()
        return False


@functools.cache  # Python holds no reference to a pending call
def _pending_call(callback: Callable[[], object]) -> object:
    return ctypes.py_object(_PendingCall(callback))


_add_pending_call = functools.partial(ctypes.pythonapi["Py_AddPendingCall"], ctypes.pythonapi.PyObject_IsTrue)
