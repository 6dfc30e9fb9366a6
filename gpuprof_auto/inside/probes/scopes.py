"""Turning a probe's keys into wrappers."""

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.log import rings
from gpuprof_auto.inside.probes.phases import PhaseScope
from gpuprof_auto.inside.spans.span import OpenSpan, Span
from gpuprof_auto.inside.spans.wrappers import Args, Function, Kwargs, Scope, SpanScope, wrap
from gpuprof_auto.inside.steps.scope import DeviceWork, StepScope
from gpuprof_auto.inside.steps.step import Step, infer_step, step_from_description
from gpuprof_auto.settings.probe_table import INFERRED_STAGE, Location, Probe


class Instrumentation:
    """All the wrappers of one probe. They share a fuse, so its first error switches off its hooks."""

    def __init__(self, probe: Probe, engine: str | None, nvtx_groups: frozenset[str]) -> None:
        self._probe = probe
        self._fuse = Fuse(f"probe {probe.name}")
        self._scopes: list[Scope] = []  # innermost first
        emitted = functools.partial(_engine_emits, probe.emitted_if, probe.nvtx_emitted_if)
        span = Span(probe.name, probe.color, probe.group in nvtx_groups, emitted) if probe.span else None
        if probe.step or probe.describe:
            emitted = functools.partial(_engine_emits, probe.step_emitted_if, probe.step_nvtx_emitted_if)
            self._scopes.append(StepScope(engine or probe.name, self._describe, self._fuse, span, emitted))
        elif span and probe.phase:
            self._scopes.append(
                PhaseScope(span, self._hook(probe.details) if probe.details else None, self._fuse)
            )
        elif span and probe.label:
            self._scopes.append(_LabelledSpan(span, self._hook(probe.label)))
        elif span:
            self._scopes.append(SpanScope(span))
        if probe.device_work:
            self._scopes.append(DeviceWork())
        if probe.around:
            self._scopes.append(_Around(self._hook(probe.around), self._fuse))

    def decorate(self, function: Function) -> Function:
        for scope in self._scopes:
            function = wrap(function, scope, returns_context=self._probe.returns_context)
        if self._probe.after:
            function = _then(function, self._hook(self._probe.after))
        if self._probe.before:
            function = _first(self._hook(self._probe.before), function)
        return function

    def switch_off(self) -> None:
        """Copies of a wrapper live on in `from module import name` and in bound methods."""
        self._fuse.blown = True
        for scope in self._scopes:
            scope.switch_off()

    def _hook(self, at: Location) -> Function:
        function: Function | None = None

        def hook(*args: Any, **kwargs: Any) -> Any:
            nonlocal function
            if self._fuse.blown:
                return None
            try:
                if function is None or rings.is_pending:
                    rings.is_open()  # reaching any probe starts the step log, for its GC pauses
                    function = _function_at(at)
                return function(*args, **kwargs)
            except Exception as error:
                self._fuse.blow(error)
                return None

        return hook

    @functools.cached_property
    def _describer(self) -> Function:
        assert self._probe.describe is not None
        return _function_at(self._probe.describe)

    def _describe(self, args: Args, kwargs: Kwargs) -> Step | None:
        stage = None if self._probe.step == INFERRED_STAGE else self._probe.step
        if self._probe.describe:
            description = self._describer(*args, **kwargs)
            if description is None or type(description) is Step:
                return description
            return step_from_description(description, stage or "other")
        inferred = infer_step(args, kwargs)
        return inferred._replace(stage=stage, is_inferred=False) if stage else inferred


def _function_at(at: Location) -> Function:
    """Ask at the first call: while the probe attaches, the import could be circular."""
    found: Any = functools.reduce(getattr, at.attribute.split("."), importlib.import_module(at.module))
    return found  # type: ignore[no-any-return]


def _engine_emits(annotation: tuple[Location, ...], nvtx: tuple[Location, ...]) -> tuple[bool, bool]:
    def any_is_true(locations: tuple[Location, ...]) -> bool:
        return any(getattr(sys.modules.get(at.module), at.attribute, None) for at in locations)

    return any_is_true(annotation), any_is_true(nvtx)


class _LabelledSpan(SpanScope):
    def __init__(self, span: Span, label: Function) -> None:
        super().__init__(span)
        self._label = label

    def enter(self, args: Args, kwargs: Kwargs) -> OpenSpan | None:
        if not self.span.is_wanted():
            return None
        label = self._label(*args, **kwargs) if self.span.is_traced() else None
        return self.span.open(label if isinstance(label, str) else None)


class _Around(Scope):
    lasts_through_awaits = lasts_through_yields = True

    def __init__(self, make_context: Callable[..., AbstractContextManager[Any] | None], fuse: Fuse) -> None:
        self._make_context = make_context
        self._fuse = fuse

    def enter(self, args: Args, kwargs: Kwargs) -> AbstractContextManager[Any] | None:
        context = self._make_context(*args, **kwargs)
        if context is not None:
            self._fuse.call(lambda: context.__enter__())
        return None if self._fuse.blown else context

    def exit(self, entered: AbstractContextManager[Any]) -> None:
        try:  # also after the fuse has blown, to undo what entering did
            entered.__exit__(None, None, None)
        except Exception as error:
            self._fuse.blow(error)


def _first(hook: Function, function: Function) -> Function:
    def preceded(*args: Any, **kwargs: Any) -> Any:
        if not (torch_api.is_dynamo_tracing() or torch_api.dynamo_frame_hook()):
            hook(*args, **kwargs)
        return function(*args, **kwargs)

    torch_api.keep_dynamo_out_of(preceded.__code__)
    return functools.update_wrapper(preceded, function)


def _then(function: Function, hook: Function) -> Function:
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if torch_api.is_dynamo_tracing() or torch_api.dynamo_frame_hook():
            return result
        replacement = hook(result, *args, **kwargs)
        return result if replacement is None else replacement

    torch_api.keep_dynamo_out_of(followed.__code__)
    return functools.update_wrapper(followed, function)
