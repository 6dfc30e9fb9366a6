"""CPU and GPU: torch's own profiler."""

import ctypes
import errno

from gpuprof_auto.inside import accelerator, torch_api
from gpuprof_auto.inside.capture.backends.backend import Backend, Unavailable
from gpuprof_auto.inside.capture.backends.open_records import OpenRecords
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.rundir.layout import Piece
from gpuprof_auto.settings.options import Settings


class TorchProfiler(Backend):
    """torch records only the thread that starts it, and segfaults if another stops it."""

    has_ever_started = False

    def __init__(self, settings: Settings, piece: Piece, journal: Journal) -> None:
        if torch_api.torch is None:
            raise Unavailable("the program has not imported torch, whose profiler makes the captures")
        cpu = "CPU" in settings.activities
        device = accelerator.kind() if "GPU" in settings.activities else None
        if not cpu and not device:
            raise Unavailable("GPU activity was asked for, and this process uses no GPU")
        self.activities = (("CPU",) if cpu else ()) + (("GPU",) if device else ())
        self._path = piece.trace
        self._records = OpenRecords(journal)
        self._profiler = torch_api.new_profiler(
            torch_api.ProfilerOptions(
                cpu, device, not settings.light, settings.with_stack, settings.record_shapes
            )
        )

    def start(self) -> None:
        TorchProfiler.has_ever_started = True
        with self._records.tracked():
            self._profiler.start()

    def stop(self, keep: bool) -> None:
        try:
            self._records.close()
        finally:
            self._profiler.stop(self._path if keep else None)
        if keep and not self._path.exists():  # Kineto only logs its failure
            raise OSError(errno.EIO, f"torch could not write {self._path}")

    def clear_after_takeover(self) -> None:
        self._records.close()
        self._profiler.clear_after_takeover()

    def disown(self) -> None:
        self._records.forget()
        torch_api.disown_profiler()


def let_forked_child_exit() -> None:
    """Once Kineto has run, its C++ destructor waits for a thread that a forked child does not have.

    So there `exit` flushes C's streams and ends before the inherited destructors. Python's own exit
    hooks have run by then.
    """
    if TorchProfiler.has_ever_started:
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)  # called with the exit status; the last registered runs first
        libc["__cxa_atexit"](libc.fflush, None, None)
