"""Carrying out the trigger's actions: one recording at a time, and a journal record of each result."""

import time
from contextlib import suppress

from gpuprof_auto.inside.capture.torch_recording import TorchRecording
from gpuprof_auto.inside.capture.trigger import Capture, EndCapture, StartPiece, StopPiece
from gpuprof_auto.inside.guard import note
from gpuprof_auto.inside.journal import journal
from gpuprof_auto.rundir.records import CaptureEnded, CaptureStarted, PieceWritten
from gpuprof_auto.settings.options import Settings


class PieceWriter:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start_pause_ns = 0
        self._written = 0
        self.recording: TorchRecording | None = None

    def start(self, action: StartPiece) -> None:
        began_ns = time.perf_counter_ns()
        if action.is_first:
            journal.append(self._describe(action.capture))
        recording = TorchRecording(self._settings)
        journal.folder().recording_marker.touch()
        recording.start()
        self.recording = recording
        self._start_pause_ns = time.perf_counter_ns() - began_ns

    def stop(self, action: StopPiece) -> None:
        began_ns = time.perf_counter_ns()
        recording, self.recording = self.recording, None
        assert recording is not None
        self._written += 1
        name = f"piece-{self._written}.json"
        recording.stop(journal.folder().piece(name))
        pause_ns = self._start_pause_ns + time.perf_counter_ns() - began_ns
        journal.append(PieceWritten(action.capture.key, name, action.steps, pause_ns, recording.activities))

    def end(self, action: EndCapture) -> None:
        note(CaptureEnded(action.capture.key, action.shortfall))

    def drop(self) -> None:
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.stop(None)

    def clear_marker(self) -> None:
        if self.recording is None:
            with suppress(OSError):
                journal.folder().recording_marker.unlink()

    def _describe(self, capture: Capture) -> CaptureStarted:
        capture_id = f"{self._settings.profile_id}" + (f"_{capture.ordinal}" if capture.ordinal > 1 else "")
        window = capture.window
        return CaptureStarted(
            capture.key, capture.window_index, capture_id, self._settings.prefix, window.stage, window.steps
        )
