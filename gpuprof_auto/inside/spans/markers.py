"""Spans as roctx ranges, while RPD records a piece."""

from collections.abc import Callable

from gpuprof_auto.inside import core, threads
from gpuprof_auto.inside.core.conditions import MARKING
from gpuprof_auto.inside.spans.annotations import annotations


class RoctxRanges:
    """There is one, as there is one RPD tracer to a process."""

    def __init__(self) -> None:
        self.thread: int | None = None  # whose spans are sent
        self._open: list[object] = []

    def send_to(self, push: Callable[[bytes], object], pop: Callable[[], object]) -> None:
        self._push, self._pop, self.thread = push, pop, threads.get_ident()
        core.set_condition(MARKING, True)

    def stop_sending(self) -> None:
        if self._open:
            self.close(self._open[0])
        self.forget()

    def forget(self) -> None:
        core.set_condition(MARKING, False)
        self.thread = None
        self._open.clear()

    def open(self, name: str) -> object:
        if threads.get_ident() != self.thread:
            return None
        annotations.count_span()
        if self.thread is None:  # the count has ended the piece
            return None
        self._push(name.encode(errors="replace"))
        self._open.append(marker := object())
        return marker

    def close(self, marker: object) -> None:
        """Does nothing for a marker of an earlier piece."""
        while marker in self._open:
            self._open.pop()
            self._pop()


markers = RoctxRanges()
