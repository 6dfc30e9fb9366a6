"""--record-graphs: a trace of each call in which an engine builds graphs, to name their kernels later."""

from dataclasses import replace

from gpuprof_auto.inside import accelerator, threads, torch_api
from gpuprof_auto.inside.capture.backends.backend import Backend
from gpuprof_auto.inside.capture.backends.choose import choose_backends
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans.layers import LayerSpans
from gpuprof_auto.rundir.records import GraphsRecorded
from gpuprof_auto.settings import rocm
from gpuprof_auto.settings.options import DEFAULT_LAYERS, Settings

_ACTIVITIES = frozenset({"CPU", "GPU"})


class GraphRecorder:
    """A call within another begins a new file, so that an engine's many graphs are not all held at once."""

    def __init__(self, settings: Settings, journal: Journal, layers: LayerSpans) -> None:
        self._settings, self._journal, self._layers = settings, journal, layers
        self._recording: Backend | None = None
        self._number = self._depth = self._rank = 0
        self._thread: int | None = None
        self._is_over = False

    def call_begins(self, rank: int) -> bool:
        """Whether `call_ends` is due."""
        if rank not in (self._settings.ranks or {0}) or self._thread not in (None, threads.get_ident()):
            return False
        self._depth, self._thread, self._rank = self._depth + 1, threads.get_ident(), rank
        if accelerator.is_safe_to_profile():  # the syncs of a start or stop would void a graph
            self._write()
            self._start()
        return True

    def call_ends(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._thread = None
            self._write()

    def stop_for_other_profiler(self) -> None:
        """To the program's own profiler, or to the end of the session."""
        if self._recording is not None and self._thread == threads.get_ident():
            self._is_over = True
            self._write()

    def disown(self) -> None:
        if self._recording is not None:
            self._recording.disown()

    def _start(self) -> None:
        if self._is_over or not accelerator.kind() or self._journal.run is None:
            return
        if reason := self._obstacle():
            self._journal.warn("graphs-not-recorded", f"--record-graphs records no further graph: {reason}")
            self._is_over = True
            return
        layers = 0 if self._layers.would_recompile else self._settings.layers or DEFAULT_LAYERS
        settings = replace(
            self._settings,
            activities=_ACTIVITIES,
            light=False,
            with_stack=False,
            record_shapes=True,
            layers=layers,
        )
        self._number += 1
        piece = self._journal.folder().graph_capture(self._number)
        recording = choose_backends(settings, piece, self._journal, self._layers)
        recording.start()
        self._recording = recording

    def _write(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop(keep=True)
            self._journal.append(GraphsRecorded(self._number, self._rank))

    def _obstacle(self) -> str | None:
        assert self._journal.run is not None
        if torch_api.profiler._is_profiler_enabled or self._settings.activities & {"RPD", "CUDA_PROFILER"}:
            return "another profiler has the GPU"
        if self._journal.run.size_bytes() >= self._settings.max_disk_bytes / 2:
            return "the run directory has reached half of --max-disk"
        return rocm.refusal(_ACTIVITIES, self._settings.force)
