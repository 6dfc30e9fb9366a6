"""--preflight: each rank is measured once, before its model loads, and writes its own result."""

import os
import sys
from contextlib import ExitStack
from functools import update_wrapper
from typing import Any

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Fuse, note
from gpuprof_auto.inside.patches import Patch, call_before
from gpuprof_auto.inside.steps.stepper import default_rank

_measured_pid: int | None = None
_is_wanted = False


def arm(serving_engines: tuple[str, ...], undo: ExitStack) -> None:
    """Those engines' tables call `measure_once`. Any other program is measured at its first module."""
    global _is_wanted
    _is_wanted = True

    def watch_modules(torch: Any) -> None:
        def unless_an_engine_will() -> None:
            if not any(engine in sys.modules for engine in serving_engines):
                measure_once()

        undo.callback(call_before(torch.nn.Module, "__init__", unless_an_engine_will).undo)

    def stand_in_for_sglangs(module: Any) -> None:
        # Its own has two of our tests, keeps no result, and waits for every rank.
        undo.callback(Patch(module, "execute", lambda own: update_wrapper(lambda: measure_once(), own)).undo)

    undo.callback(_disarm)
    torch_api.when_imported("torch", watch_modules, "--preflight")
    torch_api.when_imported("sglang.srt.utils.slow_rank_detector", stand_in_for_sglangs, "--preflight")


def measure_once(*args: Any, **kwargs: Any) -> None:
    global _measured_pid
    if _is_wanted and _measured_pid != os.getpid():
        _measured_pid = os.getpid()
        Fuse("--preflight").call(_measure)


def _measure() -> None:
    from gpuprof_auto.preflight.measure import TIMEOUT_S, measure_rank, own_device_index

    rank = default_rank()
    note(measure_rank(rank.number, rank.world_size, own_device_index(torch_api.torch), TIMEOUT_S))


def _disarm() -> None:
    global _is_wanted
    _is_wanted = False
