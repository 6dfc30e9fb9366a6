"""A process's kernels with all that can be said of each: its operator, kind, modules and layer."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.evidence.callers import NO_LAYER, Caller, find_callers
from gpuprof_auto.outside.evidence.kinds import kind_of_work
from gpuprof_auto.outside.evidence.process_events import ProcessEvents
from gpuprof_auto.outside.evidence.repetition import layers_by_repetition
from gpuprof_auto.outside.evidence.steps import Breakdown
from gpuprof_auto.outside.graphs.library import GraphNames
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, groups, map_rows
from gpuprof_auto.outside.traces.model import KERNEL, Trace, replays_graph


class Launched(NamedTuple):
    """A kernel as it is used in one place of the model."""

    kernel: str
    kind: str
    operator: str = ""
    shapes: str = ""
    modules: tuple[str, ...] = ()
    turn: int | None = None  # how often it has already run in its layer; None outside the layers


class NamedWork(NamedTuple):
    launched: Breakdown[Launched]
    layers: int | None
    places: dict[tuple[str, int], float]  # how far into its layer a kernel comes, by its name and turn
    replayed_kernels: int
    named_graph_kernels: int


def name_work(
    trace: Trace,
    process: ProcessEvents,
    step: Column,
    duration_ns: Column,
    is_forward: Column,
    graphs: GraphNames,
    layer_heads: Collection[str],
) -> NamedWork:
    """`step` and `duration_ns` are of the process's work. `is_forward` says which steps are an engine's."""
    work, has_call, callers = trace.events[process.work], process.call != NOT_FOUND, Codes([Caller()])
    rows, call = np.unique(process.call[has_call], return_inverse=True)
    calls, caller = trace.events[rows], np.zeros(len(work), np.int64)
    if len(rows):
        caller[has_call] = find_callers(trace, process.on_host, calls, callers, layer_heads)[call]
    is_kernel = trace.slices_of(KERNEL)[process.work]
    is_replayed = has_call & trace.named(replays_graph)[process.call]
    # Whatever lies around a replay is not the operator of any one kernel in it.
    caller[is_replayed] = map_rows(
        lambda c: callers[Caller(modules=callers.all[c].modules)], caller[is_replayed]
    )
    in_graph = graphs.callers_of(callers)
    caller = np.where(in_graph == NOT_FOUND, caller, in_graph)

    layer = np.array([one.layer for one in callers.all])[caller]
    launch_ns = np.where(has_call, trace.events.start_ns[process.call], work.start_ns)
    order = np.lexsort((work.start_ns, launch_ns))
    # Where no steps are marked, only a graph is known to hold one forward.
    forward = np.where(
        np.r_[is_forward, False][step], step, np.where(is_replayed, len(is_forward) + process.call, -1)
    )
    turn, layers, places = _places_in_layers(work.name, layer, forward, order[is_kernel[order]])

    launched = Codes[Launched]()

    def describe(name: int, code: int, turn: int) -> int:
        kernel, (operator, outer, shapes, modules, _) = trace.names.all[name], callers.all[code]
        kind = kind_of_work(kernel, operator, outer)
        return launched[Launched(kernel, kind, operator, shapes, modules, None if turn < 0 else turn)]

    return NamedWork(
        Breakdown.of(launched.all, map_rows(describe, work.name, caller, turn), step, duration_ns),
        layers,
        {(trace.names.all[name], turn): place for (name, turn), place in places.items()},
        int((is_replayed & is_kernel).sum()),
        int((is_kernel & (in_graph != NOT_FOUND)).sum()),
    )


def _places_in_layers(
    name: Column, layer: Column, forward: Column, order: Column
) -> tuple[Column, int | None, dict[tuple[int, int], float]]:
    """Each kernel's turn or -1, the commonest number of layers, and the places. Most forwards are alike."""
    turn, counts = np.full(len(name), -1), []
    places: dict[tuple[int, int], float] = {}
    known: dict[bytes, tuple[Column, int]] = {}
    order = order[forward[order] >= 0]
    for _, rows in groups(forward[order], order):
        if (key := name[rows].tobytes() + layer[rows].tobytes()) not in known:
            own = (
                layer[rows]
                if 2 * (layer[rows] != NO_LAYER).sum() > len(rows)
                else layers_by_repetition(name[rows])
            )
            turns, own_places = _turns(name[rows].tolist(), own.tolist())
            known[key], places = (turns, len(np.unique(own[own != NO_LAYER]))), own_places | places
        turn[rows], count = known[key]
        if count:
            counts.append(count)
    return turn, int(np.bincount(counts).argmax()) if counts else None, places


def _turns(names: list[int], layers: list[int]) -> tuple[Column, dict[tuple[int, int], float]]:
    turns, seen, lengths = [], dict[tuple[int, int], int](), dict[int, int]()
    positions: dict[tuple[int, int], list[int]] = {}
    for name, layer in zip(names, layers, strict=True):
        turn = seen[layer, name] = -1 if layer == NO_LAYER else seen.get((layer, name), -1) + 1
        turns.append(turn)
        lengths[layer] = lengths.get(layer, 0) + 1
        if layer != NO_LAYER:
            positions.setdefault((name, turn), []).append(lengths[layer])
    return np.array(turns), {key: sum(own) / len(own) for key, own in positions.items()}
