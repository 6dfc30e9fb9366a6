"""The operators and layers of replayed kernels, drawn above them."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from gpuprof_auto.outside.evidence.callers import NO_LAYER
from gpuprof_auto.outside.evidence.labels import steps_of
from gpuprof_auto.outside.evidence.process_events import split_by_process
from gpuprof_auto.outside.graphs.library import GraphLibrary
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, map_rows
from gpuprof_auto.outside.traces.model import (
    GPU_ANNOTATION,
    SLICE,
    Events,
    EventsBuilder,
    Kind,
    Trace,
    args_table,
)


def add_graph_names(trace: Trace, file: Path, library: GraphLibrary) -> None:
    if not library.may_name(file):
        return
    slices, args, kind = EventsBuilder(), Codes([""]), trace.kinds[Kind(SLICE, GPU_ANNOTATION)]
    for process in split_by_process(trace):
        codes, callers = library.name_replays(trace, process, steps_of(trace, process), file)
        rows = np.flatnonzero(codes != NOT_FOUND)
        if not len(rows):
            continue
        work = trace.events[process.work]
        stream = trace.tracks.originals()[work.track]
        rows = rows[np.lexsort((work.start_ns[rows], process.call[rows], stream[rows]))]
        work, stream, call, codes = work[rows], stream[rows], process.call[rows], codes[rows]
        operators = [(one.operator, {"shapes": one.shapes} if one.shapes else {}) for one in callers]
        layers = [
            ("" if one.layer == NO_LAYER else f"layer {one.layer}", dict[str, str]()) for one in callers
        ]
        for role, described in (("operators", operators), ("layers", layers)):
            name = np.array([trace.names[text] if text else NOT_FOUND for text, _ in described])[codes]
            more = np.array([args[msgspec.json.encode(own).decode() if own else ""] for _, own in described])[
                codes
            ]
            first = np.flatnonzero(
                np.any([np.diff(c, prepend=-2) != 0 for c in (stream, call, name, more)], axis=0)
            )
            drawn = Events.of(
                work.start_ns[first],
                duration_ns=np.maximum.reduceat(work.end_ns, first) - work.start_ns[first],
                kind=kind,
                track=map_rows(
                    lambda code, role=role: trace.tracks.beside(code, role, above=True), stream[first]
                ),
                name=name[first],
                args=more[first],
            )
            slices.add(drawn[drawn.name != NOT_FOUND])
    if len(slices):
        drawn, every = slices.build(), EventsBuilder()
        every.add(trace.events)
        every.add(replace(drawn, args=drawn.args + len(trace.args)))
        trace.events, trace.args = every.build(), pa.concat_arrays([trace.args, args_table(args.all)])
