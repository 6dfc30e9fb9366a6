"""Events as JSON text, built by Arrow for many at a time. The cost is per piece of a line."""

import functools
import json
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa

from gpuprof_auto.outside.traces.args import CORRELATION, as_text, concatenate, split_at
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, map_rows
from gpuprof_auto.outside.traces.model import NO_LINK, PHASES_WITH_ID, SLICE, Events, Trace, args_table

# Each line begins by closing the event before it, which saves a piece.
BETWEEN_EVENTS = "},\n"

# The bits of an event's shape. Slices sort first, so that they are there for flows to bind to.
_HAS_CORRELATION, _HAS_ARGS, _HAS_ID, _HAS_NO_DURATION = (np.uint8(1 << bit) for bit in range(4))


class Formatter:
    def __init__(self, trace: Trace, shift_ns: int, link_offset: int) -> None:
        self._trace, self._shift_ns, self._link_offset = trace, shift_ns, link_offset
        self._names = args_table([f'{msgspec.json.encode(name).decode()},"ts":' for name in trace.names.all])
        self._opening = functools.cache(functools.partial(_opening, trace))
        self._shape_by_kind = trace.kinds.where(lambda kind: kind.phase != SLICE) * _HAS_NO_DURATION
        self._shape_by_kind |= trace.kinds.where(lambda kind: kind.phase in PHASES_WITH_ID) * _HAS_ID
        self._shape_by_args = np.where(np.diff(text_offsets(trace.args)) > 0, _HAS_ARGS, 0)
        self._split = split_at(trace, CORRELATION, trace.events.link != NO_LINK)
        self._shape_by_args[self._split.codes] |= _HAS_CORRELATION
        self._split_code = np.full(len(trace.args), NOT_FOUND, np.int32)
        self._split_code[self._split.codes] = np.arange(len(self._split.codes))

    def lines(self, batch: Events) -> Iterator[pa.Array]:
        shapes = self._shape_by_kind.take(batch.kind) | self._shape_by_args.take(batch.args)
        if (shapes == shapes[0]).all():
            yield self._lines_alike(batch, shapes[0])
        else:
            for shape in np.flatnonzero(np.bincount(shapes)).tolist():
                yield self._lines_alike(batch[np.flatnonzero(shapes == shape)], shape)

    def _lines_alike(self, events: Events, shape: int) -> pa.Array:
        before_args = ',"args":' if shape & _HAS_ARGS else ""
        pieces, start_ns = self._openings(events), events.start_ns + self._shift_ns
        if shape & _HAS_ID:
            pieces += [*_microseconds(start_ns, ',"id":'), as_text(events.link + self._link_offset)]
            pieces += filter(None, [before_args])
        elif shape & _HAS_NO_DURATION:
            pieces += _microseconds(start_ns, before_args)
        else:
            pieces += [*_microseconds(start_ns, ',"dur":'), *_microseconds(events.duration_ns, before_args)]
        if shape & _HAS_CORRELATION:
            codes, link = self._split_code.take(events.args), as_text(events.link + self._link_offset)
            pieces += [_texts(self._split.before, codes), link, _texts(self._split.after, codes)]
        elif shape & _HAS_ARGS:
            pieces.append(_texts(self._trace.args, events.args))
        return concatenate(*pieces)

    def _openings(self, events: Events) -> list[pa.Array | str]:
        """All up to the time."""
        name, openings = _texts(self._names, events.name), Codes[str]()
        shared_name = name if isinstance(name, str) else ""
        codes = map_rows(
            lambda *codes: openings[self._opening(*codes) + shared_name], events.kind, events.track
        )
        return [_texts(args_table(openings.all), codes), *([] if shared_name else [name])]


def _opening(trace: Trace, kind_code: int, track_code: int) -> str:
    kind, (pid, tid) = trace.kinds.all[kind_code], trace.tracks.all[track_code]
    category = {"cat": kind.category} if kind.category else {}
    keys = {"ph": kind.phase, **category, **dict(kind.extras), "pid": pid, "tid": tid}
    return f'{BETWEEN_EVENTS}{json.dumps(keys, separators=(",", ":"))[:-1]},"name":'


def text_offsets(texts: pa.Array) -> Column:
    return np.frombuffer(texts.buffers()[1], np.int64)[texts.offset : texts.offset + len(texts) + 1]


def _texts(table: pa.Array, codes: Column) -> pa.Array | str:
    return table[codes[0]].as_py() if (codes == codes[0]).all() else table.take(codes)


def _microseconds(times_ns: Column, then: str) -> tuple[pa.Array, pa.Array]:
    whole = times_ns // 1000
    return as_text(whole), _thousandths(then).take(times_ns - whole * 1000)


@functools.cache
def _thousandths(then: str) -> pa.Array:
    return args_table([f".{number:03}{then}" for number in range(1000)])
