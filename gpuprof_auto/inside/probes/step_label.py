"""The span that gives a step its label in a trace."""

from collections.abc import Callable
from typing import Any

from gpuprof_auto.inside.recorder import Recorder
from gpuprof_auto.inside.spans.span import OpenSpan, Span
from gpuprof_auto.inside.steps.source import StepSource
from gpuprof_auto.rundir.names import step_label


class StepLabel(Span):
    """It goes inside the step's scope, where the capture has started, and inside the call's own span."""

    reads_arguments = True

    def __init__(
        self,
        recorder: Recorder,
        source: StepSource,
        engine_emits: Callable[[], tuple[bool, bool]] | None = None,
    ) -> None:
        nvtx = "forward" in recorder.settings.nvtx
        super().__init__("step", recorder.journal, nvtx=nvtx, engine_emits=engine_emits, is_logged=False)
        self._recorder, self._source = recorder, source

    def __reduce__(self) -> tuple[Any, ...]:
        return super(Span, self).__reduce__()

    def _begin(self, /, *args: Any, **kwargs: Any) -> OpenSpan | None:
        step = self._recorder.step.get()
        if step is None or not step.is_open or step.source is not self._source or step.is_labelled:
            return None
        step.is_labelled = True
        if step.batch_size == 0 and not step.is_counted:
            return None
        return self.open(step_label(step.stage, step.batch_size, step.tokens, step.mode))
