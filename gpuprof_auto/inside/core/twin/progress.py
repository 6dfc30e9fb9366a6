"""Numbering the steps. The Recorder hears only of those that need more than a record."""

from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

from gpuprof_auto.inside.core.twin.steps import Step

_LONG_GAP_NS = 50_000_000
_SHORTEST_CPU_WAIT_NS = 500_000


@dataclass(slots=True)
class Progress:
    """How far a process has come. Other threads read it."""

    count: int = 0
    latest: Step | None = None
    is_idle: bool = False
    device_ns: int = 0  # of the latest step that the device has finished

    # What the Recorder hears of, besides warm-up, a step with drafts and one after a long gap.
    is_armed: bool = False  # everything, while a window is armed
    notify_from_step: int = 0  # the beginning of each step from this number on
    notifies_every_end: bool = False  # every end
    off_cpu_ns: int = 0  # the end of a step whose `off_cpu_ns` is well beyond this


_task: ContextVar[None] = ContextVar("gpuprof_task")
_progress: Progress
_recorder: Any
_current: ContextVar[Step | None]
_ended: deque[Step]


def attach_recorder(
    progress: Progress, recorder: Any, current: ContextVar[Step | None], ended: deque[Step]
) -> None:
    """From now on. `current` gets each step as it begins, and `ended` as it ends."""
    global _progress, _recorder, _current, _ended
    _progress, _recorder, _current, _ended = progress, recorder, current, ended


def begin_step(source: Any, /, *args: Any, **kwargs: Any) -> Step | None:
    """Returns None if this call is no step. Steps do not nest: the outermost of a thread or task counts."""
    progress = _progress
    if (outer := _current.get()) is not None and outer.is_open and _is_of_this_task(outer):
        return None
    if (progress.is_armed or progress.count + 1 >= progress.notify_from_step) and not _recorder.may_be_step():
        return None
    if (description := source.describe(*args, **kwargs)) is None:
        return None
    step, before = Step(description, source.stage, source), progress.latest
    if step.is_counted:
        step.number = progress.count = progress.count + 1
    is_heard = not step.is_counted or progress.is_armed or step.number >= progress.notify_from_step
    if (
        is_heard
        or "drafted" in description
        or before is None
        or monotonic_ns() - before.end_ns > _LONG_GAP_NS
    ):
        _recorder.step_begins(step, description)
    if step.is_counted:
        step.log_start(progress.is_idle)
        progress.latest, progress.is_idle = step, False
    _current.set(step)
    step.task = _task.set(None)
    return step


def _is_of_this_task(step: Step) -> bool:
    """A task inherits the step that it was made in. Only the context that made a token accepts it."""
    try:
        _task.reset(step.task)
    except ValueError:
        return False
    step.task = _task.set(None)
    return True


def step_returns(step: Step) -> None:
    """Its one call has returned."""
    was_open, step.is_open = step.is_open, False
    if was_open and step.is_counted:
        try:
            step.stop_clock()
        finally:
            end_step(step)


def end_step(step: Step) -> None:
    """As of when its clock was last stopped."""
    step.log_end()
    was_off_cpu = abs(step.off_cpu_ns - _progress.off_cpu_ns) >= _SHORTEST_CPU_WAIT_NS
    if was_off_cpu or _progress.is_armed or _progress.notifies_every_end:
        _recorder.step_has_ended(step, was_off_cpu)
    _ended.append(step)
