"""CUDA_PROFILER: telling a tool that runs the program, such as Nsight Systems, when to record."""

import os
from contextlib import ExitStack

from gpuprof_auto.inside import accelerator, torch_api
from gpuprof_auto.inside.capture.backends.backend import Backend, Unavailable
from gpuprof_auto.inside.capture.backends.nsys_session import session_of
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans import nvtx_ranges
from gpuprof_auto.rundir.layout import Piece
from gpuprof_auto.rundir.names import NSYS_CAPTURE_RANGE
from gpuprof_auto.settings.options import Settings


class CudaProfiler(Backend):
    """By cudaProfilerStart and Stop, and by an NVTX range, which nsys also obeys and which needs no GPU."""

    activities = ("CUDA_PROFILER",)

    def __init__(self, settings: Settings, piece: Piece, journal: Journal) -> None:
        self._has_cuda = accelerator.kind() == "cuda"
        self._domain = nvtx_ranges.domain(journal)
        if not self._has_cuda and self._domain is None:
            raise Unavailable("CUDA_PROFILER has nothing to tell: this process has no CUDA and no NVTX tool")
        run = journal.run
        self._session = session_of(run.nsys_switches, os.getpid()) if settings.nsys and run else None
        self._started = ExitStack()

    def start(self) -> None:
        if self._session is None:
            self._start_tool()
        else:
            self._session.enter(self._start_tool)

    def stop(self, keep: bool) -> None:
        if self._session is None:
            self._started.close()
        else:
            self._session.leave(self._started.close)

    def _start_tool(self) -> None:
        with ExitStack() as started:
            if self._domain is not None:
                opened = self._domain.start_range(nvtx_ranges.attributes(NSYS_CAPTURE_RANGE, None))
                started.callback(self._domain.end_range, opened)
            if self._has_cuda:
                torch_api.torch.cuda.profiler.start()
                started.callback(torch_api.torch.cuda.profiler.stop)
            self._started = started.pop_all()
