"""One labelled group of processes per rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from gpuprof_auto.outside.traces.identity import TraceIdentity
from gpuprof_auto.outside.traces.model import GPU_WORK, Trace
from gpuprof_auto.outside.traces.tracks import FIRST_ADDED_PID, Caption, Id, Tracks


@dataclass
class _Group:
    identity: TraceIdentity
    role: str
    label: str
    times_ns: list[tuple[int, int]] = field(default_factory=list)
    pids: dict[Id, int] = field(default_factory=dict)
    names: dict[Id, str] = field(default_factory=dict)
    orders: dict[Id, tuple[bool, bool, int]] = field(default_factory=dict)


class RankGroups:
    """A rank's files share its processes, as long as they follow one another in time."""

    def __init__(self) -> None:
        self._groups: list[_Group] = []
        self._new_pids = count(FIRST_ADDED_PID)

    def add(self, trace: Trace, identity: TraceIdentity, shift_ns: int) -> Callable[[Id], Id]:
        """Returns the new pid of each of the trace's."""
        first_ns, last_ns = (time_ns + shift_ns for time_ns in trace.time_range_ns())
        role = _role(trace)
        label = f"{role}-{identity.label}" if role else identity.label
        same_rank = (g for g in self._groups if (g.label, g.identity.node) == (label, identity.node))
        group = next(
            (g for g in same_rank if all(last_ns <= a or b <= first_ns for a, b in g.times_ns)), None
        )
        if group is None:
            self._groups.append(group := _Group(identity, role, label))
        group.times_ns.append((first_ns, last_ns))
        gpu_tracks = np.flatnonzero(np.bincount(trace.events.track[trace.slices_of(*GPU_WORK)]))
        gpus = {trace.tracks.all[code].pid for code in gpu_tracks}
        for pid in dict.fromkeys(track.pid for track in trace.tracks.all):
            caption = trace.tracks.processes[pid]
            group.names[pid] = _name(pid, caption, pid in gpus, trace.is_raw)
            group.orders[pid] = (isinstance(pid, str), pid in gpus, caption.sort_index or 0)
        for pid in sorted(
            group.orders.keys() - group.pids.keys(), key=lambda pid: (group.orders[pid], str(pid))
        ):
            group.pids[pid] = next(self._new_pids)
        return group.pids.__getitem__

    def caption(self, tracks: Tracks) -> list[str]:
        """Name and sort the processes. Returns the ranks' labels, in order."""
        groups = sorted(self._groups, key=lambda group: (group.role, group.identity.order))
        has_nodes = len({group.identity.node_name for group in groups}) > 1
        labels = [g.label + (f" on {g.identity.node_name}" if has_nodes else "") for g in groups]
        for group, label in zip(groups, labels, strict=True):
            for pid in sorted(group.pids, key=group.orders.__getitem__):
                tracks.processes[group.pids[pid]] = Caption(
                    f"[{label}] {group.names[pid]}", len(tracks.processes)
                )
        return list(dict.fromkeys(labels))


def _role(trace: Trace) -> str:
    match trace.header:
        case {"gpuprof": {"rank": {"role": "prefill" | "decode" as role}}}:
            return str(role)
    return ""


def _name(pid: Id, caption: Caption, is_gpu: bool, is_raw: bool) -> str:
    if is_raw or isinstance(pid, str):
        return caption.name or str(pid) or "profiler"
    if is_gpu:  # Kineto names a GPU after the program, and labels it
        return caption.labels or (caption.name if "GPU" in (caption.name or "") else None) or f"GPU {pid}"
    return f"{caption.name or 'process'} {pid}"
