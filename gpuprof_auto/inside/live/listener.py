"""Following the control file, and carrying out its messages."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.inside.capture.capturer import Capturer
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.rundir import control
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.records import RequestDeclined, StepRecord
from gpuprof_auto.settings import rocm
from gpuprof_auto.settings.options import load_settings

_MOST_BYTES_AT_ONCE = 1 << 20
_NOTICE_NS = int(5 * control.POLL_S * 1e9)  # for a message to reach the other ranks


class Listener:
    def __init__(self, capturer: Capturer, journal: Journal, path: Path, process: str, rank: Rank) -> None:
        self._capturer, self._journal, self.path, self._process = capturer, journal, path, process
        self._group, self._is_alone = control.group_of(rank, process), rank.world_size == 1
        capturer.rank_is(rank)
        self._read_bytes = self.known_size = self._size()  # earlier messages were for earlier processes

    def poll(self) -> None:
        with suppress(OSError):  # the run directory may be gone
            for line in self._new_lines():
                try:
                    self._obey(control.parse(line))
                except ValueError:
                    message = f"{self.path} has a line that is no message, which is skipped"
                    self._journal.warn("bad-control", message)

    def release_windows(self, step: StepRecord, duration_ns: int, expected_ns: int, steps_begun: int) -> None:
        """Starts the windows that wait for such a step, on every rank of the group."""
        for order, window, repeat in self._capturer.windows_released_by(step, duration_ns / expected_ns):
            if self._is_alone:
                self._capturer.release(control.Release(order, window, repeat, "", 0))
            else:
                start_step = steps_begun + 2 + _NOTICE_NS // expected_ns
                with suppress(OSError):
                    control.send(self.path, control.Release(order, window, repeat, self._group, start_step))

    def _size(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def _new_lines(self) -> Iterator[bytes]:
        self.known_size = size = self._size()
        if size < self._read_bytes:  # someone has replaced it
            self._read_bytes = 0
        if size > self._read_bytes:
            with self.path.open("rb") as file:
                file.seek(self._read_bytes)
                content = file.read(_MOST_BYTES_AT_ONCE)
            whole = content.rfind(b"\n") + 1 or (len(content) if len(content) == _MOST_BYTES_AT_ONCE else 0)
            self._read_bytes += whole
            if len(content) == _MOST_BYTES_AT_ONCE:
                self.known_size = self._read_bytes
            yield from filter(None, content[:whole].split(b"\n"))

    def _obey(self, message: control.Message) -> None:
        match message:
            case control.Arm() if self._process in message.start_steps:
                self._arm(message)
            case control.Stop():
                self._capturer.cancel(message.id)
            case control.Release() if message.group == self._group:
                self._capturer.release(message)

    def _arm(self, order: control.Arm) -> None:
        try:
            settings = load_settings({**os.environ, **order.variables, "GPUPROF_PROBES": ""})
        except InputError as error:
            self._journal.note(RequestDeclined(order.id, str(error), is_late=False))
            return
        if reason := rocm.refusal(settings.activities, settings.force):
            self._journal.note(RequestDeclined(order.id, reason, is_late=False))
            return
        start_step = order.start_steps[self._process]
        windows = tuple(
            replace(window, start_step=max(window.start_step, start_step)) for window in settings.windows
        )
        deadline = start_step if start_step and not order.may_be_late else None
        if not self._capturer.arm_before(deadline, order.id, settings, windows):
            self._journal.note(
                RequestDeclined(order.id, f"it had already begun step {start_step}", is_late=True)
            )
