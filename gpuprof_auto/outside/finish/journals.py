"""Reading back what each process said about itself."""

import typing
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from gpuprof_auto.rundir import records
from gpuprof_auto.rundir.layout import ProcessFolder, RunDirectory
from gpuprof_auto.settings.windows import Window, parse_windows

_RECORD_TYPES = {kind.__name__: kind for kind in typing.get_args(records.Record)}
_Kind = typing.TypeVar("_Kind")


@dataclass
class CaptureLog:
    started: records.CaptureStarted
    pieces: list[records.PieceWritten] = field(default_factory=list)
    ended: records.CaptureEnded | None = None


@dataclass(frozen=True)
class WindowLog:
    index: int
    window: Window
    request: str | None
    merge: bool
    captures: list[CaptureLog]
    closed_because: str | None

    @property
    def is_open(self) -> bool:
        return not self.closed_because and sum(bool(c.ended) for c in self.captures) < self.window.repeat


@dataclass(frozen=True)
class ProcessLog:
    folder: ProcessFolder
    entries: list[records.Record]

    def every(self, kind: type[_Kind]) -> list[_Kind]:
        return [entry for entry in self.entries if isinstance(entry, kind)]

    def last(self, kind: type[_Kind]) -> _Kind | None:
        return next(reversed(self.every(kind)), None)

    def windows(self) -> list[WindowLog]:
        armed = [(record, text) for record in self.every(records.WindowsArmed) for text in record.windows]
        closed = {record.window: record.reason for record in self.every(records.WindowClosed)}
        captures = defaultdict(list)
        for capture in self._captures():
            captures[capture.started.window].append(capture)
        return [
            WindowLog(index, window, record.request, record.merge, captures[index], closed.get(index))
            for index, (record, text) in enumerate(armed)
            for window in parse_windows(text)
        ]

    def open_windows(self) -> list[WindowLog]:
        return [window for window in self.windows() if window.is_open]

    def steps_written(self, request: str) -> int:
        captures = (
            capture for window in self.windows() if window.request == request for capture in window.captures
        )
        return sum(len(piece.steps) for capture in captures for piece in capture.pieces)

    def _captures(self) -> list[CaptureLog]:
        by_key: dict[str, CaptureLog] = {}
        for entry in self.entries:
            match entry:
                case records.CaptureStarted():
                    by_key[entry.key] = CaptureLog(entry)
                case records.PieceWritten() if entry.capture in by_key:
                    by_key[entry.capture].pieces.append(entry)
                case records.CaptureEnded() if entry.key in by_key:
                    by_key[entry.key].ended = entry
        return list(by_key.values())


def read_journals(run: RunDirectory) -> list[ProcessLog]:
    return [ProcessLog(folder, _read_entries(folder)) for folder in run.process_folders()]


def _read_entries(folder: ProcessFolder) -> list[records.Record]:
    entries = []
    for line in folder.journal.read_bytes().splitlines():
        try:
            fields = msgspec.json.decode(line, type=dict[str, typing.Any])
            entries.append(msgspec.convert(fields, _RECORD_TYPES[fields["record"]]))
        except (msgspec.DecodeError, KeyError):  # cut short by a kill or a full disk, or still being written
            continue
    return entries
