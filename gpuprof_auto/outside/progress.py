"""Showing how far long work has come. Silent unless a command switches it on."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gpuprof_auto.outside.streams import write_to_stderr

_QUIET_S = 2


class _Display:
    def __init__(self) -> None:
        self._rewrites_line = sys.stderr.isatty()
        self._due = time.monotonic() + _QUIET_S
        self._has_line = False

    def show(self, task: str, fraction: float) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + (0.1 if self._rewrites_line else 5)
            self._has_line = self._rewrites_line
            line = f"gpuprof: {ascii(task)[1:-1]} {min(fraction, 1):.0%}"
            write_to_stderr(f"\r{line}\x1b[K" if self._rewrites_line else f"{line}\n")

    def clear(self) -> None:
        if self._has_line:
            write_to_stderr("\r\x1b[K")


_display: ContextVar[_Display | None] = ContextVar("progress", default=None)


@contextmanager
def shown() -> Iterator[None]:
    display = _Display()
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
        display.clear()


def report(task: str, done: float, total: float) -> None:
    if display := _display.get():
        display.show(task, done / total if total else 1)
