"""CPU and GPU on an Ascend NPU, whose profiler is torch_npu's own."""

import importlib

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.capture.backends.backend import Backend
from gpuprof_auto.inside.capture.backends.open_records import OpenRecords
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.rundir.layout import Piece
from gpuprof_auto.settings.options import Settings


class AscendProfiler(Backend):
    """It leaves raw data. Making a trace of that is slow and starts processes, so the launcher does it."""

    def __init__(self, settings: Settings, piece: Piece, journal: Journal) -> None:
        profiler = importlib.import_module("torch_npu.profiler")
        self.activities = ("CPU", "NPU") if "CPU" in settings.activities else ("NPU",)
        self._piece = piece
        self._records = OpenRecords(journal)
        self._profile = profiler.profile(
            activities=[getattr(profiler.ProfilerActivity, name) for name in self.activities],
            on_trace_ready=profiler.tensorboard_trace_handler(str(piece.ascend_folder), analyse_flag=False),
            with_stack=settings.with_stack,
            record_shapes=settings.record_shapes,
        )

    def start(self) -> None:
        with self._records.tracked():
            self._profile.start()
        torch_api.set_profiler_flag(True)  # torch_npu does not, and spans go by it

    def stop(self, keep: bool) -> None:
        torch_api.set_profiler_flag(False)
        try:
            self._records.close()
        finally:
            self._profile.stop()
        if keep and not any(self._piece.ascend_folder.glob("*")):  # it only prints its errors
            raise OSError(f"torch_npu wrote nothing in {self._piece.ascend_folder}")

    def disown(self) -> None:
        self._records.forget()
        torch_api.disown_profiler()
