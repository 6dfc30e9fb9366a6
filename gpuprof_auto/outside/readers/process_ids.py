"""Ids in a JSON trace of several processes. Each counts its own from 1, and merging tools keep them."""

import numpy as np

from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, groups, rows_where
from gpuprof_auto.outside.traces.identity import label_of_process
from gpuprof_auto.outside.traces.model import DRIVER, GPU_WORK, NO_LINK, RUNTIME, Trace
from gpuprof_auto.outside.traces.tracks import Id

_LEAST_AGREEING = 0.9


def separate_links(trace: Trace) -> None:
    """Afterwards no link joins two processes."""
    pids, events = Codes[Id](), trace.events
    pid_of_track = np.array([pids[track.pid] for track in trace.tracks.all], np.int64)
    calls = rows_where(trace.slices_of(RUNTIME, DRIVER) & (events.link != NO_LINK))
    host = pid_of_track[events.track[calls]]
    if not len(calls) or (host == host[0]).all():
        return
    distinct = len(np.unique(events.link[calls]))
    if distinct == len(np.unique(events.link[calls] * len(pids) + host)):
        return
    labels = Codes[str]()
    owner = np.array([labels[label_of_process(trace.tracks, pid)] for pid in pids.all])
    if len(np.unique(owner[host])) < len(np.unique(host)):
        owner = _owners_by_place(trace, pid_of_track, calls)
    owner = owner[pid_of_track][events.track]
    has_link = events.link != NO_LINK
    if lost := int(np.count_nonzero(has_link & (owner == NOT_FOUND))):
        trace.repairs["GPU events whose process cannot be told, and so have no launch: {}"] = lost
    events.link = np.where(
        has_link & (owner != NOT_FOUND), events.link + owner * (events.link.max() + 1), NO_LINK
    )


def _owners_by_place(trace: Trace, pid_of_track: Column, calls: Column) -> Column:
    """By pid. Traces that were joined end to end keep each kernel nearest to its own launch in the file."""
    events, owner = trace.events, np.arange(pid_of_track.max() + 1)
    work = rows_where(trace.slices_of(*GPU_WORK) & (events.link != NO_LINK))
    dense = np.unique(events.link[np.r_[calls, work]], return_inverse=True)[1]
    key = dense * len(events) + np.r_[calls, work]
    call_keys, work_keys = np.sort(key[: len(calls)]), key[len(calls) :]
    after = np.searchsorted(call_keys, work_keys)
    near = call_keys[np.array([after - 1, after]).clip(0, len(calls) - 1)]
    distance = np.where(near // len(events) == work_keys // len(events), abs(near - work_keys), len(events))
    nearest = near[distance.argmin(axis=0), np.arange(len(work))] % len(events)
    is_linked = distance.min(axis=0) < len(events)
    votes = pid_of_track[events.track[nearest]][is_linked]
    for gpu, own in groups(pid_of_track[events.track[work]][is_linked], votes):
        counts = np.bincount(own)
        owner[gpu] = counts.argmax() if counts.max() >= _LEAST_AGREEING * len(own) else NOT_FOUND
    return owner
