"""Spans for submodules, named by their paths.

They wrap `Module.__call__`, above any compiled code. A hook on a module would be traced by torch.compile.
"""

import weakref
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Fuse, note, warn
from gpuprof_auto.inside.patches import Patch
from gpuprof_auto.inside.spans.span import OpenSpan, Span
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope, wrap
from gpuprof_auto.rundir.records import LayersNamed
from gpuprof_auto.settings.options import Settings


class LayerSpans(Scope):
    def __init__(self) -> None:
        self._patch: Patch | None = None
        self.configure(Settings())

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._is_gated = "layers" in settings.nvtx
        self._fuse = Fuse("--layers")
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._named_for: tuple[int, bool] | None = None
        self._spans: dict[int, Span | None] = {}  # by id, since a module need not be hashable
        self._noted_heads: set[str] = set()
        self._is_pinned = self._has_compiled = False
        self.set_recording(None)

    def add_model(self, model: Any) -> None:
        """Engines name their model, because they call its `forward` and its children would seem roots."""
        if id(model) not in self._models:
            self._models[id(model)] = model
            if self._named_for is not None:
                self._fuse.call(self._name_children, model)

    def set_recording(self, piece: Settings | None) -> None:
        """The settings of the piece that is being recorded, if any."""
        depth = piece.layers if piece else self._settings.layers * self._is_gated
        if depth and self._has_compiled and not self._is_pinned:
            warn("activity-skipped", "--layers would recompile this program now: give it when the run starts")
            depth = 0
        wanted = depth, self._is_gated or (piece is not None and "CUDA_PROFILER" in piece.activities)
        if depth and wanted != self._named_for:
            self._named_for = wanted
            self._spans.clear()
            for model in list(self._models.values()):
                self._fuse.call(self._name_children, model)
        self._is_on = bool(depth)
        self.update()

    def before_compiling(self) -> None:
        """Compiled code guards on `Module.__call__`, so it must not change after a torch.compile."""
        self._has_compiled = True
        self._is_pinned = self._is_pinned or self._is_on or bool(self._settings.layers)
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
        if not self._models and id(args[0]) not in self._spans:
            self._fuse.call(self._name_children, args[0])
        span = self._spans.get(id(args[0]))
        return span.open() if span is not None and span.is_wanted() else None

    def exit(self, entered: OpenSpan) -> None:
        Span.close(entered)

    def _name_children(self, root: Any) -> None:
        assert self._named_for is not None
        (depth, nvtx), heads = self._named_for, set()
        for path, module in root.named_modules():
            if id(module) not in self._spans:
                weakref.finalize(module, self._spans.pop, id(module), None)
            path = path.replace("_orig_mod.", "")  # torch.compile's wrapper
            is_shown = path and path.count(".") < depth
            self._spans[id(module)] = Span(path, nvtx=nvtx, is_logged=False) if is_shown else None
            heads.add(path.partition(".")[0])
        if heads := heads - self._noted_heads - {""}:
            self._noted_heads |= heads
            note(LayersNamed(tuple(sorted(heads))))


layers = LayerSpans()
