"""Spans for submodules, named by their paths.

They wrap `Module.__call__`, above any compiled code. A hook on a module would be traced by torch.compile.
"""

import weakref
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.inside.patches import Patch
from gpuprof_auto.inside.spans.span import OpenSpan, Span
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope, wrap
from gpuprof_auto.settings.options import Settings


class LayerSpans(Scope):
    def __init__(self) -> None:
        self._patch: Patch | None = None
        self.configure(Settings())

    def configure(self, settings: Settings) -> None:
        self._depth = settings.layers
        self._is_gated = "layers" in settings.nvtx
        self._nvtx = self._is_gated or "CUDA_PROFILER" in settings.activities
        self._fuse = Fuse("--layers")
        self._spans: dict[int, Span | None] = {}  # by id, since a module need not be hashable
        self._has_model = self._is_pinned = False
        self.set_recording(False)

    def add_model(self, model: Any) -> None:
        """Engines name their model, because they call its `forward` and its children would seem roots."""
        if self._depth and id(model) not in self._spans:
            self._has_model = True
            self._fuse.call(self._name_children, model)

    def set_recording(self, is_recording: bool) -> None:
        self._is_on = bool(self._depth) and (is_recording or self._is_gated)
        self.update()

    def pin(self) -> None:
        """Compiled code guards on `Module.__call__`, so it must not change after a torch.compile."""
        self._is_pinned = bool(self._depth)
        self.update()

    def update(self) -> None:
        is_wanted = (self._is_on or self._is_pinned) and torch_api.torch is not None
        if is_wanted and self._patch is None:
            self._patch = Patch(torch_api.torch.nn.Module, "__call__", lambda call: wrap(call, self))
        elif not is_wanted and self._patch is not None and self._patch.undo():
            self._patch = None

    def enter(self, args: Args, kwargs: Kwargs) -> OpenSpan | None:
        if not self._is_on:
            return None
        if not self._has_model and id(args[0]) not in self._spans:
            self._fuse.call(self._name_children, args[0])
        span = self._spans.get(id(args[0]))
        return span.open() if span is not None and span.is_wanted() else None

    def exit(self, entered: OpenSpan) -> None:
        Span.close(entered)

    def _name_children(self, root: Any) -> None:
        for path, module in root.named_modules():
            if id(module) not in self._spans:
                weakref.finalize(module, self._spans.pop, id(module), None)
            path = path.replace("_orig_mod.", "")  # torch.compile's wrapper
            is_shown = path and path.count(".") < self._depth
            self._spans[id(module)] = Span(path, nvtx=self._nvtx) if is_shown else None


layers = LayerSpans()
