"""Steps of a program that names none: calls of its dominant root module.

A root is a module called from outside any other. The dominant one is the largest seen so far,
which leaves out losses, metrics and preprocessing.
"""

import weakref
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from typing import Any

from gpuprof_auto.inside import core, torch_api
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.probes.step_label import StepLabel
from gpuprof_auto.inside.recorder import Recorder
from gpuprof_auto.inside.steps.source import Description, StepSource, infer_step
from gpuprof_auto.inside.wrapping.patches import Patch, add_scopes
from gpuprof_auto.inside.wrapping.scope import Scope


@dataclass(slots=True)
class _Call:
    """Of a root or of an engine's loop. Inside it, a module call is no step."""

    is_engine_loop: bool
    step: core.Step | None = None
    is_open: bool = True
    outer: "_Call | None" = None


class RootModuleSteps:
    """Wraps `Module.__call__`. Global module hooks cost more, and make torch.compile warn."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._source = StepSource("the root module", self._describe)
        guard = Guard(recorder.journal, "finding steps by the root module")
        guard.when_off.append(recorder.idle)  # no further step will end the capture
        self._scopes = Scope(guard, self._begin, self._end), StepLabel(recorder, self._source)
        self._outer: ContextVar[_Call | None] = ContextVar("gpuprof_root", default=None)
        self._sizes: dict[int, int] = {}  # by id, since a module need not be hashable
        self._dominant_size: int | None = None
        self._patch: Patch | None = None

    def install(self, torch: Any) -> None:
        if self._scopes[0].when:
            self._patch = add_scopes(torch.nn.Module, "__call__", *self._scopes)

    def switch_off(self) -> None:
        for scope in self._scopes:
            scope.switch_off()
        if self._patch is not None:
            self._patch.undo()

    def engine_loop_begins(self, /, *args: Any, **kwargs: Any) -> _Call | None:
        """Until it ends, an engine says what the steps are."""
        if (outer := self._outer.get()) is not None and outer.is_open:
            if outer.is_engine_loop:
                return None
            if outer.step is not None:  # the root only wraps the engine, so it is not the step after all
                self.switch_off()
                self._recorder.start_over()
        self._outer.set(loop := _Call(is_engine_loop=True, outer=outer))
        return loop

    def engine_loop_ends(self, loop: _Call) -> None:
        loop.is_open = False
        self._outer.set(loop.outer)
        self._recorder.idle()

    def _begin(self, /, *args: Any, **kwargs: Any) -> _Call | None:
        if (outer := self._outer.get()) is not None and outer.is_open:
            return None
        self._outer.set(root := _Call(False, core.begin_step(self._source, *args, **kwargs)))
        return root

    def _end(self, root: _Call) -> None:
        root.is_open = False
        if root.step is not None:
            core.step_returns(root.step)

    def _describe(self, module: Any, /, *args: Any, **kwargs: Any) -> Description | None:
        size = self._size(module)
        if self._dominant_size is not None:
            if size < self._dominant_size:
                return None
            if size > self._dominant_size:
                self._recorder.start_over()
        self._dominant_size = size
        self._recorder.model_is(module)
        return infer_step(*args, **kwargs)

    def _size(self, module: Any) -> int:
        if id(module) not in self._sizes:
            is_lazy = torch_api.torch.nn.parameter.is_lazy
            tensors = chain(module.parameters(), module.buffers())
            self._sizes[id(module)] = sum(tensor.numel() for tensor in tensors if not is_lazy(tensor))
            weakref.finalize(module, self._sizes.pop, id(module), None)
        return self._sizes[id(module)]
