"""The scope that makes a call a step."""

from collections.abc import Callable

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
        self._step_span = Span(
            "step", nvtx=stepper.nvtx_steps, engine_emits=engine_emits_step, is_logged=False
        )
        self._call_span = call_span

    def enter(
        self, args: Args, kwargs: Kwargs
    ) -> tuple[Step | None, OpenSpan | None, OpenSpan | None] | None:
        step = call = labelled = None
        if stepper.thread.step is None and not self._fuse.blown:
            try:
                step = None if stepper.is_inside_graph_building() else self._describe(args, kwargs)
                if step is not None:
                    stepper.begin(step, self._source)
            except Exception as error:
                step = None
                self._fuse.blow(error)
            if self._fuse.blown:
                stepper.idle()  # no further step will end the capture
        if self._call_span is not None and self._call_span.is_wanted():
            call = self._call_span.open()
        if step is not None and step.batch_size != 0 and self._step_span.is_traced():
            labelled = self._step_span.open(step.label)
        return (step, call, labelled) if step or call else None

    def exit(self, entered: tuple[Step | None, OpenSpan | None, OpenSpan | None]) -> None:
        step, call, labelled = entered
        if labelled is not None:
            Span.close(labelled)
        if call is not None:
            Span.close(call)
        if step is not None:
            try:
                stepper.end(step)
            except Exception as error:
                self._fuse.blow(error)

    def switch_off(self) -> None:
        self._fuse.blown = True
        self._call_span = None


class DeviceWork(Scope):
    def enter(self, args: Args, kwargs: Kwargs) -> bool:
        stepper.mark_device()
        return True

    def exit(self, entered: bool) -> None:
        stepper.mark_device()
