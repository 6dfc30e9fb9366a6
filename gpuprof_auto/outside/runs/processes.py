"""Reading back what each process said about itself."""

import os
import typing
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import read_file
from gpuprof_auto.outside.runs.decoding import decode_record
from gpuprof_auto.outside.words import counted
from gpuprof_auto.rundir import records
from gpuprof_auto.rundir.layout import ProcessFolder, RunDirectory
from gpuprof_auto.rundir.tally import StageTotals, read_tally
from gpuprof_auto.settings.windows import Window, parse_windows

_Kind = typing.TypeVar("_Kind")


@dataclass
class RecordedCapture:
    started: records.CaptureStarted
    pieces: list[records.PieceWritten] = field(default_factory=list)
    ended: records.CaptureEnded | None = None


@dataclass(frozen=True)
class ArmedWindow:
    window: Window
    order_id: str | None
    merge: bool
    captures: list[RecordedCapture]
    closed_because: str | None

    @property
    def is_open(self) -> bool:
        return not self.closed_because and sum(bool(c.ended) for c in self.captures) < self.window.repeat


@dataclass(frozen=True, eq=False)
class Process:
    folder: ProcessFolder
    entries: list[records.Record]
    damage: list[str] = field(default_factory=list)
    had_ended: bool = True  # before its journal was read, so that `entries` is all there will be

    def totals(self) -> dict[str, StageTotals]:
        """As they are now."""
        with suppress(InputError, OSError):
            if self.folder.tally.is_file():
                return read_tally(self.folder.tally)
        return {}

    def has_step_log(self) -> bool:
        return os.path.isfile(self.folder.step_log)  # noqa: PTH113 - Path.is_file raises if it may not look

    def every(self, kind: type[_Kind]) -> list[_Kind]:
        return list(self._by_kind.get(kind, ()))

    @cached_property
    def _by_kind(self) -> dict[type, list[typing.Any]]:
        by_kind = defaultdict(list)
        for entry in self.entries:
            by_kind[type(entry)].append(entry)
        return dict(by_kind)

    def last(self, kind: type[_Kind]) -> _Kind | None:
        return next(reversed(self.every(kind)), None)

    def windows(self) -> list[ArmedWindow]:
        armed = [(record, text) for record in self.every(records.WindowsArmed) for text in record.windows]
        closed = {record.window: record.reason for record in self.every(records.WindowClosed)}
        captures = defaultdict(list)
        for capture in self._captures():
            captures[capture.started.window].append(capture)
        return [
            ArmedWindow(window, record.request, record.merge, captures[index], closed.get(index))
            for index, (record, text) in enumerate(armed)
            for window in parse_windows(text)
        ]

    def open_windows(self) -> list[ArmedWindow]:
        return [window for window in self.windows() if window.is_open]

    def steps_written(self, order_id: str) -> int:
        captures = (
            capture for window in self.windows() if window.order_id == order_id for capture in window.captures
        )
        return sum(len(piece.steps) for capture in captures for piece in capture.pieces)

    def _captures(self) -> list[RecordedCapture]:
        by_key: dict[str, RecordedCapture] = {}
        for entry in self.entries:
            match entry:
                case records.CaptureStarted():
                    by_key[entry.key] = RecordedCapture(entry)
                case records.PieceWritten() if entry.capture in by_key:
                    by_key[entry.capture].pieces.append(entry)
                case records.CaptureEnded() if entry.key in by_key:
                    by_key[entry.key].ended = entry
        return list(by_key.values())


def read_processes(run: RunDirectory) -> list[Process]:
    return [_read_process(folder) for folder in run.process_folders()]


@lru_cache(maxsize=1 << 15)  # journals are read again and again, and ranks say much the same
def _decoded(line: bytes) -> records.Record | None:
    return decode_record(line)


def _read_process(folder: ProcessFolder) -> Process:
    had_ended = not folder.is_alive()
    try:
        *lines, last = read_file(folder.journal).split(b"\n")
    except InputError as error:
        return Process(folder, [], [str(error)], had_ended)
    found = [_decoded(line) for line in lines if line.strip()]
    damage = []
    if bad_lines := sum(record is None for record in found):
        damage.append(f"{folder.journal} is damaged: skipped {counted(bad_lines, 'line')} of {len(found)}")
    # The last line may be cut short by a kill or a full disk, or still being written.
    process = Process(folder, list(filter(None, [*found, decode_record(last)])), damage, had_ended)
    if not process.last(records.ProcessStarted) and os.path.lexists(folder.step_log):
        damage.append(f"{folder.journal} has lost its beginning, so that process may be left out")
    return process
