"""Writing the trace event format."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import igzip

from gpuprof_auto.outside import progress
from gpuprof_auto.outside.files import appear_by_rename
from gpuprof_auto.outside.traces.columns import batches
from gpuprof_auto.outside.traces.model import SLICE, Trace
from gpuprof_auto.outside.traces.tracks import Caption, Id, Tracks
from gpuprof_auto.outside.writer.formatter import BETWEEN_EVENTS, Formatter, text_offsets

_BATCH_EVENTS = 1 << 14


@contextmanager
def open_writer(
    path: Path, tracks: Tracks, as_array: bool = False, leading: dict[str, Any] | None = None
) -> Iterator["Writer"]:
    """The file is gzipped if its name says so, and appears only once it is whole.

    The header comes last, when it is known, except for the keys in `leading`.
    """
    with appear_by_rename(path) as temporary, ExitStack() as stack:
        file: Any = stack.enter_context(temporary.open("wb"))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(igzip.IGzipFile("", "wb", 1, file, mtime=0))  # type: ignore[no-untyped-call]
        file.write(b"[" if as_array else json.dumps({**(leading or {}), "traceEvents": []})[:-2].encode())
        writer = Writer(file, tracks)
        yield writer
        writer.end_events()
        # Some tools find the rank by searching for `"rank": `, with the space.
        header = json.dumps({"schemaVersion": 1, **writer.header, "traceName": path.name})
        file.write(b"\n]\n" if as_array else f"\n],\n{header[1:]}\n".encode())


class Writer:
    """Every trace that it is given must use its tracks, and have no negative time."""

    def __init__(self, file: IO[bytes], tracks: Tracks) -> None:
        self.header: dict[str, Any] = {}
        self.slices = 0
        self._file, self._tracks = file, tracks
        self._is_first = True
        self._used_tracks: set[int] = set()

    def write(self, trace: Trace, shift_ns: int = 0, link_offset: int = 0) -> None:
        formatter = Formatter(trace, shift_ns, link_offset)
        for batch in batches(len(trace.events), _BATCH_EVENTS):
            if len(trace.events) > 16 * _BATCH_EVENTS:
                progress.report("writing", batch.start, len(trace.events))
            self._used_tracks.update(np.flatnonzero(np.bincount(trace.events.track[batch])).tolist())
            for lines in formatter.lines(trace.events[batch]):
                self._append(memoryview(lines.buffers()[2])[: text_offsets(lines)[-1]])
        self.slices += int(np.count_nonzero(trace.where(lambda kind: kind.phase == SLICE)))

    def end_events(self) -> None:
        used = [self._tracks.all[code] for code in sorted(self._used_tracks)]
        for pid in dict.fromkeys(track.pid for track in used):
            self._write_caption("process", pid, 0, self._tracks.processes[pid])
        for track in used:
            self._write_caption("thread", *track, self._tracks.threads[track])
        self._file.write(b"" if self._is_first else b"}")

    def _write_caption(self, owner: str, pid: Id, tid: Id, caption: Caption) -> None:
        for key, value in vars(caption).items():
            if value is not None:
                event = {
                    "ph": "M",
                    "name": f"{owner}_{key}",
                    "pid": pid,
                    "tid": tid,
                    "ts": 0,
                    "args": {key: value},
                }
                self._append(memoryview(f"{BETWEEN_EVENTS}{json.dumps(event)[:-1]}".encode()))

    def _append(self, lines: memoryview) -> None:
        self._file.write(lines[len(BETWEEN_EVENTS) :] if self._is_first else lines)
        self._is_first = False
