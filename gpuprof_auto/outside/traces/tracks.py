"""The processes and threads that events lie on."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.traces.columns import Codes, Column

Id = int | str

# Above any real pid or stream: Perfetto takes tid 0 for the tid that equals the pid, and would mix the two.
FIRST_ADDED_PID = 5_000_000
_FIRST_ADDED_TID = 2_000_000_000  # above Linux's, and within Perfetto's 32 bits
_LANE = re.compile(r" \(overlapping[ \d]*\)$")


class Track(NamedTuple):
    pid: Id
    tid: Id


@dataclass
class Caption:
    name: str | None = None
    sort_index: int | None = None
    labels: str | None = None


class Tracks(Codes[Track]):
    def __init__(self) -> None:
        super().__init__()
        self.processes: defaultdict[Id, Caption] = defaultdict(Caption)
        self.threads: defaultdict[Track, Caption] = defaultdict(Caption)
        self._added: dict[tuple[int, str], int] = {}
        self._added_tids = count(_FIRST_ADDED_TID)

    def beside(self, code: int, role: str, above: bool = False) -> int:
        """A track next to another, for what cannot share it."""
        if (code, role) not in self._added:
            pid, tid = original = self.all[code]
            track = next(Track(pid, tid) for tid in self._added_tids if (pid, tid) not in self)
            caption = self.threads[original]
            order = None if caption.sort_index is None else caption.sort_index - above
            self.threads[track] = Caption(f"{(caption.name or str(tid)).strip()} ({role})", order)
            self._added[code, role] = self[track]
        return self._added[code, role]

    def originals(self) -> Column:
        """By code, the track itself or, for one that our writer moved overlapping slices to, their own."""
        names = [(self.threads.get(t, Caption()).name or str(t.tid)).strip() for t in self.all]
        codes = {
            (track.pid, name): code for code, (track, name) in enumerate(zip(self.all, names, strict=True))
        }
        originals = np.arange(len(names))
        for (pid, name), code in codes.items():
            while _LANE.search(name):
                name = _LANE.sub("", name)
                originals[code] = codes.get((pid, name), code)
        return originals
