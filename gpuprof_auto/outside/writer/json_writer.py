"""Writing the trace event format. Arrow builds the text of many events at a time."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
from isal import igzip

from gpuprof_auto.outside import progress
from gpuprof_auto.outside.files import appear_by_rename
from gpuprof_auto.outside.traces.args import CORRELATION, as_text, concatenate, split_at
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, batches, map_rows
from gpuprof_auto.outside.traces.model import NO_LINK, PHASES_WITH_ID, SLICE, Events, Trace, args_table
from gpuprof_auto.outside.traces.tracks import Caption, Id, Tracks

_BATCH_EVENTS = 1 << 13
_THOUSANDTHS = args_table([f".{n:03}" for n in range(1000)])
_THOUSANDTHS_THEN_DURATION = concatenate(_THOUSANDTHS, ',"dur":')


@contextmanager
def open_writer(path: Path, tracks: Tracks, as_array: bool = False) -> Iterator["Writer"]:
    """The file is gzipped if its name says so, and appears only once it is whole."""
    with appear_by_rename(path) as temporary, ExitStack() as stack:
        file: Any = stack.enter_context(temporary.open("wb"))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(igzip.IGzipFile("", "wb", 1, file, mtime=0))  # type: ignore[no-untyped-call]
        file.write(b"[" if as_array else b'{"traceEvents": [')
        writer = Writer(file, tracks)
        yield writer
        writer.write_captions()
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

    def write(self, trace: Trace, shift_ns: int = 0, link_offset: int = 0) -> None:
        formatter = _Formatter(trace, shift_ns, link_offset)
        for batch in batches(len(trace.events), _BATCH_EVENTS):
            if len(trace.events) > 16 * _BATCH_EVENTS:
                progress.report("writing", batch.start, len(trace.events))
            for lines in formatter.format(trace.events[batch]):
                offsets = np.frombuffer(lines.buffers()[1], np.int64)
                self._append(memoryview(lines.buffers()[2])[: offsets[len(lines)]])
        self.slices += int(np.count_nonzero(trace.where(lambda kind: kind.phase == SLICE)))

    def write_captions(self) -> None:
        for pid in dict.fromkeys(track.pid for track in self._tracks.all):
            self._write_caption("process", pid, 0, self._tracks.processes[pid])
        for track in self._tracks.all:
            self._write_caption("thread", *track, self._tracks.threads[track])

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
                self._append(memoryview(f",\n{json.dumps(event)}".encode()))

    def _append(self, lines: memoryview) -> None:
        """Each line begins with a comma."""
        self._file.write(lines[1:] if self._is_first else lines)
        self._is_first = False


class _Formatter:
    def __init__(self, trace: Trace, shift_ns: int, link_offset: int) -> None:
        self._trace, self._shift_ns, self._link_offset = trace, shift_ns, link_offset
        self._is_slice = trace.kinds.where(lambda kind: kind.phase == SLICE)
        self._has_id = trace.kinds.where(lambda kind: kind.phase in PHASES_WITH_ID)
        self._names = concatenate(args_table([_quote(name) for name in trace.names.all]), ',"ts":')
        self._has_args = np.diff(np.frombuffer(trace.args.buffers()[1], np.int64)[: len(trace.args) + 1]) > 0
        split = split_at(trace, CORRELATION, trace.events.link != NO_LINK)
        self._before_link, self._after_link = (
            concatenate(',"args":', split.before),
            concatenate(split.after, "}"),
        )
        self._split_code = np.full(len(trace.args), NOT_FOUND, np.int32)
        self._split_code[split.codes] = np.arange(len(split.codes))

    def format(self, batch: Events) -> Iterator[pa.Array]:
        """Events with the same keys are formatted together. Slices come first, for flows to bind to."""
        has_link = (self._split_code[batch.args] != NOT_FOUND) & (batch.link != NO_LINK)
        shapes = (
            ~self._is_slice[batch.kind] * 8
            + self._has_id[batch.kind] * 4
            + self._has_args[batch.args] * 2
            + has_link
        )
        present = np.flatnonzero(np.bincount(shapes)).tolist()
        for shape in present:
            events = batch if len(present) == 1 else batch[shapes == shape]
            yield self._format_alike(events, not shape & 8, bool(shape & 4), bool(shape & 2), bool(shape & 1))

    def _format_alike(
        self, events: Events, is_slice: bool, has_id: bool, has_args: bool, has_link: bool
    ) -> pa.Array:
        parts: list[pa.Array | str] = [self._openings(events), self._names.take(events.name)]
        start_ns = events.start_ns + self._shift_ns
        if is_slice:
            parts += [
                *_microseconds(start_ns, _THOUSANDTHS_THEN_DURATION),
                *_microseconds(events.duration_ns),
            ]
        else:
            parts += _microseconds(start_ns)
        if has_id:
            parts += [',"id":', as_text(events.link + self._link_offset)]
        if has_link:
            codes = self._split_code[events.args]
            link = as_text(events.link + self._link_offset)
            return concatenate(*parts, self._before_link.take(codes), link, self._after_link.take(codes))
        if has_args:
            parts += [',"args":', self._trace.args.take(events.args)]
        return concatenate(*parts, "}")

    def _openings(self, events: Events) -> pa.Array:
        texts = Codes[str]()

        def opening(kind_code: int, track_code: int) -> int:
            kind, (pid, tid) = self._trace.kinds.all[kind_code], self._trace.tracks.all[track_code]
            category = {"cat": kind.category} if kind.category else {}
            keys = json.dumps(
                {"ph": kind.phase, **category, **dict(kind.extras), "pid": pid, "tid": tid},
                separators=(",", ":"),
            )
            return texts[f',\n{keys[:-1]},"name":']

        codes = map_rows(opening, events.kind, events.track)
        return args_table(texts.all).take(codes)


def _microseconds(times_ns: Column, thousandths: pa.Array = _THOUSANDTHS) -> tuple[pa.Array, pa.Array]:
    whole = times_ns // 1000
    return as_text(whole), thousandths.take(times_ns - whole * 1000)


def _quote(text: str) -> str:
    return msgspec.json.encode(text).decode()
