"""Turning a probe's keys into scopes. This is all that a table can do."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, get_args

from gpuprof_auto.inside import core
from gpuprof_auto.inside.core.conditions import (
    ALWAYS,
    HAS_DEVICE,
    HAS_DRAFTS,
    LOAD_IS_DUE,
    LOGGING,
    NO_LOG_YET,
    NO_RANK_YET,
)
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.probes.phases import Phases
from gpuprof_auto.inside.probes.preflight import PreflightRunner
from gpuprof_auto.inside.probes.root_module import RootModuleSteps
from gpuprof_auto.inside.probes.shutdown import wait_for_recording_workers
from gpuprof_auto.inside.probes.step_label import StepLabel
from gpuprof_auto.inside.recorder import Recorder
from gpuprof_auto.inside.spans.span import Span
from gpuprof_auto.inside.steps.source import StepSource, infer_sizes, infer_step
from gpuprof_auto.inside.wrapping.calls import wrap_call
from gpuprof_auto.inside.wrapping.scope import Extent, Function, Scope
from gpuprof_auto.inside.wrapping.wrappers import wrap
from gpuprof_auto.rundir.names import Rank, ServerRole
from gpuprof_auto.settings.probe_table import INFERRED_STAGE, Location, Probe


class Instrumentation:
    """All the scopes of one probe. Its hooks share a guard, so the first error switches them all off."""

    def __init__(
        self,
        recorder: Recorder,
        root_steps: RootModuleSteps,
        preflight: PreflightRunner,
        probe: Probe,
        engine: str | None,
    ) -> None:
        self._recorder, self._root_steps, self._preflight = recorder, root_steps, preflight
        self._probe, self._source_name = probe, engine or probe.name
        self._guard = Guard(recorder.journal, f"probe {probe.name}")
        recorder.has_graph_probes |= bool(engine and probe.graph_replay)
        self._scopes = [*self._before(), *self._around(), *self._span_and_step(), *self._after()]
        self._returned = Scope(self._guard, self._wrap_returned, extent=Extent.RESULT)
        self._returned.replaces_result = True

    def decorate(self, function: Function) -> Function:
        if self._probe.preflight == "instead" and self._preflight.is_wanted:
            function = functools.update_wrapper(lambda *args, **kwargs: None, function)
        if self._probe.returns_function:
            return wrap(function, [self._returned])
        return wrap(function, self._scopes, self._probe.returns_context)

    def switch_off(self) -> None:
        """Copies of a wrapper live on in `from module import name` and in bound methods."""
        for scope in (*self._scopes, self._returned):
            scope.switch_off()

    def _before(self) -> Iterator[Scope]:
        probe, recorder = self._probe, self._recorder
        if not probe.span:  # reaching any probe starts the step log, for its GC pauses
            yield self._event(True, lambda: recorder.log.create(), when=NO_LOG_YET)
        if probe.rank:
            yield self._hook(probe.rank, self._rank_is, when=NO_RANK_YET)
        if probe.preflight and self._preflight.is_wanted:
            yield self._event(True, self._preflight.measure_once)
        if probe.model:
            yield self._hook(probe.model, self._model_is)
        if probe.settings:
            yield self._hook(probe.settings, recorder.settings_are)
        if probe.requests and recorder.settings.requests:
            yield self._request_hook(probe.requests, Extent.CALL)
        if probe.idle:
            yield self._idleness(probe.idle, Extent.CALL)
        if probe.graph_replay:
            yield self._event(probe.graph_replay, recorder.step_replays_full_graph)
        if probe.forward_thread:
            yield self._event(True, self._warn_of_forward_thread)
        if probe.shutdown:
            yield self._event(True, partial(wait_for_recording_workers, recorder.journal))
        if probe.before:
            yield self._hook(probe.before)

    def _around(self) -> Iterator[Scope]:
        probe, loops = self._probe, self._root_steps
        if probe.engine_loop:
            yield Scope(self._guard, loops.engine_loop_begins, loops.engine_loop_ends, extent=Extent.YIELDS)
        if probe.builds_graphs and self._recorder.settings.record_graphs:
            yield Scope(self._guard, self._graphs_begin, lambda _: self._recorder.graph_building_ends())
        if probe.around:
            scope = self._hook(probe.around, _enter_context, extent=Extent.YIELDS)
            scope.end = _exit_context
            yield scope

    def _span_and_step(self) -> Iterator[Scope]:
        probe, recorder = self._probe, self._recorder
        scopes: list[Scope] = []
        span = self._span() if probe.span else None
        if probe.is_step:
            source = self._step_source()
            emitted = partial(_engine_emits, probe.step_emitted_if, probe.step_nvtx_emitted_if)
            returns = recorder.first_call_returned if source.is_continued else core.step_returns
            step = Scope(self._guard, partial(core.begin_step, source), returns)
            self._guard.when_off.append(recorder.idle)  # no further step will end the capture
            scopes = [step, *filter(None, [span]), StepLabel(recorder, source, emitted)]
        elif span and probe.phase:
            phases = Phases(span, _lazily(probe.details) if probe.details else None, recorder.journal)
            scopes = [Scope(self._guard, phases.begin, phases.end, code=span.code)]
        elif span:
            if probe.label:
                span.label_calls(partial(self._guard.call, _lazily(probe.label)))
            yield span
        for scope in scopes:
            scope.extent = Extent.AWAITS
            yield scope
        if probe.device_work:
            stream_of = _lazily(probe.device_work) if isinstance(probe.device_work, Location) else None
            begin = partial(self._work_begins, stream_of)
            yield Scope(
                self._guard, begin, lambda stream: recorder.step_has_launched_work(*stream), when=HAS_DEVICE
            )

    def _after(self) -> Iterator[Scope]:
        probe, recorder = self._probe, self._recorder
        if probe.after:
            scope = self._hook(probe.after, extent=Extent.RESULT)
            scope.replaces_result = True
            yield scope
        if probe.model_after:
            yield self._hook(probe.model_after, self._model_is, extent=Extent.RESULT)
        if probe.result:
            yield self._hook(probe.result, recorder.step_produced, HAS_DRAFTS, Extent.RESULT)
        if probe.requests_after and recorder.settings.requests:
            yield self._request_hook(probe.requests_after, Extent.RESULT)
        if probe.load and recorder.settings.requests and recorder.settings.step_log:
            yield self._load_hook(probe.load)
        if probe.ends_step:
            yield self._event(probe.ends_step, recorder.last_call_returned, extent=Extent.RESULT)
        if probe.idle_after:
            yield self._idleness(probe.idle_after, Extent.RESULT)

    def _hook(
        self,
        at: Location,
        then: Function | None = None,
        when: int = ALWAYS,
        extent: Extent = Extent.CALL,
        guard: Guard | None = None,
    ) -> Scope:
        """`then` gets the hook's answer."""
        scope = Scope(guard or self._guard, then, when=when, extent=extent)
        scope.hook = _lazily(at, partial(setattr, scope, "hook"))
        return scope

    def _request_hook(self, at: Location, extent: Extent) -> Scope:
        """With a guard of its own, so that its failure does not cost the probe's steps."""
        guard = Guard(self._recorder.journal, f"following requests in {self._probe.name}")
        return self._hook(at, self._recorder.requests_move, LOGGING, extent, guard)

    def _load_hook(self, at: Location) -> Scope:
        """An answer of None is passed on too, or the load would stay due."""
        guard, hook = Guard(self._recorder.journal, f"reading the load in {self._probe.name}"), _lazily(at)

        def read(*args: Any, **kwargs: Any) -> None:
            self._recorder.load_is(hook(*args, **kwargs))

        return Scope(guard, read, when=LOAD_IS_DUE, extent=Extent.RESULT)

    def _event(
        self,
        key: bool | Location,
        event: Callable[[], None],
        when: int = ALWAYS,
        extent: Extent = Extent.CALL,
    ) -> Scope:
        """On every call, or on those for which a hook says yes."""
        if isinstance(key, Location):
            return self._hook(key, lambda answer: event() if answer else None, when, extent)
        return Scope(self._guard, lambda *args, **kwargs: event(), when=when, extent=extent)

    def _idleness(self, key: bool | Location, extent: Extent) -> Scope:
        recorder = self._recorder
        if not isinstance(key, Location):
            return self._event(key, recorder.idle, extent=extent)

        def tell(answer: object) -> None:
            if answer == "waiting":
                recorder.requests_wait()
            elif answer == "maybe":
                recorder.maybe_idle()
            elif answer:
                recorder.idle()

        return self._hook(key, tell, extent=extent)

    def _span(self) -> Span:
        probe, recorder = self._probe, self._recorder
        emitted = partial(_engine_emits, probe.emitted_if, probe.nvtx_emitted_if)
        nvtx = probe.group in recorder.settings.nvtx
        return Span(probe.name, recorder.journal, probe.color, nvtx, emitted, probe.role)

    def _step_source(self) -> StepSource:
        probe = self._probe
        stage = None if probe.step == INFERRED_STAGE else probe.step
        describe = infer_sizes if stage else infer_step
        source = StepSource(
            self._source_name, describe, stage or "other", bool(probe.ends_step), probe.idle_follows
        )
        if probe.describe:
            source.describe = _lazily(probe.describe, partial(setattr, source, "describe"))
        return source

    def _rank_is(self, fields: dict[str, Any]) -> None:
        rank = Rank(**fields)
        numbers = (rank.number, rank.world_size, rank.tp, rank.dp or 0, rank.pp or 0, rank.ep or 0)
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise TypeError("rank must give plain int")
        if rank.role not in (None, *get_args(ServerRole)):
            raise ValueError("a rank's role must be prefill or decode")
        if not isinstance(rank.shares_collectives, bool | None):
            raise TypeError("shares_collectives must be True or False")
        self._recorder.rank_is(rank, self._source_name)

    def _model_is(self, answer: Any) -> None:
        self._recorder.model_is(**(answer if isinstance(answer, dict) else {"model": answer}))

    def _graphs_begin(self, /, *args: Any, **kwargs: Any) -> bool | None:
        return self._recorder.graph_building_begins() or None

    def _work_begins(self, stream_of: Function | None, /, *args: Any, **kwargs: Any) -> tuple[Any] | None:
        if (stream := stream_of and stream_of(*args, **kwargs)) is False:
            return None
        self._recorder.step_launches_work(stream)
        return (stream,)

    def _warn_of_forward_thread(self) -> None:
        if self._recorder.progress.is_armed:
            self._recorder.journal.warn(
                "forward-thread",
                f"this {self._source_name} runs the forward on another thread, so a capture misses its"
                f" operators and spans (not its kernels): {self._probe.forward_thread}",
            )

    def _wrap_returned(self, returned: Function, /, *args: Any, **kwargs: Any) -> Function:
        scopes = [scope for scope in self._scopes if scope.extent is not Extent.RESULT]
        result_scopes = [scope for scope in self._scopes if scope.extent is Extent.RESULT]
        return functools.update_wrapper(wrap_call(returned, scopes, result_scopes, args[:1]), returned)


def _lazily(at: Location, remember: Callable[[Function], object] = lambda _: None) -> Function:
    """A hook is imported at its first call: while the probe attaches, the import could be circular."""

    function: Any = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal function
        if function is None:
            function = functools.reduce(getattr, at.attribute.split("."), importlib.import_module(at.module))
            remember(function)
        return function(*args, **kwargs)

    return call


def _engine_emits(annotation: tuple[Location, ...], nvtx: tuple[Location, ...]) -> tuple[bool, bool]:
    def any_is_true(locations: tuple[Location, ...]) -> bool:
        return any(getattr(sys.modules.get(at.module), at.attribute, None) for at in locations)

    return any_is_true(annotation), any_is_true(nvtx)


def _enter_context(context: AbstractContextManager[Any]) -> AbstractContextManager[Any]:
    context.__enter__()
    return context


def _exit_context(context: AbstractContextManager[Any]) -> None:
    context.__exit__(None, None, None)
