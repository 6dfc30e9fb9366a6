"""Per-stage totals of one process, in a memory-mapped file so that they outlive a SIGKILL."""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path

from gpuprof_auto.settings.windows import STAGES

_ROW = struct.Struct("<3q")
_OFFSETS = {stage: index * _ROW.size for index, stage in enumerate(STAGES)}
_EMPTY = bytes(_ROW.size * len(STAGES))


@dataclass(frozen=True)
class StageTotals:
    steps: int
    largest_batch: int
    most_tokens: int


class Tally:
    def __init__(self, path: Path | None) -> None:
        self._memory: mmap.mmap | bytearray = bytearray(_EMPTY)
        if path is not None:
            with path.open("w+b", buffering=0) as file:
                file.write(_EMPTY)  # real blocks: touching a hole on a full disk is SIGBUS
                self._memory = mmap.mmap(file.fileno(), len(_EMPTY))

    def add(self, stage: str, batch_size: int, tokens: int) -> None:
        offset = _OFFSETS[stage]
        steps, largest_batch, most_tokens = _ROW.unpack_from(self._memory, offset)
        _ROW.pack_into(
            self._memory, offset, steps + 1, max(largest_batch, batch_size), max(most_tokens, tokens)
        )

    def clear(self) -> None:
        self._memory[:] = _EMPTY


def read_tally(path: Path) -> dict[str, StageTotals]:
    """The stages that ran."""
    content = path.read_bytes() if path.exists() else b""
    if len(content) != len(_EMPTY):
        return {}
    rows = zip(STAGES, _ROW.iter_unpack(content), strict=True)
    return {stage: StageTotals(*row) for stage, row in rows if row[0]}
