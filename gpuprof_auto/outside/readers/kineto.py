"""torch's traces, and any other JSON in the trace event format."""

import codecs
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers.json_stream import JsonStream
from gpuprof_auto.outside.readers.process_ids import separate_links
from gpuprof_auto.outside.traces import model
from gpuprof_auto.outside.traces.args import CORRELATION, split_at
from gpuprof_auto.outside.traces.columns import Codes, Column, look_up
from gpuprof_auto.outside.traces.model import Events, EventsBuilder, Kind, Trace
from gpuprof_auto.outside.traces.tracks import Id, Track, Tracks

_EXACT_IN_A_FLOAT_US = 2**43
_LARGEST_TIME_US = 2**62 // 1000
_FIRST_CODED_ID = 1 << 40
_EXTRA_KEYS = ("bp", "s", "cname")
# As torch 1.x spelt them.
_OLD_CATEGORIES = {
    "Kernel": model.KERNEL,
    "Memcpy": model.GPU_COPY,
    "Memset": model.GPU_FILL,
    "Runtime": model.RUNTIME,
    "Operator": model.OPERATOR,
}


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: Id = 0
    tid: Id = 0
    ts: float = math.nan
    dur: float = 0.0
    id: Id | None = None
    id2: dict[str, Id] | None = None
    bp: str = ""
    s: str = ""
    cname: str = ""
    args: msgspec.Raw = msgspec.Raw()


class _ExactTime(msgspec.Struct, gc=False):
    ts: Decimal = Decimal(0)


_DECODER = msgspec.json.Decoder(list[_Event], strict=False)
_EXACT_DECODER = msgspec.json.Decoder(list[_ExactTime], strict=False)
_style_of = attrgetter("ph", "cat", "pid", "tid", *_EXTRA_KEYS)


def read_kineto(blocks: Iterator[bytes], repairs: Counter[str]) -> Trace:
    reader = _Reader(repairs)
    stream = JsonStream(_as_text(blocks, repairs), _decode, repairs)
    try:
        for batch in stream.batches():
            if batch:
                reader.add(batch)
    except RecursionError:
        raise InputError("it is nested deeper than the limit of about 1,000 levels") from None
    return reader.finish(stream.header)


def _as_text(blocks: Iterator[bytes], repairs: Counter[str]) -> Iterator[str]:
    first = next(blocks)
    for text in codecs.iterdecode(chain([first], blocks), json.detect_encoding(first), "replace"):
        repairs["bytes that are not text replaced: {}"] += text.count("\ufffd")
        yield text


def _decode(text: str) -> list[_Event]:
    events = _DECODER.decode(text)
    # Old versions count from 1970, where a float no longer holds nanoseconds.
    if any(event.ts > _EXACT_IN_A_FLOAT_US for event in events[:: max(len(events) // 8, 1)]):
        for event, exact in zip(events, _EXACT_DECODER.decode(text), strict=True):
            if _EXACT_IN_A_FLOAT_US < event.ts < _LARGEST_TIME_US:
                event.ts = _Exact(exact.ts)
    return events


class _Exact(float):
    def __init__(self, time_us: Decimal) -> None:
        self.ns = round(time_us * 1000)


class _Reader:
    def __init__(self, repairs: Counter[str]) -> None:
        self._repairs = repairs
        self._events = EventsBuilder()
        self._kinds, self._names, self._tracks = Codes[Kind](), Codes[str](), Tracks()
        self._styles = Codes[tuple[Any, ...]]()
        self._kind_and_track: list[tuple[int, int]] = []  # by style
        self._odd_ids = Codes[Id | None]()
        self._args = bytearray()
        self._args_lengths: list[Column] = []
        self._args_count = 0

    def add(self, batch: list[_Event]) -> None:
        count = len(batch)
        styles = np.fromiter(self._find_styles(batch), np.int32, count)
        self._kind_and_track += map(self._describe, self._styles.all[len(self._kind_and_track) :])
        kind, track = np.array(self._kind_and_track, np.int32).T.take(styles, axis=1)
        start_us = np.fromiter([event.ts for event in batch], float, count)
        duration_us = np.fromiter([event.dur for event in batch], float, count)
        is_timed = (abs(start_us) < _LARGEST_TIME_US) & (abs(duration_us) < _LARGEST_TIME_US // 2)
        start_ns = _as_ns(np.where(is_timed, start_us, 0))
        for row in np.flatnonzero(start_us > _EXACT_IN_A_FLOAT_US).tolist():
            start_ns[row] = getattr(batch[row].ts, "ns", start_ns[row])
        link = np.full(count, model.NO_LINK)
        rows = np.flatnonzero(self._kinds.where(lambda kind: kind.phase in model.PHASES_WITH_ID)[kind])
        link[rows] = [self._link(batch[row]) for row in rows.tolist()]
        for row in np.flatnonzero(self._kinds.where(lambda kind: kind.phase == model.COUNTER)[kind]).tolist():
            batch[row].name += (
                "" if batch[row].id is None else f" {batch[row].id}"
            )  # as viewers name a series
        args = [event.args for event in batch]
        self._args += b"".join(args)
        first_args, self._args_count = self._args_count, self._args_count + count
        self._args_lengths.append(np.fromiter(map(len, args), np.int64, count))
        names = self._names
        events = Events(
            kind=kind,
            track=track,
            name=np.fromiter([names[event.name] for event in batch], np.int32, count),
            start_ns=start_ns,
            duration_ns=_as_ns(np.where(is_timed, duration_us, 0)),
            link=link,
            args=first_args + np.arange(count),
        )
        is_event = self._kinds.where(lambda kind: kind.phase not in ("", "M"))[kind]
        for row in np.flatnonzero(~is_event).tolist():
            self._add_caption(batch[row])
        self._repairs["events without a valid time lost: {}"] += int((is_event & ~is_timed).sum())
        self._events.add(events if (is_kept := is_event & is_timed).all() else events[is_kept])

    def finish(self, header: dict[str, Any]) -> Trace:
        offsets = np.cumsum(np.concatenate([[0], *self._args_lengths]))
        args = pa.LargeStringArray.from_buffers(
            len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(self._args)
        )
        base_ns = _as_integer(header.pop("baseTimeNanoseconds", 0)) or 0
        trace = Trace(self._events.build(), self._kinds, self._names, self._tracks, args, base_ns, header)
        trace.repairs = self._repairs
        _join_begins_and_ends(trace)
        uncorrelated = (model.PYTHON_FRAME, model.OPERATOR)
        may_have = trace.where(lambda kind: kind.phase == model.SLICE and kind.category not in uncorrelated)
        found = split_at(trace, CORRELATION, may_have)
        links = look_up(found.codes, trace.events.args[may_have], found.values, model.NO_LINK)
        trace.events.link[may_have] = np.where(links == 0, model.NO_LINK, links)  # Kineto's 0 means none
        separate_links(trace)
        return trace

    def _find_styles(self, batch: list[_Event]) -> list[int]:
        """Slices come in long runs of one style, and comparing is cheaper than hashing."""
        styles, style, run = [], 0, None
        for event in batch:
            is_plain = event.ph == "X" and not event.cname
            if not (
                is_plain and run and event.cat == run.cat and event.tid == run.tid and event.pid == run.pid
            ):
                style, run = self._styles[_style_of(event)], event if is_plain else None
            styles.append(style)
        return styles

    def _describe(self, style: tuple[Any, ...]) -> tuple[int, int]:
        phase, category, pid, tid, *extras = style
        given = tuple((key, value) for key, value in zip(_EXTRA_KEYS, extras, strict=True) if value)
        kind = Kind(phase, _OLD_CATEGORIES.get(category, category), given)
        return self._kinds[kind], 0 if phase in ("", "M") else self._tracks[_track(pid, tid)]

    def _link(self, event: _Event) -> int:
        given = event.id
        if event.id2:  # a local one counts only within its process
            given = event.id2.get("global", f"{event.pid} {event.id2.get('local')}")
        number = given if type(given) is int else _as_integer(given)
        if number is not None and 0 <= number < _FIRST_CODED_ID:
            return number
        return _FIRST_CODED_ID + self._odd_ids[given]

    def _add_caption(self, event: _Event) -> None:
        owner, _, key = event.name.partition("_")
        if event.ph == "M" and owner in ("process", "thread") and key in ("name", "labels", "sort_index"):
            track = _track(event.pid, event.tid)
            caption = self._tracks.processes[track.pid] if owner == "process" else self._tracks.threads[track]
            with suppress(msgspec.DecodeError, KeyError):
                value = msgspec.json.decode(event.args, type=dict[str, Any])[key]
                setattr(caption, key, _as_integer(value) if key == "sort_index" else str(value))


def _as_ns(times_us: Column) -> Column:
    whole_us = np.floor(times_us)  # multiplying first would round away the last digit
    return np.asarray(
        whole_us.astype(np.int64) * 1000 + np.rint((times_us - whole_us) * 1000).astype(np.int64)
    )


def _as_integer(value: Any) -> int | None:
    with suppress(ValueError, TypeError, OverflowError):
        if abs(number := int(value)) < 2**62:
            return number
    return None


def _track(pid: Id, tid: Id) -> Track:
    return Track(_track_id(pid), _track_id(tid))


def _track_id(given: Id) -> Id:
    number = _as_integer(given)
    if (
        number is not None and abs(number) >= 2**31
    ):  # such as a pthread's; Perfetto mixes them up, unless words
        return f"#{number:x}"
    return given if number is None else number


def _join_begins_and_ends(trace: Trace) -> None:
    """Each B event becomes a slice that lasts until its E."""
    events = trace.events
    is_begin, is_end = (trace.where(lambda kind, phase=phase: kind.phase == phase) for phase in "BE")  # type: ignore[misc]
    rows = np.flatnonzero(is_begin | is_end)
    if not len(rows):
        return
    last_ns = trace.time_range_ns()[1]
    merged_args: list[str] = []
    open_rows: defaultdict[int, list[int]] = defaultdict(list)
    for row in rows[np.argsort(events.start_ns[rows], kind="stable")].tolist():
        stack = open_rows[events.track[row]]
        if is_begin[row]:
            stack.append(row)
        elif stack:
            begin = stack.pop()
            events.duration_ns[begin] = events.start_ns[row] - events.start_ns[begin]
            if more := trace.args[events.args[row]].as_py():
                merged_args.append(_merged(trace.args[events.args[begin]].as_py(), more))
                events.args[begin] = len(trace.args) + len(merged_args) - 1
        else:
            trace.repairs["ends without a beginning lost: {}"] += 1
    unfinished = list(chain(*open_rows.values()))
    events.duration_ns[unfinished] = last_ns - events.start_ns[unfinished]
    trace.repairs["slices that never ended drawn to the end of the trace: {}"] += len(unfinished)
    as_slices = [
        trace.kinds[k._replace(phase=model.SLICE) if k.phase == "B" else k] for k in list(trace.kinds.all)
    ]
    events.kind = np.array(as_slices, np.int32)[events.kind]
    trace.events, trace.args = events[~is_end], pa.concat_arrays([trace.args, model.args_table(merged_args)])


def _merged(args: str, more: str) -> str:
    with suppress(ValueError, TypeError):
        return json.dumps({**json.loads(args or "{}"), **json.loads(more)})
    return args
