"""Putting the traces of several nodes on one clock.

A collective ends at nearly the same moment on all its ranks, however far apart they enter it.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuprof_auto.outside.traces.collectives import find_collectives
from gpuprof_auto.outside.traces.columns import Column, groups, rows_where
from gpuprof_auto.outside.traces.identity import TraceIdentity
from gpuprof_auto.outside.traces.model import Trace

_FEWEST_MATCHES = 3
_MOST_MATCHES = 2000
_LARGEST_SLIP = 256  # in collectives, between captures that did not begin together
_WIDEST_SPREAD_NS = 2_000_000
_SAME_HOST_NS = 1_000_000
_DAY_NS = 86_400 * 10**9
_REACH_NS = 20 * _DAY_NS  # either side of the first trace; viewers lose nanoseconds after 50 days

_Ends = dict[str, Column]  # the end times of each kind of collective
_Node = tuple[str | None, Path]


class Offset(NamedTuple):
    ns: int  # to add
    spread_ns: int
    matches: int


class Clocks:
    """Sees one trace at a time. If a later one shows that earlier ones were misplaced, `is_stale` is set."""

    def __init__(self, identities: list[TraceIdentity]) -> None:
        self._identities = [
            identity for identity in identities if identity.is_rank
        ]  # as far as their names tell
        self.base_ns: int | None = None
        self.is_stale = False
        self._first: TraceIdentity | None = None
        self._clock_origins: list[
            tuple[int, TraceIdentity]
        ] = []  # the first trace on each clock, of those days apart
        self._nodes: dict[_Node, TraceIdentity] = {}
        self._offsets: dict[_Node, Offset] = {}
        self._references: dict[tuple[Any, ...], tuple[TraceIdentity, _Ends]] = {}

    def shift_ns(self, trace: Trace, identity: TraceIdentity) -> int:
        """What to add to the trace's times."""
        zero_ns = trace.base_ns + self._offset_ns(trace, identity)
        start_ns = zero_ns + trace.time_range_ns()[0]
        if self.base_ns is None:
            self.base_ns = start_ns // _DAY_NS * _DAY_NS - _REACH_NS
            self._clock_origins.append((start_ns, identity))
        era_ns = next(
            (era_ns for era_ns, _ in self._clock_origins if abs(start_ns - era_ns) <= _REACH_NS), None
        )
        if era_ns is None:
            self._clock_origins.append((era_ns := start_ns, identity))
        return zero_ns - (era_ns - self._clock_origins[0][0]) - self.base_ns

    def notes(self) -> list[str]:
        assert self._first is not None
        names = [identity.node_name for identity in self._nodes.values()]
        notes = [
            f"{identity.path} is {abs(start_ns - self._clock_origins[0][0]) // _DAY_NS:,} days from the"
            " first trace, so it and any on its clock are drawn as if they began together"
            for start_ns, identity in self._clock_origins[1:]
        ]
        for node, identity in list(self._nodes.items())[1:]:
            name = identity.node_name if names.count(identity.node_name) == 1 else str(identity.path.parent)
            offset = self._offsets.get(node)
            if offset is None and (identity.host is None or identity.host != self._first.host):
                notes.append(
                    f"the clock of {name} is left as it is: it has no collectives that match another node's"
                )
            elif offset is not None:
                verdict = f"shifted by {offset.ns / 1e6:+.3f} ms to match" if offset.ns else "agrees with"
                notes.append(
                    f"the clock of {name} {verdict} that of {self._first.node_name}"
                    f" ({offset.matches} collectives, spread {offset.spread_ns / 1e6:.3f} ms)"
                )
        return notes

    def offsets_ns(self) -> dict[str, int]:
        return {self._nodes[node].node_name: offset.ns for node, offset in self._offsets.items()}

    def _offset_ns(self, trace: Trace, identity: TraceIdentity) -> int:
        self._first = self._first or identity
        was_placed = identity.node in self._nodes
        self._nodes.setdefault(identity.node, identity)
        group = (
            identity.capture,
            identity.axes.get("PP"),
            identity.world_size,
        )  # a stage has its own collectives
        is_known = identity.node == self._first.node or identity.node in self._offsets
        if not is_known and group in self._references:
            peer, ends = self._references[group]
            offset = (
                estimate_offset(ends, _collective_ends(trace, 0)) if self._are_peers(peer, identity) else None
            )
            if offset is not None:
                is_one_host = identity.host is not None and identity.host == self._first.host
                is_noise = abs(offset.ns) <= (_SAME_HOST_NS if is_one_host else 2 * offset.spread_ns)
                self._offsets[identity.node] = offset._replace(ns=0) if is_noise else offset
                self.is_stale |= was_placed and not is_noise
                is_known = True
        offset_ns = self._offsets[identity.node].ns if identity.node in self._offsets else 0
        if is_known and group not in self._references and (ends := _collective_ends(trace, offset_ns)):
            self._references[group] = identity, ends
        return offset_ns

    def _are_peers(self, one: TraceIdentity, other: TraceIdentity) -> bool:
        """Whether they are two ranks of one world. Steps are so regular that any two would seem to match."""
        alike = [identity for identity in self._identities if identity.capture == one.capture]
        # A rank that comes twice means several servers, or captures that their names do not tell apart.
        if len({identity.label for identity in alike}) < len(alike) or not (one.is_rank and other.is_rank):
            return False
        if one.axes.get("DP") != other.axes.get("DP"):  # only attention and experts are shared by replicas
            return "EP" in one.axes or len({identity.axes.get("TP") for identity in alike}) == len(alike)
        return one.label != other.label


def _collective_ends(trace: Trace, offset_ns: int) -> _Ends:
    rows = rows_where(find_collectives(trace))
    return {
        trace.names.all[name]: np.sort(trace.events[alike].end_ns)[:_MOST_MATCHES]
        + (trace.base_ns + offset_ns)
        for name, alike in groups(trace.events.name[rows], rows)
    }


def estimate_offset(reference: _Ends, other: _Ends) -> Offset | None:
    """The median difference between matching ends, if the differences agree."""
    differences = [
        _best_differences(reference[name], other[name]) for name in reference.keys() & other.keys()
    ]
    if sum(map(len, differences)) < _FEWEST_MATCHES:
        return None
    offset_ns, spread_ns = _median_and_spread(np.concatenate(differences))
    return (
        Offset(offset_ns, spread_ns, sum(map(len, differences))) if spread_ns <= _WIDEST_SPREAD_NS else None
    )


def best_index_shift(reference: Column, other: Column) -> int:
    """Which of the reference's ends goes with the other's first: 0, unless another fits far better."""
    reference, other = reference[:_MOST_MATCHES], other[:_MOST_MATCHES]
    fewest = max(min(len(reference), len(other)) // 2, 2 * _FEWEST_MATCHES)
    slips = range(max(fewest - len(other), -_LARGEST_SLIP), min(len(reference) - fewest, _LARGEST_SLIP) + 1)
    spreads = {slip: _median_and_spread(_differences(reference, other, slip))[1] for slip in {0, *slips}}
    best = min(spreads, key=lambda slip: (spreads[slip], abs(slip)))
    return best if 2 * spreads[best] < spreads[0] else 0


def _best_differences(reference: Column, other: Column) -> Column:
    return _differences(reference, other, best_index_shift(reference, other))


def _differences(reference: Column, other: Column, slip: int) -> Column:
    ours, theirs = reference[max(slip, 0) :], other[max(-slip, 0) :]
    return np.asarray(ours[: len(theirs)] - theirs[: len(ours)])


def _median_and_spread(values: Column) -> tuple[int, int]:
    median = int(values[0]) + round(np.median(values - values[0]))  # the values may be too large for floats
    return median, round(np.median(abs(values - median)))
