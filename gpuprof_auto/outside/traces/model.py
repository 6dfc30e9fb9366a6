"""A trace as columns, with times in integer nanoseconds and Kineto's categories."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuprof_auto.outside.traces.columns import Codes, Column, batches
from gpuprof_auto.outside.traces.tracks import Tracks

KERNEL, GPU_COPY, GPU_FILL = GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
RUNTIME, DRIVER = "cuda_runtime", "cuda_driver"
ANNOTATION, GPU_ANNOTATION = "user_annotation", "gpu_user_annotation"
OPERATOR, PYTHON_FRAME, GPU_WAIT = "cpu_op", "python_function", "cuda_sync"

SLICE, INSTANT, COUNTER = "X", "i", "C"
FLOW_PHASES = ("s", "t", "f")
PHASES_WITH_ID = (*FLOW_PHASES, "b", "n", "e", "S", "T", "p", "F", "N", "O", "D")

NO_LINK = -1


class Kind(NamedTuple):
    phase: str
    category: str = ""
    extras: tuple[tuple[str, str], ...] = ()  # other keys of the trace event format, such as bp


@dataclass
class Events:
    """One row per event. `kind`, `track`, `name` and `args` are codes into the trace's tables."""

    kind: Column
    track: Column
    name: Column
    start_ns: Column
    duration_ns: Column
    link: Column  # a slice's correlation id or a flow's id
    args: Column

    @classmethod
    def of(cls, start_ns: Column, **columns: Column | int) -> "Events":
        """A single value stands for a whole column."""
        given = {"duration_ns": 0, "link": NO_LINK, "args": 0, "start_ns": start_ns} | columns
        return cls(**{n: np.broadcast_to(np.asarray(given[n], t), start_ns.shape) for n, t in _TYPES.items()})

    def __len__(self) -> int:
        return len(self.start_ns)

    def __getitem__(self, rows: Column | slice) -> "Events":
        return Events(*(getattr(self, column.name)[rows] for column in fields(self)))

    @property
    def end_ns(self) -> Column:
        return np.asarray(self.start_ns + self.duration_ns)


_TYPES: dict[str, np.dtype[Any]] = dict.fromkeys(("kind", "track", "name", "args"), np.dtype(np.int32))
_TYPES |= dict.fromkeys(("start_ns", "duration_ns", "link"), np.dtype(np.int64))


class EventsBuilder:
    """Grows in place, where joining a list of batches would hold everything twice."""

    def __init__(self) -> None:
        self._buffers = {name: bytearray() for name in _TYPES}

    def __len__(self) -> int:
        return len(self._buffers["start_ns"]) // 8

    def add(self, events: Events) -> None:
        for name, buffer in self._buffers.items():
            buffer += np.ascontiguousarray(getattr(events, name), _TYPES[name]).data

    def build(self) -> Events:
        return Events(**{name: np.frombuffer(buffer, _TYPES[name]) for name, buffer in self._buffers.items()})


def args_table(texts: list[str]) -> pa.Array:
    return pa.array(texts, pa.large_string())


@dataclass
class Trace:
    """`args` holds JSON objects as text, or "" for none. `link` overrides the `correlation` in one."""

    events: Events
    kinds: Codes[Kind]
    names: Codes[str]
    tracks: Tracks
    args: pa.Array = field(default_factory=lambda: args_table([""]))
    base_ns: int = 0  # the time at which start_ns is 0
    header: dict[str, Any] = field(default_factory=dict)
    is_raw: bool = False  # it has launches and GPU work, but nothing drawn between them
    repairs: Counter[str] = field(default_factory=Counter)  # how many of what were mended or lost
    doubtful_links: Column = field(default_factory=lambda: np.empty(0, np.int64))  # their work had bad times

    def where(self, test: Callable[[Kind], object]) -> Column:
        return _spread(self.kinds.where(test), self.events.kind)

    def slices_of(self, *categories: str) -> Column:
        return self.where(lambda kind: kind.phase == SLICE and kind.category in categories)

    def named(self, test: Callable[[str], object]) -> Column:
        return _spread(self.names.where(test), self.events.name)

    def slices_named(self, test: Callable[[str], object], *categories: str) -> Column:
        """Tests only the names that such slices have."""
        mask, by_code = self.slices_of(*categories), np.zeros(len(self.names), bool)
        for code in np.flatnonzero(np.bincount(self.events.name[mask])).tolist():
            by_code[code] = bool(test(self.names.all[code]))
        return np.asarray(mask & _spread(by_code, self.events.name))

    def time_range_ns(self, mask: Column | None = None) -> tuple[int, int]:
        first_ns, last_ns = 2**63 - 1, -(2**63)
        for batch in batches(len(self.events), 1 << 16):
            events, among = self.events[batch], True if mask is None else mask[batch]
            first_ns = int(events.start_ns.min(where=among, initial=first_ns))
            last_ns = int(events.end_ns.max(where=among, initial=last_ns))
        return first_ns, last_ns

    def describe_repairs(self) -> list[str]:
        return [what.format(f"{count:,}") for what, count in self.repairs.items() if count]


def _spread(by_code: Column, codes: Column) -> Column:
    """`by_code[codes]`, without first making a 64-bit copy of all the codes."""
    mask = np.zeros(len(codes), bool)
    if by_code.any():
        for batch in batches(len(codes)):
            mask[batch] = by_code.take(codes[batch])
    return mask


def replays_graph(call: str) -> bool:
    return "GraphLaunch" in call
