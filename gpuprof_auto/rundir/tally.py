"""Whole-run totals of one worker, in a memory-mapped file so that they outlive a SIGKILL."""

import mmap
import struct
import time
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
_FIRST_WORD = {stage: index * len(StageTotals._fields) for index, stage in enumerate(STAGES)}
_HEARTBEAT = struct.Struct("<q")  # after the rows, in Unix nanoseconds
_ROWS_BYTES = _ROW.size * len(STAGES)
_BYTES = _ROWS_BYTES + _HEARTBEAT.size


class Tally:
    def __init__(self, path: Path | None) -> None:
        memory: mmap.mmap | bytearray = bytearray(_BYTES)
        if path is not None:
            with path.open("w+b", buffering=0) as file:
                file.write(memory)  # real blocks: touching a hole on a full disk is SIGBUS
                memory = mmap.mmap(file.fileno(), _BYTES)
        self._words = memoryview(memory).cast("q")

    def add(self, stage: str, batch_size: int, tokens: int) -> None:
        words, first = self._words, _FIRST_WORD[stage]
        words[first] += 1
        if batch_size > words[first + 1]:
            words[first + 1] = batch_size
        if tokens > words[first + 2]:
            words[first + 2] = tokens
        words[first + 3] += tokens

    def add_time(self, stage: str, wall_ns: int) -> None:
        self._words[_FIRST_WORD[stage] + 4] += wall_ns

    def beat(self) -> None:
        self._words[-1] = time.time_ns()

    def clear(self) -> None:
        for word in range(len(self._words) - 1):
            self._words[word] = 0


def read_tally(path: Path) -> dict[str, StageTotals]:
    """The stages that ran."""
    rows = zip(STAGES, _ROW.iter_unpack(_read(path)[:_ROWS_BYTES]), strict=True)
    return {stage: StageTotals(*row) for stage, row in rows if row[0]}


def read_heartbeat_ns(path: Path) -> int:
    return int(_HEARTBEAT.unpack_from(_read(path), _ROWS_BYTES)[0])


def _read(path: Path) -> bytes:
    content = path.read_bytes() if path.exists() else b""
    return content if len(content) == _BYTES else bytes(_BYTES)
