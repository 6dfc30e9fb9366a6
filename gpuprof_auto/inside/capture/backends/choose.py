"""Which back ends serve the activities that were asked for."""

from collections.abc import Callable

from gpuprof_auto.inside import accelerator, torch_api
from gpuprof_auto.inside.capture.backends.ascend import AscendProfiler
from gpuprof_auto.inside.capture.backends.backend import Backend, Backends, Unavailable
from gpuprof_auto.inside.capture.backends.cuda_profiler import CudaProfiler
from gpuprof_auto.inside.capture.backends.layers import LayersInPiece
from gpuprof_auto.inside.capture.backends.memory_history import MemoryHistory
from gpuprof_auto.inside.capture.backends.rpd import RpdTracer
from gpuprof_auto.inside.capture.backends.torch_profiler import TorchProfiler
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans.layers import LayerSpans
from gpuprof_auto.rundir.layout import Piece
from gpuprof_auto.settings.options import Settings


def _framework_profiler(settings: Settings, piece: Piece, journal: Journal) -> Backend:
    is_ascend = "GPU" in settings.activities and accelerator.kind() == "npu"
    return (AscendProfiler if is_ascend else TorchProfiler)(settings, piece, journal)


# Outermost first, so that no timeline holds the writing of another's file.
_BY_ACTIVITY: dict[tuple[str, ...], Callable[[Settings, Piece, Journal], Backend]] = {
    ("MEM",): MemoryHistory,
    ("CUDA_PROFILER",): CudaProfiler,
    ("RPD",): RpdTracer,
    ("CPU", "GPU"): _framework_profiler,
}


def choose_backends(settings: Settings, piece: Piece, journal: Journal, layers: LayerSpans) -> Backend:
    backends, reasons = [], []
    for activities, make in _BY_ACTIVITY.items():
        try:
            if settings.activities.intersection(activities):
                backends.append(make(settings, piece, journal))
        except Unavailable as reason:
            reasons.append(str(reason))
    if not backends:
        raise Unavailable("; ".join(reasons))
    for text in reasons:
        journal.warn("activity-skipped", text)
    if {RpdTracer, TorchProfiler} <= set(map(type, backends)) and torch_api.torch.version.hip:
        journal.warn(
            "two-tracers",
            "on ROCm torch's profiler starts a GPU tracer even for CPU, so two run beside each other:"
            " if RPD's trace lacks kernels, use --activities RPD alone",
        )
    return Backends([*backends, LayersInPiece(settings, layers)])
