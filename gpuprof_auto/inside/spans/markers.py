"""Spans as roctx ranges, while RPD records a piece."""

import threading
from collections.abc import Callable

from gpuprof_auto.inside.spans import records

is_sending = False

_push: Callable[[bytes], object]
_pop: Callable[[], object]
_thread = 0
_open: list[object] = []


def send_to(push: Callable[[bytes], object], pop: Callable[[], object]) -> None:
    """For the spans of this thread."""
    global is_sending, _push, _pop, _thread
    is_sending, _push, _pop, _thread = True, push, pop, threading.get_ident()


def stop_sending() -> None:
    if _open:
        close_marker(_open[0])
    forget()


def forget() -> None:
    global is_sending
    is_sending = False
    _open.clear()


def open_marker(name: str) -> object:
    if threading.get_ident() != _thread:
        return None
    records.count_span()
    if not is_sending:  # the count has ended the piece
        return None
    _push(name.encode(errors="replace"))
    _open.append(marker := object())
    return marker


def close_marker(marker: object) -> None:
    """Does nothing for a marker of an earlier piece."""
    while marker in _open:
        _open.pop()
        _pop()
