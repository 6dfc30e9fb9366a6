"""A worker's whole-run totals and its state, in a memory-mapped file so that they outlive a SIGKILL."""

import json
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from gpuprof_auto.settings.windows import STAGES


class StageTotals(NamedTuple):
    steps: int
    largest_batch: int
    most_tokens: int
    tokens: int
    wall_ns: int  # of the steps that have ended


UNNAMED_COLLECTIVE = "Work.wait"  # one that was begun asynchronously


@dataclass(frozen=True)
class Standstill:
    """Where a worker is that has got nowhere for a while, as of its heartbeat."""

    seconds: float
    has_work: bool  # a step is open, or its engine says that more are due
    collective: str | None  # the function that it waits in
    earlier_calls: int  # of that function
    waits_for_gpu: bool
    is_blocked: bool  # in a call such as sleep, acquire or read
    captures_graph: bool
    stack: str


_ROW = struct.Struct(f"<{len(StageTotals._fields)}q")
HEARTBEAT = struct.Struct("<q")  # after the rows, in Unix nanoseconds
ROWS_BYTES = _ROW.size * len(STAGES)
_FIRST_BYTES = ROWS_BYTES + HEARTBEAT.size  # all that format 1 has
BYTES = 4096
_MOST_STACK_CHARACTERS = 2500


def pack_state(heartbeat_ns: int, standstill: Standstill | None) -> bytes:
    """What follows the rows. A standstill is JSON, and ends at the first zero byte."""
    text = b""
    if standstill is not None:
        stack = standstill.stack.encode("ascii", "replace").decode()[:_MOST_STACK_CHARACTERS]
        text = json.dumps(asdict(standstill) | {"stack": stack}).encode()
    return HEARTBEAT.pack(heartbeat_ns) + text[: BYTES - _FIRST_BYTES - 1] + b"\0"


def read_tally(path: Path) -> dict[str, StageTotals]:
    """The stages that ran."""
    rows = zip(STAGES, _ROW.iter_unpack(_read(path)[:ROWS_BYTES]), strict=True)
    return {stage: StageTotals(*row) for stage, row in rows if row[0] > 0}


def read_state(path: Path) -> tuple[int, bytes]:
    """The heartbeat, and the JSON of a standstill if there is one."""
    content = _read(path)
    return HEARTBEAT.unpack_from(content, ROWS_BYTES)[0], content[_FIRST_BYTES:].partition(b"\0")[0]


def _read(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        if len(content := file.read(BYTES + 1)) in (BYTES, _FIRST_BYTES):
            return content
    return bytes(BYTES)


def step_count(totals: Mapping[str, StageTotals]) -> int:
    return sum(stage.steps for stage in totals.values())
