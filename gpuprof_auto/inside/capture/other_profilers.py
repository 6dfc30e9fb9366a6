"""Noticing the program's own torch profiler. Two at once crash the process."""

from collections.abc import Callable
from functools import partial

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.patches import Patch
from gpuprof_auto.inside.spans.wrappers import Args, Kwargs, Scope, wrap


class _Notify(Scope):
    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback

    def enter(self, args: Args, kwargs: Kwargs) -> None:
        self._callback()


def watch_other_profilers(arrives: Callable[[], object], leaves: Callable[[], object]) -> list[Patch]:
    """`arrives` runs before the other profiler touches Kineto, which it does from its warm-up on."""
    callbacks = dict.fromkeys(torch_api.PROFILER_ARRIVES, arrives) | {torch_api.PROFILER_LEAVES: leaves}
    return [
        Patch(torch_api.profiler, name, partial(wrap, scope=_Notify(callback)))
        for name, callback in callbacks.items()
    ]
