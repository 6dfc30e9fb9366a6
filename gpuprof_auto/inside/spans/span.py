"""A span: a record in the step log, a torch annotation under a profiler, and an NVTX or roctx range."""

from collections.abc import Callable
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.log import rings
from gpuprof_auto.inside.spans import markers, nvtx_ranges
from gpuprof_auto.inside.spans.records import close_record, kineto_safe, open_record

# The annotation, the roctx marker, the NVTX domain and the record in the step log; any may be None.
OpenSpan = tuple[object, object, Any, rings.OpenRecord | None]


class Span:
    """`engine_emits` tells, at first use, whether the engine makes the annotation and the range itself."""

    def __init__(
        self,
        name: str,
        color: str | int | None = None,
        nvtx: bool = False,
        engine_emits: Callable[[], tuple[bool, bool]] | None = None,
        is_logged: bool = True,
    ) -> None:
        self.name = name
        self.log_name = rings.name_code(name) if is_logged else None
        self.color = color
        self.nvtx = nvtx
        self._annotate = True
        self._engine_emits = engine_emits
        self._prepared = self._is_off = False
        self._annotation = name
        self._domain: Any = None
        self._attributes: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle sends a function of __main__ by value, with the closure of our wrapper.
        return Span, (self.name, self.color, self.nvtx)

    def is_wanted(self) -> bool:
        return (rings.is_wanted and self.log_name is not None) or self.is_traced()

    def is_traced(self) -> bool:
        return bool(self.nvtx or torch_api.profiler._is_profiler_enabled or markers.is_sending)

    def open(self, label: str | None = None) -> OpenSpan:
        """Begin the span, under `label` if its name changes from call to call."""
        handle = marker = domain = logged = None
        try:
            if self.log_name is not None:
                logged = rings.open_span(self.log_name)
            if not self._prepared:
                self._prepare()
            if self._annotate and torch_api.profiler._is_profiler_enabled:
                handle = open_record(self._annotation if label is None else kineto_safe(label))
            if markers.is_sending and not self._is_off:
                marker = markers.open_marker(label or self.name)
            if self.nvtx:
                self._domain.push_range(
                    self._attributes if label is None else nvtx_ranges.attributes(label, self.color)
                )
                domain = self._domain
        except Exception as error:
            self.switch_off()
            Fuse(f"span {self.name}").blow(error)
        return handle, marker, domain, logged

    @staticmethod
    def close(opened: OpenSpan) -> None:
        handle, marker, domain, logged = opened
        if domain is not None:
            domain.pop_range()
        if marker is not None:
            markers.close_marker(marker)
        if handle is not None:
            close_record(handle)
        if logged is not None:
            rings.close(logged)

    def switch_off(self) -> None:
        self._prepared = self._is_off = True
        self._annotate = self.nvtx = False
        self.log_name = None

    def _prepare(self) -> None:
        annotated, ranged = self._engine_emits() if self._engine_emits else (False, False)
        self._annotate = not annotated
        self._annotation = kineto_safe(self.name)
        if self.nvtx and not ranged and nvtx_ranges.domain() is not None:
            self._domain = nvtx_ranges.domain()
            self._attributes = nvtx_ranges.attributes(self.name, self.color)
        else:
            self.nvtx = False
        self._prepared = True
