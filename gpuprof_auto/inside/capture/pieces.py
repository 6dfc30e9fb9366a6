"""Carrying out the trigger's actions: one recording at a time, and a journal record of each result."""

import time
import zlib
from contextlib import suppress

from gpuprof_auto.inside.capture.backends.backend import Backend, Unavailable
from gpuprof_auto.inside.capture.backends.choose import choose_backends
from gpuprof_auto.inside.capture.cuts import Cuts
from gpuprof_auto.inside.capture.pause_limit import OVERRUN, PauseLimit
from gpuprof_auto.inside.capture.trigger import Capture, EndCapture, StartPiece, StopPiece
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.log.pauses import logged
from gpuprof_auto.inside.spans.layers import LayerSpans
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import CaptureEnded, CaptureStarted, PieceWritten
from gpuprof_auto.rundir.step_log import CAPTURE_START, CAPTURE_STOP
from gpuprof_auto.settings import rocm
from gpuprof_auto.settings.options import Settings
from gpuprof_auto.settings.windows import Window

_LEAST_JUMP_NS = 50_000_000


class PieceWriter:
    def __init__(self, journal: Journal, layers: LayerSpans) -> None:
        self._journal, self._layers = journal, layers
        self.settings: dict[int, Settings] = {}  # by window
        self._began_ns = self._began_unix_ns = self._start_pause_ns = self._number = 0
        self.recording: Backend | None = None
        self.rank = Rank()
        self._limits: dict[int, PauseLimit] = {}  # by window
        self._limit: PauseLimit | None = None  # of the open piece
        self._work_clock, self._work_began_s, self._steps = time.thread_time, 0.0, 0

    def add_window(self, index: int, window: Window, settings: Settings, name: str) -> None:
        """`name` is the same on all ranks of a group."""
        run, path = self._journal.run, None
        if run is not None and self.rank.world_size > 1:
            digest = zlib.crc32(f"{self.rank.group} {name}".encode(errors="replace"))
            path = run.cuts(f"{digest:08x}")
        has_details = settings.with_stack or settings.record_shapes
        self._limits[index] = PauseLimit(window.max_pause, has_details, Cuts(path, self.rank.number))
        self.settings[index] = settings

    def takes(self, step_number: int) -> bool:
        """Adds the step to the open piece, unless that has to be written first."""
        if self._limit and self._limit.is_reached_before(step_number, self._steps, self._work_s()):
            return False
        self._steps += 1
        return True

    def start(self, action: StartPiece) -> None:
        with logged(CAPTURE_START, self._journal):
            self._start(action)

    def stop(self, action: StopPiece) -> None:
        with logged(CAPTURE_STOP, self._journal):
            self._stop(action)

    def _start(self, action: StartPiece) -> None:
        self._began_ns, self._began_unix_ns = time.monotonic_ns(), time.time_ns()
        settings = self.settings[action.capture.window_index]
        if action.is_first:
            self._journal.append(self._describe(action.capture))
            if reason := rocm.refusal(settings.activities, settings.force):
                raise Unavailable(reason)
        self._number += 1
        piece = self._journal.folder().piece(self._number)
        recording = choose_backends(settings, piece, self._journal, self._layers)
        self._journal.folder().recording_marker.touch()
        recording.start()
        self.recording = recording
        self._start_pause_ns = time.monotonic_ns() - self._began_ns
        activities = set(recording.activities)
        # Only torch's traces take longer the more they hold, and an outer tool may quit at the first stop.
        is_limited = activities & {"CPU", "GPU", "NPU"} and "CUDA_PROFILER" not in activities
        self._limit = self._limits[action.capture.window_index] if is_limited else None
        # A device makes events while this thread sleeps.
        self._work_clock = time.monotonic if activities & {"GPU", "NPU"} else time.thread_time
        self._work_began_s, self._steps = self._work_clock(), 1

    def _work_s(self) -> float:
        return self._work_clock() - self._work_began_s

    def _stop(self, action: StopPiece) -> None:
        stopping_ns, work_s, window = time.monotonic_ns(), self._work_s(), action.capture.window
        recording, self.recording = self.recording, None
        assert recording is not None
        recording.stop(keep=True)
        ended_ns, ended_unix_ns = time.monotonic_ns(), time.time_ns()
        # Kineto scales its timer by the wall clock's readings at both ends.
        if abs(ended_unix_ns - self._began_unix_ns - (ended_ns - self._began_ns)) >= _LEAST_JUMP_NS:
            self._journal.warn(
                "clock-jumped", f"the wall clock jumped in a capture of {window}, so its times are wrong"
            )
        if self._limit:
            self._limit.piece_was_written(self._steps, work_s, ended_ns - stopping_ns)
            if ended_ns - stopping_ns > OVERRUN * window.max_pause * 1e9:
                problem = (
                    f"writing a capture of {window} paused the program for over {OVERRUN} times max_pause"
                )
                self._journal.warn("long-pause", f"{problem}: use --light, or a local --output")
        pause_ns = self._start_pause_ns + ended_ns - stopping_ns
        self._journal.append(
            PieceWritten(
                action.capture.key,
                self._number,
                action.steps,
                pause_ns,
                recording.activities,
                self._began_ns,
                ended_ns,
            )
        )

    def end(self, action: EndCapture) -> None:
        self._journal.note(CaptureEnded(action.capture.key, action.shortfall))

    def drop(self) -> None:
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.stop(keep=False)

    def clear_marker(self) -> None:
        if self.recording is None:
            with suppress(OSError):
                self._journal.folder().recording_marker.unlink()

    def _describe(self, capture: Capture) -> CaptureStarted:
        settings = self.settings[capture.window_index]
        capture_id = f"{settings.profile_id}" + (f"_{capture.ordinal}" if capture.ordinal > 1 else "")
        window = capture.window
        return CaptureStarted(
            capture.key,
            capture.window_index,
            capture_id,
            settings.prefix,
            window.stage,
            window.steps,
            time.time_ns(),
        )
