"""Deciding when it is safe to record, and on which thread."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, ParamSpec

from gpuprof_auto.inside import accelerator, core, threads, torch_api
from gpuprof_auto.inside.capture import wakeups
from gpuprof_auto.inside.capture.backends.backend import Unavailable
from gpuprof_auto.inside.capture.enclosing import EnclosingOperators
from gpuprof_auto.inside.capture.pieces import PieceWriter
from gpuprof_auto.inside.capture.trigger import (
    Action,
    Capture,
    CloseWindow,
    EndCapture,
    StartPiece,
    StopPiece,
    Trigger,
)
from gpuprof_auto.inside.guard import Guard, describe_error
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.spans.annotations import annotations
from gpuprof_auto.inside.spans.layers import LayerSpans
from gpuprof_auto.rundir.control import Release
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import StepRecord, WindowClosed, WindowsArmed
from gpuprof_auto.settings.options import Settings
from gpuprof_auto.settings.windows import Window

_Arguments = ParamSpec("_Arguments")

# A loop that records this many spans without a step is spinning idle. They come to about 0.3 MB.
_IDLE_SPANS = 1000
# How long a profiler on another thread is held back, so that ours can stop first.
_HANDOVER_S = 5


def _exclusive(
    method: Callable[Concatenate["Capturer", _Arguments], None],
) -> Callable[Concatenate["Capturer", _Arguments], None]:
    """One caller at a time, and none from within: ticks, alarms and torch's hooks may fire anywhere."""

    def locked(self: "Capturer", /, *args: Any, **kwargs: Any) -> None:
        with self._changed:
            if self._busy:
                return
            self._busy = True
            try:
                self._guard.call(method, self, *args, **kwargs)
                if self._guard.is_off:
                    self._give_up()
            finally:
                self._busy = False
                self._progress.is_armed = self._owner is not None or not self.trigger.is_done
                self.awaits_slow_step = self.trigger.awaits_slow_step

    @functools.wraps(method)
    def shielded(self: "Capturer", /, *args: Any, **kwargs: Any) -> None:
        core.shielded(locked, self, *args, **kwargs)

    return shielded


class Capturer:
    def __init__(
        self, settings: Settings, journal: Journal, layers: LayerSpans, progress: core.Progress
    ) -> None:
        self._journal, self._progress = journal, progress
        self.trigger = Trigger()
        self.awaits_slow_step = False  # kept up to date, since every step asks
        self._orders: dict[str | None, range] = {}  # the indexes of each one's windows
        self._max_disk_bytes = settings.max_disk_bytes
        self._pieces, self._enclosing = PieceWriter(journal, layers), EnclosingOperators()
        self._guard = Guard(journal, "capturing", "capture-failed")
        self._changed = threading.Condition(threads.RLock())
        self._busy = False
        self._owner: int | None = None  # the thread that is recording
        self._capture: Capture | None = None
        self._in_step = self._wants_ticks = self._is_tick_pending = False
        self._other_profiler = False
        self._taken_over = False
        self._uncounted_s = 0.0
        self._step_ended_at: tuple[float, float] | None = None

    @property
    def is_recording(self) -> bool:
        return self._owner is not None

    def rank_is(self, rank: Rank) -> None:
        """Before any window is armed."""
        self._pieces.rank = rank

    @_exclusive
    def arm(self, order_id: str | None, settings: Settings, windows: tuple[Window, ...]) -> None:
        """From any thread, as are `cancel` and `release`: none of them touches a profiler."""
        if windows and order_id not in self._orders:
            self._orders[order_id] = self.trigger.arm(windows)
            for place, index in enumerate(self._orders[order_id]):
                self._pieces.add_window(index, windows[place], settings, f"{order_id} {place}")
            self._journal.note(WindowsArmed(order_id, tuple(map(str, windows)), settings.merge))

    def arm_before(
        self, step_number: int | None, order_id: str, settings: Settings, windows: tuple[Window, ...]
    ) -> bool:
        """False if that step has already begun."""
        with self._changed:
            self._progress.is_armed = True  # a step that begins from here on waits for the lock
            is_in_time = step_number is None or self._progress.count < step_number
            self.arm(order_id, settings, windows if is_in_time else ())
            return is_in_time

    @_exclusive
    def cancel(self, order_id: str | None) -> None:
        indexes = self._pieces.settings if order_id is None else self._orders.get(order_id, ())
        self._apply(self.trigger.cancel(indexes, "it was stopped"))

    @_exclusive
    def release(self, message: Release) -> None:
        if 0 <= message.window < len(indexes := self._orders.get(message.id, ())):
            self.trigger.release(indexes[message.window], message.repeat, message.start_step)

    def windows_released_by(self, step: StepRecord, slowness: float) -> list[tuple[str | None, int, int]]:
        """Each as all ranks know it: by order, place in that, and repeat."""
        with self._changed:
            return [
                (order_id, indexes.index(capture.window_index), capture.repeat_index)
                for capture in self.trigger.captures_released_by(step, slowness)
                for order_id, indexes in self._orders.items()
                if capture.window_index in indexes
            ]

    @_exclusive
    def step_begins(self, step: StepRecord, idle_follows: bool) -> None:
        if self._owner not in (None, threads.get_ident()):
            self._journal.warn(
                "other-thread", "steps ran on a second thread during a capture, which holds only the first's"
            )
            return
        if self._other_profiler or (self._owner is None and torch_api.profiler._is_profiler_enabled):
            self._suspend()
            if self.trigger.wants(step):
                self._journal.warn(
                    "other-profiler", "another torch profiler is running: captures wait until it stops"
                )
            return
        if self._taken_over:
            self._suspend()
        now_s = self._now_s()
        if self.trigger.continues_with(step, now_s) and not self._pieces.takes(step.number):
            self._apply(self.trigger.cut(now_s))
        if not self.trigger.continues_with(step, now_s) and self._enclosing.forbid_a_new_piece():
            self._suspend()
            return
        annotations.clear_alarm()
        was_recording = self._capture
        self._apply(self.trigger.step_begins(step, now_s))
        self._in_step, self._step_ended_at = self._owner is not None, None
        if self._in_step and self._capture is not was_recording:
            wakeups.call_when_thread_ends(self.suspend)
            self._wants_ticks = not idle_follows and wakeups.on_main_thread()

    @_exclusive
    def step_ends(self, idle_follows: bool) -> None:
        if self._owner != threads.get_ident():
            return
        self._in_step = False
        if self._other_profiler or self._taken_over:
            self._suspend()
        elif not idle_follows:
            # The next step may never come, so a complete capture is written at once.
            self._apply(self.trigger.stop_if_complete(self._now_s()))
            if self._owner is not None:
                self._step_ended_at = time.monotonic(), time.thread_time()
                annotations.set_alarm(_IDLE_SPANS, self.suspend)

    @_exclusive
    def suspend(self) -> None:
        if self._owner == threads.get_ident() and accelerator.is_safe_to_profile():
            self._suspend()

    @_exclusive
    def start_over(self) -> None:
        if self._owner == threads.get_ident() and not self._taken_over:
            self._pieces.drop()
            self._stopped()
            self._pieces.clear_marker()
        if self._owner is None:
            self.trigger.start_over()

    @_exclusive
    def close(self) -> None:
        """Write what there is. A piece on another thread is written when that thread ends."""
        if self._owner == threads.get_ident():
            self._suspend()
        if self._owner is None:
            self.trigger = Trigger()

    def ask_for_tick(self) -> None:
        """From the watcher: with no step and no word of idleness, a capture would outlast its limit."""
        if self._wants_ticks and not self._is_tick_pending:
            self._is_tick_pending = True
            if not core.call_on_main_thread(self._receive_tick):
                self._is_tick_pending = False

    def other_profiler_arrives(self) -> None:
        with self._changed:
            if self._busy:  # it is our own, started through torch's public interface
                return
            self._other_profiler = True
            if self._owner is None:
                return
            self._journal.warn(
                "other-profiler", "another torch profiler started: the capture resumes when it stops"
            )
            if self._owner == threads.get_ident():
                self._stand_aside()
            elif not self._taken_over:
                self._taken_over = not self._changed.wait_for(lambda: self._owner is None, _HANDOVER_S)

    def other_profiler_leaves(self) -> None:
        self._other_profiler = False

    def disown(self) -> bool:
        """Leave the recording to the parent of this forked process. Says whether there was one."""
        self._changed = threading.Condition(threads.RLock())
        self._guard.is_off, self._owner = True, None
        annotations.clear_alarm()
        if self._pieces.recording is None:
            return False
        self._pieces.recording.disown()
        return True

    @_exclusive
    def _stand_aside(self) -> None:
        if self._taken_over:
            self._discard_taken_over()
        self._suspend()

    def _receive_tick(self) -> None:
        self._is_tick_pending = False
        if not core.is_shielded(None):
            self._tick()

    @_exclusive
    def _tick(self) -> None:
        if self._owner != threads.get_ident() or self._in_step:
            return
        if torch_api.dynamo_frame_hook() or not accelerator.is_safe_to_profile():
            return
        if self._other_profiler or self._taken_over:
            self._suspend()
        else:
            self._apply(self.trigger.stop_if_complete(self._now_s()))

    def _now_s(self) -> float:
        """The clock for max_seconds. It stands still while we start or write a piece, or the thread sleeps
        between steps.
        """
        if self._step_ended_at is not None:
            wall_s, cpu_s = self._step_ended_at
            self._step_ended_at = time.monotonic(), time.thread_time()
            self._uncounted_s += (self._step_ended_at[0] - wall_s) - (self._step_ended_at[1] - cpu_s)
        return time.monotonic() - self._uncounted_s

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        began_s = time.monotonic()
        yield
        self._uncounted_s += time.monotonic() - began_s

    def _suspend(self) -> None:
        if not self._taken_over:
            self._apply(self.trigger.suspend(self._now_s()))
        elif not self._other_profiler:
            self._discard_taken_over()

    def _discard_taken_over(self) -> None:
        recording, self._pieces.recording, self._taken_over = self._pieces.recording, None, False
        assert recording is not None and self._capture is not None
        recording.clear_after_takeover()
        self._fail(self._capture, "a torch profiler on another thread took over")

    def _apply(self, actions: list[Action]) -> None:
        failed = None
        for action in actions:
            try:
                if action.capture != failed:
                    self._carry_out(action)
            except Exception as error:
                failed = action.capture
                self._fail(failed, str(error) if isinstance(error, Unavailable) else describe_error(error))
        if actions:
            self._pieces.clear_marker()

    def _carry_out(self, action: Action) -> None:
        match action:
            case StartPiece() if action.is_first and self._disk_is_full():
                reason = "the run directory has reached --max-disk"
                self._journal.warn("max-disk", f"{reason}: no further capture starts until you raise it")
                self._apply(self.trigger.abandon(reason))
            case StartPiece():
                with self._clock_stopped():
                    self._pieces.start(action)
                self._enclosing.piece_starts()
                self._owner, self._capture = threads.get_ident(), action.capture
            case StopPiece():
                self._stopped()
                with self._clock_stopped():
                    self._pieces.stop(action)
            case EndCapture():
                self._pieces.end(action)
            case CloseWindow():
                self._journal.note(WindowClosed(action.capture.window_index, action.reason))

    def _stopped(self) -> None:
        self._owner = self._capture = self._step_ended_at = None
        self._in_step = self._wants_ticks = False
        self._enclosing.piece_stops(another_may_follow=not self.trigger.is_done)
        annotations.clear_alarm()
        self._changed.notify_all()

    def _fail(self, capture: Capture, reason: str) -> None:
        self._stopped()
        self._apply(self.trigger.fail_capture(capture, reason))
        self._journal.warn("capture-failed", f"a capture of {capture.window} failed: {reason}")

    def _give_up(self) -> None:
        """After an error of ours. A profiler that nothing stops would fill the program's memory."""
        self.trigger = Trigger()
        with suppress(Exception):
            if (
                self._owner == threads.get_ident()
                and not self._taken_over
                and accelerator.is_safe_to_profile()
            ):
                self._stopped()
                self._pieces.drop()
                self._pieces.clear_marker()

    def _disk_is_full(self) -> bool:
        return (run := self._journal.run) is not None and run.size_bytes() >= self._max_disk_bytes
