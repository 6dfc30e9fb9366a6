"""Steps of a program that names none: calls of its dominant root module.

A root is a module called from outside any other. The dominant one is the largest seen so far,
which leaves out losses, metrics and preprocessing.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.patches import Patch
from gpuprof_auto.inside.spans.layers import layers
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope, wrap
from gpuprof_auto.inside.steps.scope import StepScope
from gpuprof_auto.inside.steps.step import Step, infer_step
from gpuprof_auto.inside.steps.stepper import stepper

SOURCE = "the root module"


class _ThreadState(threading.local):
    depth = 0  # of roots and engines' loops, inside which a module call is no step
    stepping: "RootModuleSteps | None" = None


_thread = _ThreadState()


class RootModuleSteps(Scope):
    """Wraps `Module.__call__`. Global module hooks cost more, and make torch.compile warn."""

    def __init__(self) -> None:
        self._fuse = Fuse("finding steps by the root module")
        self._steps = StepScope(SOURCE, self._describe, self._fuse)
        self._sizes: dict[int, int] = {}  # by id, since a module need not be hashable
        self._dominant_size: int | None = None
        self._patch: Patch | None = None

    def install(self, torch: Any) -> None:
        if not self._fuse.blown:
            self._patch = Patch(torch.nn.Module, "__call__", lambda call: wrap(call, self))

    def switch_off(self) -> None:
        self._steps.switch_off()
        if self._patch is not None:
            self._patch.undo()

    def enter(self, args: Args, kwargs: Kwargs) -> tuple[Any] | None:
        if _thread.depth or stepper.thread.step is not None:
            return None
        entered = self._steps.enter(args, kwargs)
        _thread.depth, _thread.stepping = 1, self if entered else None
        return (entered,)

    def exit(self, entered: tuple[Any]) -> None:
        _thread.depth, _thread.stepping = 0, None
        if entered[0] is not None:
            self._steps.exit(entered[0])

    def _describe(self, args: Args, kwargs: Kwargs) -> Step | None:
        size = self._size(args[0])
        if self._dominant_size is not None:
            if size < self._dominant_size:
                return None
            if size > self._dominant_size:
                stepper.start_over()
        self._dominant_size = size
        layers.add_model(args[0])
        return infer_step(args[1:], kwargs)

    def _size(self, module: Any) -> int:
        if id(module) not in self._sizes:
            is_lazy = torch_api.torch.nn.parameter.is_lazy
            tensors = chain(module.parameters(), module.buffers())
            self._sizes[id(module)] = sum(tensor.numel() for tensor in tensors if not is_lazy(tensor))
            weakref.finalize(module, self._sizes.pop, id(module), None)
        return self._sizes[id(module)]


@contextmanager
def engine_loop(*args: Any, **kwargs: Any) -> Iterator[None]:
    """Within this block an engine says what the steps are."""
    if _thread.stepping is not None:  # the root only wraps the engine, so it is not the step after all
        _thread.stepping.switch_off()
        _thread.stepping = None
        stepper.start_over()
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
