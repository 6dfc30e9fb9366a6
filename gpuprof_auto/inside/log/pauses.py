"""What stops a process in mid-step: garbage collection, compilation and our own captures."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.log import rings
from gpuprof_auto.inside.patches import Patch
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope, wrap
from gpuprof_auto.rundir.step_log import GC, TORCH_COMPILE, TRITON_COMPILE
from gpuprof_auto.settings.probe_table import Location

_SHORTEST_YOUNG_GC_NS = 100_000  # most young collections are far shorter, and would fill the ring
_OLDEST_GENERATION = 2
_COMPILERS = {
    TORCH_COMPILE: torch_api.COMPILE_FRAME,
    TRITON_COMPILE: Location("triton.compiler.compiler", "compile"),
}

_gc_names = [rings.name_code(f"{GC} generation {generation}") for generation in range(3)]
_gc_record: rings.OpenRecord | None = None
_gc_began_ns = 0


@contextmanager
def logged(name: str) -> Iterator[None]:
    record = rings.open_pause(rings.name_code(name))
    try:
        yield
    finally:
        if record is not None:
            rings.close(record)


def watch_this_process(*args: Any, **kwargs: Any) -> None:
    """A hook for a process that runs no step, but whose pauses hold up every request."""
    rings.is_open()


def watch(undo: ExitStack) -> None:
    def patch_compiler(name: str, module: Any) -> None:
        undo.callback(Patch(module, _COMPILERS[name].attribute, partial(wrap, scope=_Pause(name))).undo)

    rings.on_creation.append(_watch_gc)
    undo.callback(_stop_watching_gc)
    for name, at in _COMPILERS.items():
        torch_api.when_imported(at.module, partial(patch_compiler, name), f"logging {name}")


class _Pause(Scope):
    def __init__(self, name: str) -> None:
        self._name = rings.name_code(name)

    def enter(self, args: Args, kwargs: Kwargs) -> rings.OpenRecord | None:
        return rings.open_pause(self._name)

    def exit(self, entered: rings.OpenRecord) -> None:
        rings.close(entered)


def _watch_gc() -> None:
    if _on_gc not in gc.callbacks:
        gc.callbacks.append(_on_gc)


def _stop_watching_gc() -> None:
    rings.on_creation.remove(_watch_gc)
    with suppress(ValueError):
        gc.callbacks.remove(_on_gc)


def _on_gc(phase: str, info: dict[str, int]) -> None:
    global _gc_record, _gc_began_ns
    generation = info["generation"]
    if phase == "start":
        _gc_began_ns = rings.now_ns()
        _gc_record = rings.open_pause(_gc_names[generation]) if generation == _OLDEST_GENERATION else None
    elif _gc_record is not None:
        rings.close(_gc_record)
    elif rings.span_slots is not None and rings.now_ns() - _gc_began_ns >= _SHORTEST_YOUNG_GC_NS:
        rings.close((next(rings.pause_slots), _gc_names[generation], _gc_began_ns))


torch_api.keep_dynamo_out_of(_on_gc.__code__, with_callees=True)
