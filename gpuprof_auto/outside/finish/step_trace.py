"""One process's step log in the trace model."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuprof_auto.outside.runs.step_log import StepLog
from gpuprof_auto.outside.traces.args import as_text, concatenate
from gpuprof_auto.outside.traces.columns import Codes, Column, map_rows
from gpuprof_auto.outside.traces.model import (
    ANNOTATION,
    INSTANT,
    SLICE,
    Events,
    EventsBuilder,
    Kind,
    Trace,
    args_table,
)
from gpuprof_auto.outside.traces.tracks import Caption, Track, Tracks
from gpuprof_auto.rundir.names import step_label
from gpuprof_auto.rundir.step_log import UNKNOWN_COUNT, UNKNOWN_NS
from gpuprof_auto.settings.windows import STAGES

_STEP, _SPAN, _PAUSE, _STACK, _DEVICE_STEP = range(5)
_KINDS = [
    Kind(SLICE, "step"),
    Kind(SLICE, ANNOTATION),
    Kind(SLICE, "pause"),
    Kind(INSTANT, "stack", (("s", "t"),)),
    Kind(SLICE, "device_step"),
]
_NO_ARGS, _OPEN = range(2)
_DEVICE_TID = 1_000_000


def as_trace(log: StepLog, pid: int) -> Trace:
    """What was still open is drawn up to the process's last record, and marked."""
    events, names, tracks = EventsBuilder(), Codes[str](), Tracks()
    spans = np.concatenate([log.spans, log.idle_spans])
    last_ns, threads = log.last_ns, Codes([log.header.main_thread])

    def track(title: str, order: int) -> int:
        tid = order + 1 or _DEVICE_TID
        tracks.threads[Track(pid, tid)] = Caption(title, order)
        return tracks[Track(pid, tid)]

    def thread_track(thread: int) -> int:
        return track(f"thread {threads[thread]}" if threads[thread] else "main thread", 2 + threads[thread])

    def add(records: Column, kind: int, **columns: Column | int) -> None:
        end_ns = np.where(records["end_ns"] == 0, last_ns, records["end_ns"])
        events.add(
            Events.of(records["start_ns"], duration_ns=end_ns - records["start_ns"], kind=kind, **columns)
        )

    def label(stage: int, *sizes: int) -> int:
        batch_size, tokens = (None if size == UNKNOWN_COUNT else size for size in sizes)
        return names[step_label(STAGES[stage], batch_size, tokens)]

    steps, stacks = log.steps, log.stacks
    labels = map_rows(label, steps["stage"].copy(), steps["batch_size"].copy(), steps["tokens"].copy())
    add(steps, _STEP, track=track("steps", 0), name=labels, args=2 + np.arange(len(steps)))
    on_device = log.of_steps("device_steps", steps)
    if len(timed_rows := np.flatnonzero(on_device["start_ns"])):
        start_ns, end_ns = (on_device[field][timed_rows] for field in ("device_start_ns", "device_end_ns"))
        # The two clocks are tied loosely.
        start_ns = np.maximum(start_ns, np.r_[0, end_ns[:-1]]).clip(max=end_ns)
        events.add(
            Events.of(
                start_ns,
                duration_ns=end_ns - start_ns,
                kind=_DEVICE_STEP,
                track=track("steps on the GPU", -1),
                name=labels[timed_rows],
                args=2 + timed_rows,
            )
        )
    for records, kind in ((spans, _SPAN), (log.pauses, _PAUSE)):
        on = map_rows(thread_track, records["thread"].copy()) if kind == _SPAN else track("pauses", 1)
        named = map_rows(lambda code: names[log.name(code)], records["name"].copy())
        add(records, kind, track=on, name=named, args=np.where(records["end_ns"] == 0, _OPEN, _NO_ARGS))
    stack_args = 2 + len(steps) + np.arange(len(stacks))
    events.add(
        Events.of(
            stacks["start_ns"], kind=_STACK, track=track("pauses", 1), name=names["overrun"], args=stack_args
        )
    )
    samples = [
        {"step": int(s["step"]), "stack": s["text"].decode(errors="replace").split("\n")} for s in stacks
    ]
    args = [
        args_table(["", '{"open":true}']),
        _step_args(steps, log.loads),
        args_table(list(map(json.dumps, samples))),
    ]
    return Trace(events.build(), Codes(_KINDS), names, tracks, pa.concat_arrays(args))


def _step_args(steps: Column, loads: Column) -> pa.Array:
    def known(key: str, unknown: int) -> pa.Array:
        values = steps[key].astype(np.int64)
        return _only(values != unknown, concatenate(f',"{key}":', as_text(values)))

    is_open, load = steps["end_ns"] == 0, np.searchsorted(loads["start_ns"], steps["start_ns"], "right")
    load_texts = [
        f',"waiting":{waiting}' + (f',"cache_use":{use:.4f}' if 0 <= use <= 1 else "")
        for waiting, use in loads[["waiting", "cache_use"]].tolist()
    ]
    return concatenate(
        '{"number":',
        as_text(steps["number"].copy()),
        args_table([f',"stage":"{stage}"' for stage in STAGES]).take(steps["stage"].copy()),
        *(known(key, UNKNOWN_COUNT) for key in ("batch_size", "tokens", "context")),
        _only(~is_open, known("cpu_ns", UNKNOWN_NS)),
        known("device_ns", UNKNOWN_NS),
        known("graph_replays", -1),
        args_table(["", *load_texts]).take(load),
        _only(steps["is_captured"] != 0, ',"captured":true'),
        _only(steps["follows_idle"] != 0, ',"follows_idle":true'),
        _only(is_open, ',"open":true'),
        "}",
    )


def _only(mask: Column, texts: pa.Array | str) -> pa.Array:
    given = pa.scalar(texts, pa.large_string()) if isinstance(texts, str) else texts
    return pc.if_else(pa.array(mask), given, pa.scalar("", pa.large_string()))
