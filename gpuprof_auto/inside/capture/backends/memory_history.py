"""MEM: the history of torch's device allocator, as a snapshot for PyTorch's memory viewer."""

from typing import Any

from gpuprof_auto.inside import accelerator, torch_api
from gpuprof_auto.inside.capture.backends.backend import Backend, Unavailable
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.rundir.layout import Piece
from gpuprof_auto.settings.options import Settings

_MAX_ENTRIES = 100_000


class MemoryHistory(Backend):
    activities = ("MEM",)

    def __init__(self, settings: Settings, piece: Piece, journal: Journal) -> None:
        self._memory: Any = getattr(accelerator.module(), "memory", None)
        if not hasattr(self._memory, "_record_memory_history"):
            raise Unavailable(
                "MEM records a GPU's allocator, and this process uses no GPU that torch can do it for"
            )
        self._piece = piece
        self._is_the_programs = accelerator.kind() == "cuda" and torch_api.is_cuda_memory_history_on()

    def start(self) -> None:
        if not self._is_the_programs:
            # With C++ frames a snapshot can take minutes.
            self._memory._record_memory_history(
                enabled="all", context="all", stacks="python", max_entries=_MAX_ENTRIES
            )

    def stop(self, keep: bool) -> None:
        try:
            if keep:
                self._memory._dump_snapshot(str(self._piece.snapshot))
        finally:
            if not self._is_the_programs:
                self._memory._record_memory_history(enabled=None)
