"""Which steps go into which capture: a pure state machine, with no clock, file or torch of its own.

Ranks that see the same steps get the same actions, so they agree without talking to each other.
"""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass

from gpuprof_auto.rundir.names import STAGE_SUFFIXES
from gpuprof_auto.rundir.records import StepRecord
from gpuprof_auto.settings.windows import Window


@dataclass(frozen=True)
class Capture:
    """One repeat of one window."""

    window: Window
    window_index: int
    repeat_index: int
    ordinal: int  # from 1, among the captures whose files would otherwise share a name

    @property
    def key(self) -> str:
        return f"w{self.window_index}r{self.repeat_index}"


@dataclass(frozen=True)
class StartPiece:
    capture: Capture
    is_first: bool


@dataclass(frozen=True)
class StopPiece:
    capture: Capture
    steps: tuple[StepRecord, ...]


@dataclass(frozen=True)
class EndCapture:
    capture: Capture
    shortfall: str | None


@dataclass(frozen=True)
class CloseWindow:
    capture: Capture  # the first that will not be made
    reason: str


Action = StartPiece | StopPiece | EndCapture | CloseWindow


def _is_filler(step: StepRecord) -> bool:
    """An idle, dummy or empty batch."""
    return step.stage == "other" and step.batch_size == 0


class _WindowState:
    """How far a window has come with its current repeat."""

    def __init__(self, window: Window, index: int, first_ordinal: int) -> None:
        self.window = window
        self.capture = Capture(window, index, 0, first_ordinal)
        self.cancelled_because: str | None = None
        self.clear()

    def clear(self) -> None:
        self.steps = 0
        self.pieces = 0
        self.cuts = 0  # pieces that max_pause ended, which max_pieces does not count
        self.recorded_s = 0.0
        self.released_at = None if self.window.slower else 0  # the first step after a slow one

    def next_repeat(self) -> None:
        done = self.capture
        self.capture = Capture(self.window, done.window_index, done.repeat_index + 1, done.ordinal + 1)
        self.clear()

    @property
    def is_full(self) -> bool:
        return self.steps >= self.window.steps

    def matches(self, step: StepRecord) -> bool:
        is_released = self.released_at is not None and step.number >= self.released_at
        return is_released and not self.cancelled_because and self.fits(step)

    def goes_on_with(self, step: StepRecord) -> bool:
        """A rank with no request in a step cannot tell its peers' sizes, so it takes them to be enough."""
        has_no_share = not (step.batch_size or step.tokens) and self.window.stage in ("any", step.stage)
        return has_no_share or _is_filler(step) or self.matches(step)

    def fits(self, step: StepRecord) -> bool:
        window = self.window
        return (
            window.stage in ("any", step.stage)
            and not _is_filler(step)
            and step.number >= window.start_step
            and (step.batch_size or 0) >= window.min_batch
            and (step.tokens or 0) >= window.min_tokens
        )


class Trigger:
    """A step goes to the window being recorded if it matches, else to the first listed that does."""

    def __init__(self) -> None:
        self._open: list[_WindowState] = []
        self._armed = 0
        self._recording: _WindowState | None = None
        self._was_cut: _WindowState | None = None  # it keeps its claim to the next step
        self._piece_steps: list[StepRecord] = []
        self._piece_start_s = 0.0

    def arm(self, windows: Sequence[Window]) -> range:
        """Returns their indexes."""
        ordinals: Counter[str | None] = Counter()
        indexes = range(self._armed, self._armed + len(windows))
        for index, window in zip(indexes, windows, strict=True):
            suffix = STAGE_SUFFIXES.get(window.stage)
            self._open.append(_WindowState(window, index, ordinals[suffix] + 1))
            ordinals[suffix] += window.repeat
        self._armed = indexes.stop
        return indexes

    def cancel(self, indexes: Container[int], reason: str) -> list[Action]:
        """A window that is being recorded ends with its piece, at the next step or suspension."""
        actions: list[Action] = []
        for progress in [progress for progress in self._open if progress.capture.window_index in indexes]:
            progress.cancelled_because = reason
            if progress is not self._recording:
                actions += self._end(progress, reason) if progress.pieces else self._close(progress)
        return actions

    def captures_released_by(self, step: StepRecord, slowness: float) -> list[Capture]:
        """The captures that wait for a step like this, which took `slowness` times its expected time."""
        waiting = (
            progress for progress in self._open if progress.released_at is None and progress.fits(step)
        )
        return [progress.capture for progress in waiting if slowness >= (progress.window.slower or 0)]

    def release(self, window_index: int, repeat_index: int, start_step: int) -> None:
        for progress in self._open:
            capture = progress.capture
            if progress.released_at is None and (capture.window_index, capture.repeat_index) == (
                window_index,
                repeat_index,
            ):
                progress.released_at = start_step

    @property
    def awaits_slow_step(self) -> bool:
        return any(progress.released_at is None for progress in self._open)

    @property
    def open_windows(self) -> list[Window]:
        return [progress.window for progress in self._open]

    @property
    def is_done(self) -> bool:
        return not self._open

    def wants(self, step: StepRecord) -> bool:
        return any(progress.matches(step) for progress in self._open)

    def continues_with(self, step: StepRecord, now_s: float) -> bool:
        """Whether the piece being recorded will take this step."""
        return bool(
            self._recording and self._recording.goes_on_with(step) and self._has_room(self._recording, now_s)
        )

    def step_begins(self, step: StepRecord, now_s: float) -> list[Action]:
        actions = [] if self.continues_with(step, now_s) else self.suspend(now_s)
        if _is_filler(step):
            return actions
        if not self._recording:
            was_cut, self._was_cut = self._was_cut, None
            resumes = was_cut is not None and was_cut.goes_on_with(step)
            self._recording = was_cut if resumes else next((p for p in self._open if p.matches(step)), None)
            if not self._recording:
                return actions
            actions.append(StartPiece(self._recording.capture, is_first=not self._recording.pieces))
            self._recording.pieces += 1
            self._piece_steps, self._piece_start_s = [], now_s
        self._recording.steps += 1
        self._piece_steps.append(step)
        return actions

    def stop_if_complete(self, now_s: float) -> list[Action]:
        """End a capture that has all its steps or has run out of time, without waiting for the next step."""
        return self.suspend(now_s) if self._recording and not self._has_room(self._recording, now_s) else []

    def cut(self, now_s: float) -> list[Action]:
        """Write the piece so far, only because it has grown large."""
        if self._recording:
            self._recording.cuts += 1
        self._was_cut = self._recording
        return self.suspend(now_s)

    def suspend(self, now_s: float) -> list[Action]:
        """Write the piece so far. Its window resumes later, unless it is complete or has hit a limit."""
        progress, self._recording = self._recording, None
        if not progress:
            return []
        actions: list[Action] = [StopPiece(progress.capture, tuple(self._piece_steps))]
        progress.recorded_s += now_s - self._piece_start_s
        window = progress.window
        if progress.is_full:
            actions += self._end(progress, None)
        elif progress.cancelled_because:
            actions += self._end(progress, progress.cancelled_because)
        elif progress.recorded_s >= window.max_seconds:
            actions += self._end(progress, f"it reached max_seconds={window.max_seconds}")
        elif progress.pieces - progress.cuts >= window.max_pieces:
            actions += self._end(progress, f"it reached max_pieces={window.max_pieces}")
        return actions

    def fail_capture(self, capture: Capture, reason: str) -> list[Action]:
        """Go on as if this capture had ended, because its recording failed."""
        for progress in self._open:
            if progress.capture == capture:
                if self._recording is progress:
                    self._recording = None
                return self._end(progress, reason)
        return [EndCapture(capture, reason)]

    def abandon(self, reason: str) -> list[Action]:
        """Cancel every window, instead of starting the capture that was just announced."""
        if self._recording is not None:
            self._recording.clear()
        self._recording = None
        return self.cancel(range(self._armed), reason)

    def start_over(self) -> None:
        """Forget the steps of unfinished captures."""
        self._recording = self._was_cut = None
        for progress in self._open:
            progress.clear()

    def _has_room(self, progress: _WindowState, now_s: float) -> bool:
        recorded_s = progress.recorded_s + (now_s - self._piece_start_s)
        return (
            not (progress.is_full or progress.cancelled_because) and recorded_s < progress.window.max_seconds
        )

    def _end(self, progress: _WindowState, shortfall: str | None) -> list[Action]:
        ended = EndCapture(progress.capture, shortfall)
        if self._was_cut is progress:
            self._was_cut = None
        progress.next_repeat()
        if progress.capture.repeat_index == progress.window.repeat:
            self._open.remove(progress)
        elif progress.cancelled_because:
            return [ended, *self._close(progress)]
        return [ended]

    def _close(self, progress: _WindowState) -> list[Action]:
        self._open.remove(progress)
        return [CloseWindow(progress.capture, progress.cancelled_because or "")]
