"""A span: a record in the step log, a torch annotation under a profiler, and an NVTX or roctx range."""

from collections.abc import Callable
from typing import Any

from gpuprof_auto.inside import core, torch_api
from gpuprof_auto.inside.core.conditions import ALWAYS, TRACING
from gpuprof_auto.inside.core.names import NOT_LOGGED, names
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans import nvtx_ranges
from gpuprof_auto.inside.spans.annotations import annotations, kineto_safe
from gpuprof_auto.inside.spans.markers import markers
from gpuprof_auto.inside.wrapping.scope import Function, Scope

# The annotation, the roctx marker and the NVTX domain; any may be None.
OpenSpan = tuple[object, object, Any]


class Span(Scope):
    """The core writes its record. The Python here runs only while something traces it.

    `engine_emits` tells, at first use, whether the engine makes the annotation and the range itself.
    """

    reads_arguments = False

    def __init__(
        self,
        name: str,
        journal: Journal,
        color: str | int | None = None,
        nvtx: bool = False,
        engine_emits: Callable[[], tuple[bool, bool]] | None = None,
        role: str | None = None,
        is_logged: bool = True,
    ) -> None:
        code = names.code(name, role) if is_logged else NOT_LOGGED
        when = ALWAYS if nvtx else TRACING
        super().__init__(Guard(journal, f"span {name}"), self._begin, self.close, when=when, code=code)
        self.name, self.color, self.nvtx = name, color, nvtx
        self._journal, self._engine_emits = journal, engine_emits
        self._annotation: str | None = None
        self._domain: Any = None
        self._is_prepared = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _copied_span, (self.name, self.color, self.nvtx)

    def label_calls(self, label: Function) -> None:
        """`label` gets a call's arguments, and may give it a name of its own."""

        def begin(*args: Any, **kwargs: Any) -> OpenSpan:
            name = label(*args, **kwargs)
            return self.open(name if isinstance(name, str) else None)

        self.begin, self.reads_arguments = begin, True

    def is_traced(self) -> bool:
        return core.holds(self.when)

    def open(self, label: str | None = None) -> OpenSpan:
        """All but the record, under `label` if its name changes from call to call."""
        handle = marker = domain = None
        try:
            if not self._is_prepared:
                self._prepare()
            if self._annotation is not None and torch_api.profiler._is_profiler_enabled:
                handle = annotations.open(self._annotation if label is None else kineto_safe(label))
            if markers.thread is not None:
                marker = markers.open(label or self.name)
            if self._domain is not None:
                self._domain.push_range(
                    self._attributes if label is None else nvtx_ranges.attributes(label, self.color)
                )
                domain = self._domain
        except Exception as error:  # what has been opened must still be closed
            self.fail(error)
        return handle, marker, domain

    @staticmethod
    def close(opened: OpenSpan) -> None:
        handle, marker, domain = opened
        if domain is not None:
            domain.pop_range()
        if marker is not None:
            markers.close(marker)
        if handle is not None:
            annotations.close(handle)

    def _begin(self, /, *args: Any, **kwargs: Any) -> OpenSpan | None:
        return self.open()

    def _prepare(self) -> None:
        is_annotated, is_ranged = self._engine_emits() if self._engine_emits else (False, False)
        self._annotation = None if is_annotated else kineto_safe(self.name)
        if self.nvtx and not is_ranged and (domain := nvtx_ranges.domain(self._journal)) is not None:
            self._domain, self._attributes = domain, nvtx_ranges.attributes(self.name, self.color)
        else:
            self.when, self.nvtx = TRACING, False
        self._is_prepared = True


def _copied_span(name: str, color: str | int | None, nvtx: bool) -> Span:
    return Span(name, Journal(), color, nvtx)
