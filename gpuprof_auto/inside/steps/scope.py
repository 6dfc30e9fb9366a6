"""The scope that makes a call a step."""

from collections.abc import Callable

from gpuprof_auto.inside import accelerator
from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.spans.span import OpenSpan, Span
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope
from gpuprof_auto.inside.steps.step import Step
from gpuprof_auto.inside.steps.stepper import stepper

Describe = Callable[[Args, Kwargs], Step | None]


class StepScope(Scope):
    """The capture starts first, so that it holds the call's own span and, within that, the step's."""

    lasts_through_awaits = True

    def __init__(
        self,
        source: str,
        describe: Describe,
        fuse: Fuse,
        call_span: Span | None = None,
        engine_emits_step: Callable[[], tuple[bool, bool]] | None = None,
    ) -> None:
        self._source = source
        self._describe = describe
        self._fuse = fuse
        self._step_span = Span("step", nvtx=stepper.nvtx_steps, engine_emits=engine_emits_step)
        self._call_span = call_span

    def enter(self, args: Args, kwargs: Kwargs) -> tuple[Step | None, list[OpenSpan]] | None:
        step = None
        if stepper.thread.step is None and not self._fuse.blown:
            step = self._fuse.call(self._begin, args, kwargs)
            if self._fuse.blown:
                stepper.idle()  # no further step will end the capture
        spans = []
        if self._call_span is not None and self._call_span.is_wanted():
            spans.append(self._call_span.open())
        if step is not None and step.batch_size != 0 and self._step_span.is_wanted():
            spans.append(self._step_span.open(step.label))
        return (step, spans) if step or spans else None

    def exit(self, entered: tuple[Step | None, list[OpenSpan]]) -> None:
        step, spans = entered
        for opened in reversed(spans):
            Span.close(opened)
        if step is not None:
            stepper.end(step)

    def switch_off(self) -> None:
        self._fuse.blown = True
        self._call_span = None

    def _begin(self, args: Args, kwargs: Kwargs) -> Step | None:
        step = self._describe(args, kwargs) if accelerator.is_real_execution() else None
        if step is not None:
            stepper.begin(step, self._source)
        return step
