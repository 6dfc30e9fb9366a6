"""Carrying out the trigger's actions: one recording at a time, and a journal record of each result."""

import time
from contextlib import suppress

from gpuprof_auto.inside.capture.backends.backend import Backend
from gpuprof_auto.inside.capture.backends.choose import choose_backends
from gpuprof_auto.inside.capture.trigger import Capture, EndCapture, StartPiece, StopPiece
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.log.pauses import logged
from gpuprof_auto.inside.spans.layers import LayerSpans
from gpuprof_auto.rundir.records import CaptureEnded, CaptureStarted, PieceWritten
from gpuprof_auto.rundir.step_log import CAPTURE_START, CAPTURE_STOP
from gpuprof_auto.settings.options import Settings

_LEAST_JUMP_NS = 50_000_000


class PieceWriter:
    def __init__(self, journal: Journal, layers: LayerSpans) -> None:
        self._journal, self._layers = journal, layers
        self.settings: dict[int, Settings] = {}  # by window
        self._began_ns = self._began_unix_ns = self._start_pause_ns = self._number = 0
        self.recording: Backend | None = None

    def start(self, action: StartPiece) -> None:
        with logged(CAPTURE_START, self._journal):
            self._start(action)

    def stop(self, action: StopPiece) -> None:
        with logged(CAPTURE_STOP, self._journal):
            self._stop(action)

    def _start(self, action: StartPiece) -> None:
        self._began_ns, self._began_unix_ns = time.monotonic_ns(), time.time_ns()
        if action.is_first:
            self._journal.append(self._describe(action.capture))
        self._number += 1
        recording = choose_backends(
            self.settings[action.capture.window_index],
            self._journal.folder().piece(self._number),
            self._journal,
            self._layers,
        )
        self._journal.folder().recording_marker.touch()
        recording.start()
        self.recording = recording
        self._start_pause_ns = time.monotonic_ns() - self._began_ns

    def _stop(self, action: StopPiece) -> None:
        stopping_ns = time.monotonic_ns()
        recording, self.recording = self.recording, None
        assert recording is not None
        recording.stop(keep=True)
        ended_ns, ended_unix_ns = time.monotonic_ns(), time.time_ns()
        # Kineto scales its timer by the wall clock's readings at both ends.
        if abs(ended_unix_ns - self._began_unix_ns - (ended_ns - self._began_ns)) >= _LEAST_JUMP_NS:
            window = action.capture.window
            self._journal.warn(
                "clock-jumped", f"the wall clock jumped in a capture of {window}, so its times are wrong"
            )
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
            capture.key, capture.window_index, capture_id, settings.prefix, window.stage, window.steps
        )
