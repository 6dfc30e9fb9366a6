"""How the ranks of a group cut a window at the same steps, without waiting for one another.

They append lines to one file. The first line about a step counts, so the first rank there decides for all.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(
    rb"^(?:step (\d{1,18}) more (\d{1,18})|rank (\d{1,9}) cost (\d{1,18}) (\d{1,18}))$", re.MULTILINE
)


class WriteCost(NamedTuple):
    """The time that writing a piece takes, for each step and for each second of work in it."""

    ns_per_step: int
    ns_per_second: int


class Cuts:
    """Without a path, or where it cannot be written, this rank decides alone."""

    def __init__(self, path: Path | None, rank: int) -> None:
        self._path, self._rank = path, rank
        self._read_bytes = 0
        self._decided: dict[int, int] = {}
        self._costs: dict[int, WriteCost] = {}  # the latest of each rank

    def tell_cost(self, cost: WriteCost) -> None:
        self._costs[self._rank] = cost
        self._append(f"rank {self._rank} cost {cost.ns_per_step} {cost.ns_per_second}")

    def highest_cost(self) -> WriteCost | None:
        """As of the last `read`."""
        return WriteCost(*map(max, zip(*self._costs.values(), strict=True))) if self._costs else None

    def decide(self, step_number: int, proposal: int) -> int:
        """How many more steps the piece takes, from that one on."""
        if step_number not in self._decided:
            self._append(f"step {step_number} more {proposal}")
            self.read()
        return self._decided.get(step_number, proposal)

    def read(self) -> None:
        if self._path is None:
            return
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._read_bytes)
            lines, newline, _ = file.read().rpartition(b"\n")
            self._read_bytes += len(lines + newline)
            for step, more, rank, *cost in _LINE.findall(lines):
                if step:
                    self._decided.setdefault(int(step), int(more))
                else:
                    self._costs[int(rank)] = WriteCost(*map(int, cost))

    def _append(self, line: str) -> None:
        if self._path is not None:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with suppress(OSError), os.fdopen(os.open(self._path, flags, 0o600), "wb", 0) as file:
                file.write(f"{line}\n".encode())
