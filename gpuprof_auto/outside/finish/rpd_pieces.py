"""One rank's capture, out of the database that all ranks share."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.finish.pieces import Contents
from gpuprof_auto.outside.traces.launches import find_launches
from gpuprof_auto.outside.traces.model import COUNTER, Trace
from gpuprof_auto.outside.writer.convert import write_trace
from gpuprof_auto.rundir.records import PieceWritten


def write_rpd_capture(
    database: Trace, pid: int, pieces: Sequence[PieceWritten], output: Path, header: dict[str, Any]
) -> Contents:
    """The process's calls within the pieces, the work that they launched, and the monitors meanwhile."""
    events = database.events
    start_ns, end_ns = events.start_ns, events.end_ns
    is_meanwhile = np.zeros(len(events), bool)
    for piece in pieces:
        is_meanwhile |= (start_ns <= piece.ended_ns) & (end_ns >= piece.began_ns)
    is_kept = is_meanwhile & database.tracks.where(lambda track: track.pid == pid)[events.track]
    if not is_kept.any():
        raise InputError("the tracer wrote no rows for it")
    work, calls = find_launches(database).known()
    is_kept[work] = is_kept[calls]
    is_kept |= is_meanwhile & database.where(lambda kind: kind.phase == COUNTER)
    trace = replace(database, events=events[is_kept], header=header)
    contents = Contents()
    contents.count(trace)
    write_trace(trace, output)
    return contents
