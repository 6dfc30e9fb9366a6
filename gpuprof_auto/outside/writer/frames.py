"""Markers and graph launches, drawn again on the GPU over the work that they launched."""

import json
from dataclasses import replace

import numpy as np

from gpuprof_auto.outside.traces.columns import Codes, Column, groups, map_rows, rows_where
from gpuprof_auto.outside.traces.launches import Launches
from gpuprof_auto.outside.traces.model import (
    ANNOTATION,
    DRIVER,
    GPU_ANNOTATION,
    RUNTIME,
    SLICE,
    Events,
    EventsBuilder,
    Kind,
    Trace,
    args_table,
    replays_graph,
)

_NO_ROWS = np.empty(0, np.int32)


def gpu_frames(trace: Trace, launches: Launches) -> Trace:
    """A marker owns the launches that begin within it on its thread, so markers need not nest."""
    events, frames, op_counts = trace.events, EventsBuilder(), Codes[int]()
    kind = trace.kinds[Kind(SLICE, GPU_ANNOTATION)]
    is_graph = trace.slices_of(RUNTIME, DRIVER) & trace.named(replays_graph)
    owners = rows_where(trace.slices_of(ANNOTATION) | is_graph)
    owners_on = dict(groups(events.track[owners], owners))
    work, calls = launches.known()
    for thread, of_thread in groups(events.track[calls], np.arange(len(calls), dtype=np.int32)):
        own = owners_on.get(thread, _NO_ROWS)
        own = own[np.argsort(events.start_ns[own], kind="stable")]
        for queue, pairs in groups(events.track[work[of_thread]], of_thread):
            pairs = pairs[np.argsort(events.start_ns[calls[pairs]], kind="stable")]
            launched_ns = events.start_ns[calls[pairs]]
            first = np.searchsorted(launched_ns, events.start_ns[own])
            last = np.searchsorted(launched_ns, events.start_ns[own] + events.duration_ns[own])
            if not (has_work := last > first).any():
                continue
            rows, first, last = own[has_work], first[has_work], last[has_work]
            start_ns = events.start_ns[work[pairs]]
            end_ns = _reduce(np.maximum, start_ns + events.duration_ns[work[pairs]], first, last)
            start_ns = _reduce(np.minimum, start_ns, first, last)
            names = events.name[rows]
            names[is_graph[rows]] = _graph_names(trace, rows[is_graph[rows]])
            frames.add(
                Events.of(
                    start_ns,
                    duration_ns=end_ns - start_ns,
                    kind=kind,
                    track=trace.tracks.beside(queue, "markers", above=True),
                    name=names,
                    args=map_rows(op_counts.__getitem__, last - first),
                )
            )
    return replace(trace, events=frames.build(), args=args_table([f'{{"ops":{n}}}' for n in op_counts.all]))


def _reduce(function: np.ufunc, values: Column, first: Column, last: Column) -> Column:
    """The function over each values[first:last]."""
    edges = np.stack([first, last], axis=1).ravel()
    return np.asarray(function.reduceat(np.append(values, 0), edges)[::2])


def _graph_names(trace: Trace, calls: Column) -> Column:
    def name(args: int) -> int:
        graph = json.loads(trace.args[args].as_py() or "{}").get("graph")
        return trace.names[f"Graph {graph}" if graph else "Graph"]

    return map_rows(name, trace.events.args[calls])
