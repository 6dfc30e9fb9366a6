"""--preflight: each rank is measured once, before its model loads, and writes its own result."""

import os
import sys

from gpuprof_auto.inside import torch_api
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.recorder import Recorder, default_rank
from gpuprof_auto.settings.probe_table import ProbeTable


class PreflightRunner:
    """An engine's table says when. Any other program is measured at its first module."""

    def __init__(self, recorder: Recorder, engines: list[ProbeTable]) -> None:
        self._journal = recorder.journal
        self.is_wanted = recorder.settings.preflight and recorder.journal.run is not None
        saying_when = [table for table in engines if any(probe.preflight for probe in table.probes)]
        self._packages = {package for table in saying_when for package in table.packages}
        self._measured_pid: int | None = None

    def unless_an_engine_will(self) -> None:
        if self._packages.isdisjoint(sys.modules):
            self.measure_once()

    def measure_once(self) -> None:
        if self._measured_pid != os.getpid():
            self._measured_pid = os.getpid()
            Guard(self._journal, "--preflight").call(self._measure)

    def _measure(self) -> None:
        from gpuprof_auto.preflight.measure import TIMEOUT_S, measure_rank, own_device_index

        rank, device = default_rank(), own_device_index(torch_api.torch)
        self._journal.note(measure_rank(rank.number, rank.world_size, device, TIMEOUT_S))
