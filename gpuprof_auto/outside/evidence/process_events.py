"""Splitting a trace by process. An RPD or Nsight file holds all the ranks of its host."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, groups, rows_where
from gpuprof_auto.outside.traces.launches import find_launches
from gpuprof_auto.outside.traces.model import ANNOTATION, GPU_WORK, Trace
from gpuprof_auto.outside.traces.tracks import Id

_STEP = re.compile(r"step\[|execute_\w*(context|new)_|ProfilerStep#")


class ProcessEvents(NamedTuple):
    pid: Id | None  # None in a trace of one process
    on_host: Column  # a mask of events
    work: Column  # rows of GPU work
    call: Column  # the row that launched each, or NOT_FOUND


def split_by_process(trace: Trace) -> Iterator[ProcessEvents]:
    """Those that used a GPU or ran a step."""
    work, call = find_launches(trace)
    is_work = trace.slices_of(*GPU_WORK)[work]
    work, call = work[is_work], call[is_work]
    pids = Codes[Id]()
    process = np.array([pids[track.pid] for track in trace.tracks.all], np.int32)[trace.events.track]
    owner = np.where(call == NOT_FOUND, NOT_FOUND, process[call])
    stepping = process[trace.slices_named(_STEP.match, ANNOTATION)]
    workers = np.union1d(owner[owner != NOT_FOUND], stepping).tolist()
    if not workers:  # only the GPUs were traced, so each stands for its process
        owner = process[work]
        workers = np.unique(owner).tolist()
    if len(workers) < 2:
        yield ProcessEvents(None, np.ones(len(process), bool), work, call)
        return
    for _, rows in groups(process[work], np.arange(len(work))):  # work without a launch goes with its GPU
        is_owned = owner[rows] != NOT_FOUND
        if is_owned.any():
            owner[rows[~is_owned]] = np.bincount(owner[rows[is_owned]]).argmax()
    for code in sorted(workers, key=lambda code: str(pids.all[code]).zfill(20)):
        rows = rows_where(owner == code)
        yield ProcessEvents(pids.all[code], process == code, work[rows], call[rows])
