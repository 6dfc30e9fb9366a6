"""Messages to a live run: lines of JSON, appended to one file that every worker follows.

Ranks never talk to each other. They agree because they read the same lines in the same order.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpuprof_auto.rundir.names import Rank

POLL_S = 0.05


@dataclass(frozen=True)
class Arm:
    id: str
    variables: dict[str, str]  # over those that the run began with
    start_steps: dict[str, int]  # by process folder; 0 for "your next step"
    may_be_late: bool  # if not, a rank that is already past its start declines


@dataclass(frozen=True)
class Stop:
    id: str | None  # of one order, or None for every window


@dataclass(frozen=True)
class Release:
    """A rank has seen the slow step that a window was waiting for. The first such line counts."""

    id: str | None  # None for the windows that the run began with
    window: int
    repeat: int
    group: str
    start_step: int


Message = Arm | Stop | Release
_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in (Arm, Stop, Release)}


def group_of(rank: Rank, process: str) -> str:
    """Ranks of one group run the same steps."""
    return process if rank.world_size == 1 else rank.group


def send(path: Path, message: Message) -> None:
    line = json.dumps({"message": type(message).__name__, **asdict(message)})
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb", 0) as file:
        file.write(f"\n{line}\n".encode())  # on a line of its own, whatever came before


def parse(line: bytes) -> Message:
    """Raises ValueError."""
    try:
        fields = json.loads(line)
        message = _KINDS[fields.pop("message")](**fields)
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is no known message") from None
    if not _is_well_typed(message):
        raise ValueError("a value has the wrong type")
    return message


def _is_well_typed(message: Message) -> bool:
    def maps_to(kind: type, mapping: Any) -> bool:
        return isinstance(mapping, dict) and all(type(value) is kind for value in mapping.values())

    if isinstance(message, Arm):
        return (
            type(message.id) is str and maps_to(str, message.variables) and maps_to(int, message.start_steps)
        )
    numbers = (message.window, message.repeat, message.start_step) if isinstance(message, Release) else ()
    return isinstance(message.id, str | None) and all(type(number) is int for number in numbers)
