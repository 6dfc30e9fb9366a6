"""Merging ranks, with one trace in memory at a time."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import check_output
from gpuprof_auto.outside.graphs.library import GraphLibrary
from gpuprof_auto.outside.merge.clocks import Clocks
from gpuprof_auto.outside.merge.groups import RankGroups
from gpuprof_auto.outside.merge.missing import missing_ranks
from gpuprof_auto.outside.readers.archives import file_on_disk
from gpuprof_auto.outside.readers.discovery import find_traces
from gpuprof_auto.outside.readers.formats import MERGE_KEY, read_trace
from gpuprof_auto.outside.traces.identity import TraceIdentity, identities_of
from gpuprof_auto.outside.traces.model import GPU_ANNOTATION, SLICE, Trace
from gpuprof_auto.outside.traces.tracks import Tracks
from gpuprof_auto.outside.writer.combine import Combiner
from gpuprof_auto.outside.writer.graph_names import add_graph_names
from gpuprof_auto.outside.writer.json_writer import Writer, open_writer


class Merged(NamedTuple):
    path: Path
    slices: int
    ranks: list[str]
    missing: list[str]
    notes: list[str]


class _Misplaced(Exception):
    """What has been written lies at the wrong time."""


def merge(paths: Iterable[Path], output: Path, graph_captures: Sequence[Path] = ()) -> Merged:
    """A file that cannot be read is reported and left out, unless there is no other."""
    named = list(paths)
    if not named:
        raise InputError("nothing to merge: give traces, or folders of them")
    files = find_traces(named)
    check_output(output, [*map(file_on_disk, files), *graph_captures])
    graphs = GraphLibrary(graph_captures)
    identities = sorted(identities_of(files), key=lambda identity: identity.order)
    clocks = Clocks(identities)
    while True:
        clocks.is_stale, tracks = False, Tracks()
        try:
            with open_writer(output, tracks, leading={MERGE_KEY: True}) as writer:
                return _Pass(writer, tracks, clocks, graphs).run(identities, output)
        except _Misplaced:
            continue


def _fingerprint(trace: Trace, identity: TraceIdentity) -> tuple[Any, ...]:
    """The same for a trace and its unzipped or converted copy."""
    is_recorded = trace.where(lambda kind: kind.phase == SLICE and kind.category != GPU_ANNOTATION)
    first_ns, last_ns = (trace.base_ns + time_ns for time_ns in trace.time_range_ns(is_recorded))
    total_ns = int(trace.events.duration_ns.sum(where=is_recorded))
    rank = identity.label if identity.is_rank else identity.path.name.partition(".")[0]
    return rank, identity.capture, identity.node, first_ns, last_ns, total_ns, int(is_recorded.sum())


class _Pass:
    def __init__(self, writer: Writer, tracks: Tracks, clocks: Clocks, graphs: GraphLibrary) -> None:
        self._writer, self._tracks, self._clocks, self._graphs = writer, tracks, clocks, graphs
        self._combiner, self._groups = Combiner(writer, tracks), RankGroups()
        self._read: list[TraceIdentity] = []
        self._seen: dict[tuple[Any, ...], Path] = {}
        self._notes: list[str] = []
        self._devices: list[Any] = []

    def run(self, identities: list[TraceIdentity], output: Path) -> Merged:
        for identity in identities:
            self._add(identity)
        if not self._read:
            raise InputError(self._notes[0].removeprefix("left out ") if self._notes else "nothing to merge")
        if self._clocks.is_stale:
            raise _Misplaced
        self._graphs.check_given()
        self._notes += dict.fromkeys(self._graphs.problems)
        ranks, missing = self._groups.caption(self._tracks), list(missing_ranks(self._read))
        self._writer.header = {
            "baseTimeNanoseconds": self._clocks.base_ns,
            "displayTimeUnit": "ms",
            "deviceProperties": self._devices,
            "gpuprof_merge": {
                "ranks": ranks,
                "missing": missing,
                "clock_offsets_ns": self._clocks.offsets_ns(),
            },
        }
        return Merged(output, self._writer.slices, ranks, missing, self._notes + self._clocks.notes())

    def _add(self, identity: TraceIdentity) -> None:
        try:
            trace = read_trace(identity.path)
        except InputError as error:
            self._notes.append(f"left out {error}")
            return
        if MERGE_KEY in trace.header:
            self._notes.append(f"left out {identity.path}: it is itself a merge")
            return
        identity = identity.with_header(trace.header)
        if (first := self._seen.setdefault(_fingerprint(trace, identity), identity.path)) != identity.path:
            self._notes.append(f"left out {identity.path}: it is a copy of {first}")
            return
        self._read.append(identity)
        self._notes += [f"{identity.path}: {repair}" for repair in trace.describe_repairs()]
        if isinstance(devices := trace.header.get("deviceProperties"), list):
            self._devices += [device for device in devices if device not in self._devices]
        shift_ns = self._clocks.shift_ns(trace, identity)
        if not self._clocks.is_stale:  # otherwise the rest is read only to place it
            add_graph_names(trace, identity.path, self._graphs)
            self._combiner.add(trace, shift_ns, self._groups.add(trace, identity, shift_ns))
