"""Spans for submodules, named by their paths.

They wrap `Module.__call__`, above any compiled code. A hook on a module would be traced by torch.compile.
"""

import weakref
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.core.conditions import ALWAYS, NEVER
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans.span import OpenSpan, Span
from gpuprof_auto.inside.wrapping.patches import Patch, add_scopes
from gpuprof_auto.inside.wrapping.scope import Scope
from gpuprof_auto.rundir.records import LayersNamed
from gpuprof_auto.settings.options import Settings


class LayerSpans:
    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._settings, self._journal = settings, journal
        self._is_gated = "layers" in settings.nvtx
        self._guard = Guard(journal, "--layers")
        self._scope = Scope(self._guard, self._begin, Span.close)
        self._patch: Patch | None = None
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._named_for: tuple[int, bool] | None = None
        self._spans: dict[int, Span | None] = {}  # by id, since a module need not be hashable
        self._noted_heads: set[str] = set()
        self._is_pinned = self._has_compiled = False
        self.set_recording(None)

    @property
    def would_recompile(self) -> bool:
        return self._has_compiled and not self._is_pinned

    def add_model(self, model: Any) -> bool:
        """Engines name their model, because they call its `forward` and its children would seem roots.

        Says whether it is a new one.
        """
        if is_new := id(model) not in self._models:
            self._models[id(model)] = model
            if self._named_for is not None:
                self._guard.call(self._name_children, model)
        return is_new

    def set_recording(self, piece: Settings | None) -> None:
        """The settings of the piece that is being recorded, if any."""
        depth = piece.layers if piece else self._settings.layers if self._is_gated else 0
        if depth and self.would_recompile:
            advice = "--layers would recompile this program now: give it when the run starts"
            self._journal.warn("activity-skipped", advice)
            depth = 0
        wanted = depth, self._is_gated or (piece is not None and "CUDA_PROFILER" in piece.activities)
        if depth and wanted != self._named_for:
            self._named_for = wanted
            self._spans.clear()
            for model in list(self._models.values()):
                self._guard.call(self._name_children, model)
        self._is_on = bool(depth) and not self._guard.is_off
        self._scope.when = ALWAYS if self._is_on else NEVER
        self.update()

    def before_compiling(self) -> None:
        """Compiled code guards on `Module.__call__`, so it must not change after a torch.compile."""
        self._has_compiled = True
        self._is_pinned = self._is_pinned or self._is_on or bool(self._settings.layers)
        self.update()

    def update(self) -> None:
        is_wanted = (self._is_on or self._is_pinned) and torch_api.torch is not None
        if is_wanted and self._patch is None:
            self._patch = add_scopes(torch_api.torch.nn.Module, "__call__", self._scope)
        elif not is_wanted and self._patch is not None and self._patch.undo():
            self._patch = None

    def close(self) -> None:
        self._scope.switch_off()
        self._is_on = self._is_pinned = False
        self.update()

    def _begin(self, module: Any, /, *args: Any, **kwargs: Any) -> OpenSpan | None:
        if not self._models and id(module) not in self._spans:
            self._name_children(module)
        span = self._spans.get(id(module))
        return span.open() if span is not None and span.is_traced() else None

    def _name_children(self, root: Any) -> None:
        assert self._named_for is not None
        (depth, nvtx), heads = self._named_for, set()
        for path, module in root.named_modules():
            if id(module) not in self._spans:
                weakref.finalize(module, self._spans.pop, id(module), None)
            path = path.replace("_orig_mod.", "")  # torch.compile's wrapper
            is_shown = path and path.count(".") < depth
            self._spans[id(module)] = (
                Span(path, self._journal, nvtx=nvtx, is_logged=False) if is_shown else None
            )
            heads.add(path.partition(".")[0])
        if heads := heads - self._noted_heads - {""}:
            self._noted_heads |= heads
            self._journal.note(LayersNamed(tuple(sorted(heads))))
