"""Whole-run totals of one worker, in a memory-mapped file so that they outlive a SIGKILL."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuprof_auto.settings.windows import STAGES


class StageTotals(NamedTuple):
    steps: int
    largest_batch: int
    most_tokens: int
    tokens: int
    wall_ns: int  # of the steps that have ended


_ROW = struct.Struct(f"<{len(StageTotals._fields)}q")
HEARTBEAT = struct.Struct("<q")  # after the rows, in Unix nanoseconds
ROWS_BYTES = _ROW.size * len(STAGES)
BYTES = ROWS_BYTES + HEARTBEAT.size


def read_tally(path: Path) -> dict[str, StageTotals]:
    """The stages that ran."""
    rows = zip(STAGES, _ROW.iter_unpack(_read(path)[:ROWS_BYTES]), strict=True)
    return {stage: StageTotals(*row) for stage, row in rows if row[0] > 0}


def read_heartbeat_ns(path: Path) -> int:
    return int(HEARTBEAT.unpack_from(_read(path), ROWS_BYTES)[0])


def _read(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        if len(content := file.read(BYTES + 1)) == BYTES:
            return content
    return bytes(BYTES)
