"""Following the control file, and carrying out its messages."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpuprof_auto.errors import InputError
from gpuprof_auto.inside.guard import note, warn
from gpuprof_auto.rundir import control
from gpuprof_auto.rundir.records import RequestDeclined
from gpuprof_auto.settings.options import load_settings

if TYPE_CHECKING:
    from gpuprof_auto.inside.steps.stepper import Stepper

_MOST_BYTES_AT_ONCE = 1 << 20


class Listener:
    def __init__(self, stepper: "Stepper", path: Path, process: str, group: str) -> None:
        self._stepper, self._path, self._process, self.group = stepper, path, process, group
        self._read_bytes = self._size()  # earlier messages were for earlier processes
        self.outbox: deque[control.Message] = deque()

    def poll(self) -> None:
        if not self.outbox and self._size() == self._read_bytes:
            return
        with suppress(OSError):  # the run directory may be gone, or full
            while self.outbox:
                control.send(self._path, self.outbox.popleft())
            for line in self._new_lines():
                try:
                    self._obey(control.parse(line))
                except ValueError:
                    warn("bad-control", f"{self._path} has a line that is no message, which is skipped")

    def _size(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0

    def _new_lines(self) -> Iterator[bytes]:
        if (size := self._size()) < self._read_bytes:  # someone has replaced it
            self._read_bytes = 0
        if size > self._read_bytes:
            with self._path.open("rb") as file:
                file.seek(self._read_bytes)
                content = file.read(_MOST_BYTES_AT_ONCE)
            whole = content.rfind(b"\n") + 1 or len(content) * (len(content) == _MOST_BYTES_AT_ONCE)
            self._read_bytes += whole
            yield from filter(None, content[:whole].split(b"\n"))

    def _obey(self, message: control.Message) -> None:
        match message:
            case control.Arm() if self._process in message.start_steps:
                self._arm(message)
            case control.Stop():
                self._stepper.capturer.cancel(message.id)
            case control.Release() if message.group == self.group:
                self._stepper.capturer.release(message)

    def _arm(self, request: control.Arm) -> None:
        try:
            settings = load_settings({**os.environ, **request.variables, "GPUPROF_PROBES": ""})
        except InputError as error:
            note(RequestDeclined(request.id, str(error), is_late=False))
            return
        start_step = request.start_steps[self._process]
        windows = tuple(
            replace(window, start_step=max(window.start_step, start_step)) for window in settings.windows
        )
        deadline = start_step if start_step and not request.may_be_late else None
        if not self._stepper.arm(request.id, settings, windows, before_step=deadline):
            note(RequestDeclined(request.id, f"it had already begun step {start_step}", is_late=True))
