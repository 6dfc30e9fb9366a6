"""Noticing the program's own torch profiler. Two at once crash the process."""

from collections.abc import Callable

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.wrapping.patches import Patch, call_before


def watch_other_profilers(
    arrives: Callable[[], object], leaves: Callable[[], object], guard: Guard
) -> list[Patch]:
    """`arrives` runs before the other profiler touches Kineto, which it does from its warm-up on."""
    callbacks = dict.fromkeys(torch_api.PROFILER_ARRIVES, arrives) | {torch_api.PROFILER_LEAVES: leaves}
    return [call_before(torch_api.profiler, name, callback, guard) for name, callback in callbacks.items()]
