"""The graph captures that were given or that lie where engines put them, and the names that they yield."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.evidence.callers import Caller
from gpuprof_auto.outside.evidence.kinds import kind_of_work
from gpuprof_auto.outside.evidence.labels import StepLabels
from gpuprof_auto.outside.evidence.process_events import ProcessEvents
from gpuprof_auto.outside.graphs.captured import CapturedGraph, captured_graphs
from gpuprof_auto.outside.graphs.pairing import Paired, Replay, agreed_on, pair
from gpuprof_auto.outside.readers.discovery import find_traces
from gpuprof_auto.outside.readers.formats import read_trace
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, groups, map_rows
from gpuprof_auto.outside.traces.identity import TraceIdentity
from gpuprof_auto.outside.traces.model import KERNEL, Trace, replays_graph
from gpuprof_auto.outside.words import as_ranges
from gpuprof_auto.rundir.layout import GRAPH_CAPTURE_FOLDERS


class GraphNames(NamedTuple):
    """For each piece of a process's work, a code into `callers`, or NOT_FOUND."""

    codes: Column
    callers: list[Caller]

    def callers_of(self, others: Codes[Caller]) -> Column:
        """The codes, as those of another table."""
        return np.asarray(np.array([*(others[caller] for caller in self.callers), NOT_FOUND])[self.codes])


class _Use(NamedTuple):
    """A piecewise step replays graphs with the same kernels many times, in the order of their capture."""

    replay: Replay
    turn: int
    times: int
    size: int


class GraphLibrary:
    def __init__(self, given: Sequence[Path] = ()) -> None:
        self.problems: list[str] = []
        self.given = list(given)
        self._graphs = [graph for path in given for graph in _read_given(path)]
        self._given_count = len(self._graphs)
        self._read: set[Path] = set()
        self._pairings: dict[Replay, tuple[int, list[tuple[int, Paired]]]] = {}  # and how many were tried

    def may_name(self, file: Path) -> bool:
        return bool(self.given) or any(_capture_folders(file))

    def name_replays(
        self, trace: Trace, process: ProcessEvents, steps: StepLabels | None, file: Path
    ) -> GraphNames:
        codes, callers = np.full(len(process.work), NOT_FOUND), Codes[Caller]()
        if not self.may_name(file):
            return GraphNames(codes, [])
        uses, folders = list(_replays(trace, process, steps)), list(_capture_folders(file))
        if not all(self._matches(use.replay) for use, _ in uses):
            self._read_folders(folders, TraceIdentity.from_name(file).with_header(trace.header))
        coded: dict[_Use, list[int]] = {}
        for use, rows in uses:
            if use not in coded:
                coded[use] = [NOT_FOUND if one is None else callers[one] for one in self._name(use)]
            codes[rows] = coded[use]
        if uses and not self.given and not callers:
            self.problems.append(
                f"{file}: no graph in {folders[0]} matches its replays, so they have no operators"
            )
        return GraphNames(codes, callers.all)

    def check_given(self) -> None:
        """Call it once all traces are read."""
        paired = (index for _, matches in self._pairings.values() for index, _ in matches)
        if not self.given or any(index < self._given_count for index in paired):
            return
        subject = f"--graph-capture {', '.join(map(str, self.given))}"
        if not self._pairings:
            raise InputError(f"{subject} does not match: the trace has no kernels of a graph replay")
        built = sorted({len(graph.kernels) for graph in self._graphs[: self._given_count]})[:8]
        ran = sorted({len(replay.kernels) for replay in self._pairings})[:8]
        reason = f"its graphs have {as_ranges(built)} kernels, and the replays {as_ranges(ran)}"
        if set(built) & set(ran):
            has_branches = all(
                replay.has_branches for replay in self._pairings if len(replay.kernels) in built
            )
            reason = "its kernels differ from the replayed ones" + (
                ", or ran on several streams" if has_branches else ""
            )
        raise InputError(
            f"{subject} does not match: {reason}. Give that of the same model, flags and batch size"
        )

    def _matches(self, replay: Replay) -> list[tuple[int, Paired]]:
        tried, matches = self._pairings.get(replay, (0, []))
        for index in range(tried, len(self._graphs)):
            if (paired := pair(replay, self._graphs[index])) is not None:
                matches.append((index, paired))
        self._pairings[replay] = len(self._graphs), matches
        return matches

    def _name(self, use: _Use) -> Paired:
        matches = self._matches(use.replay)
        sizes = {self._graphs[index].size for index, _ in matches}
        # An engine pads a batch to the next size that it has captured, which need not be among ours.
        padded = min((g.size for g in self._graphs if g.size and g.size >= use.size), default=None)
        if is_sized := use.size > 0 and padded in sizes and (padded or use.size) < 2 * use.size:
            matches = [match for match in matches if self._graphs[match[0]].size == padded]
        if use.times > 1 and len(matches) % use.times == 0:
            matches = matches[use.turn :: use.times]
        if not matches:
            return (None,) * len(use.replay.kernels)
        agreed = [agreed_on(own) for own in zip(*(paired for _, paired in matches), strict=True)]
        if not is_sized and sizes != {None}:
            return tuple(caller and caller._replace(shapes="") for caller in agreed)
        return tuple(agreed)

    def _read_folders(self, folders: list[Path], identity: TraceIdentity) -> None:
        """One rank's files are enough, since its peers have the same graphs."""
        for folder in folders:
            files = [
                TraceIdentity.from_name(file) for file in sorted(folder.iterdir()) if file.name[0] != "."
            ]
            ranks = [one.axes.get("TP", one.number) for one in files]
            own = identity.axes.get("TP", identity.number)
            wanted = own if own in ranks else next(iter(ranks), None)
            for file in (one.path for one, rank in zip(files, ranks, strict=True) if rank == wanted):
                if file not in self._read:
                    self._read.add(file)
                    with suppress(InputError):  # such as a table of times beside the traces
                        self._graphs += captured_graphs(read_trace(file))


def _read_given(path: Path) -> list[CapturedGraph]:
    graphs = [graph for file in find_traces([path]) for graph in captured_graphs(read_trace(file))]
    if not graphs:
        raise InputError(
            f"--graph-capture {path} is no trace of a graph's capture: it has no launches between"
            " StreamBeginCapture and StreamEndCapture"
        )
    return graphs


def _capture_folders(file: Path) -> Iterator[Path]:
    """SGLang may put its traces in a sub-folder of the one that has the captures."""
    places = (place / name for place in file.absolute().parents[:2] for name in GRAPH_CAPTURE_FOLDERS)
    return filter(Path.is_dir, places)


def _replays(trace: Trace, process: ProcessEvents, steps: StepLabels | None) -> Iterator[tuple[_Use, Column]]:
    """With the rows of each one's kernels in the process's work."""
    work, names = trace.events[process.work], trace.names.all
    is_replayed = (process.call != NOT_FOUND) & trace.named(replays_graph)[process.call]
    rows = np.flatnonzero(is_replayed & trace.slices_of(KERNEL)[process.work])
    rows = rows[map_rows(lambda code: kind_of_work(names[code]) != "copy", work.name[rows]) > 0]
    rows, stream = rows[np.argsort(work.start_ns[rows], kind="stable")], trace.tracks.originals()
    found = []
    for call, own in groups(process.call[rows], rows):
        kernels = work[own]
        is_beside = np.maximum.accumulate(kernels.end_ns)[:-1] > kernels.end_ns[1:]
        has_branches = bool(is_beside.any() or np.ptp(stream[kernels.track]))
        launch_ns = int(trace.events.start_ns[call])
        step = int(np.searchsorted(steps.start_ns, launch_ns, "right")) - 1 if steps else -1
        found.append(
            (launch_ns, step, Replay(tuple(names[code] for code in kernels.name.tolist()), has_branches), own)
        )
    times, seen = Counter(one[1:3] for one in found), Counter[tuple[int, Replay]]()
    for _, step, replay, own in sorted(found, key=lambda one: one[0]):
        if steps is None or step < 0:
            yield _Use(replay, 0, 1, 0), own
        else:
            size = int(max(steps.tokens[step], steps.batch_size[step]))
            yield _Use(replay, seen[step, replay], times[step, replay], size), own
            seen[step, replay] += 1
