"""Several traces in one file, one at a time, with no id shared by accident."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpuprof_auto.outside.traces.args import shift_integer
from gpuprof_auto.outside.traces.model import PYTHON_FRAME, Trace
from gpuprof_auto.outside.traces.tracks import Id, Track, Tracks
from gpuprof_auto.outside.writer.draw import draw
from gpuprof_auto.outside.writer.json_writer import Writer

_EXTERNAL_ID = "External id"  # Kineto's link from an operator to its launches and kernels


class Combiner:
    def __init__(self, writer: Writer, tracks: Tracks) -> None:
        self._writer, self._tracks = writer, tracks
        self._next_link = self._last_external_id = 0

    def add(self, trace: Trace, shift_ns: int, new_pid: Callable[[Id], Id]) -> None:
        """The caller gives each new pid its caption. Changes `trace`."""
        codes = []
        for track in trace.tracks.all:
            new = Track(new_pid(track.pid), track.tid)
            if track in trace.tracks.threads:
                self._tracks.threads[new] = replace(trace.tracks.threads[track])
            codes.append(self._tracks[new])
        trace.events.track, trace.tracks = np.array(codes, np.int32)[trace.events.track], self._tracks
        may_have_id = trace.where(lambda kind: kind.category != PYTHON_FRAME and not trace.is_raw)
        self._last_external_id = shift_integer(trace, _EXTERNAL_ID, may_have_id, self._last_external_id)
        link_offset = self._next_link
        for part in draw(trace):
            self._writer.write(part, shift_ns, link_offset)
            self._next_link = max(self._next_link, link_offset + int(part.events.link.max(initial=0)) + 1)
