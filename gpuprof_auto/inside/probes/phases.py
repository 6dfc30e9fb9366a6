"""Rare, slow calls, such as loading weights. They go into the journal, since no profiler runs that early."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar

from gpuprof_auto.inside import accelerator
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans.span import OpenSpan, Span
from gpuprof_auto.rundir.records import Details, PhaseBegan, PhaseEnded

_MOST_RECORDED = 1000  # for each probe: a trainer may send weights tensor by tensor, for days


@dataclass(frozen=True)
class _Phase:
    number: int | None  # None if it is not recorded
    began_ns: int
    free_bytes: int | None
    label: str
    opened: OpenSpan


class Phases:
    """The calls of one probe."""

    _numbers: ClassVar = count(1)  # unique within a journal

    def __init__(self, span: Span, details: Callable[..., object] | None, journal: Journal) -> None:
        self._span, self._details, self._journal = span, details, journal
        self._under_way: set[str] = set()  # by label: one of a probe's targets may call another
        self._recorded = 0

    def begin(self, /, *args: Any, **kwargs: Any) -> _Phase | None:
        is_recorded = self._recorded < _MOST_RECORDED
        if not is_recorded and not self._span.is_traced():
            return None
        details = _checked(self._details(*args, **kwargs)) if self._details else {}
        listed = " ".join(f"{key}={value}" for key, value in details.items())
        if (label := self._span.name + (f"[{listed}]" if listed else "")) in self._under_way:
            return None
        self._under_way.add(label)
        number, free_bytes = next(self._numbers) if is_recorded else None, accelerator.free_bytes()
        if number is not None:
            self._recorded += 1
            self._journal.note(PhaseBegan(number, self._span.name, time.time_ns(), free_bytes, details))
        return _Phase(number, time.perf_counter_ns(), free_bytes, label, self._span.open(label))

    def end(self, phase: _Phase) -> None:
        self._under_way.discard(phase.label)
        try:
            duration_ns, free_bytes = time.perf_counter_ns() - phase.began_ns, accelerator.free_bytes()
            if phase.number is not None:
                self._journal.note(PhaseEnded(phase.number, duration_ns, free_bytes))
            if phase.free_bytes is not None and free_bytes is not None and self._span.is_traced():
                # A span's name is fixed when it opens, so the figures get a short one of their own.
                figures = f"free_bytes[before={phase.free_bytes} after={free_bytes}]"
                Span.close(Span(figures, self._journal, nvtx=self._span.nvtx, is_logged=False).open())
        finally:
            Span.close(phase.opened)


def _checked(details: object) -> Details:
    if details is None:
        return {}
    if not isinstance(details, Mapping) or not all(
        isinstance(value, str | int) for value in details.values()
    ):
        raise TypeError("details must be a dict of str, int and bool")
    return {str(key): value for key, value in details.items()}
