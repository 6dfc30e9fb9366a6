"""A scheduler's requests and load, added to the trace of its step log."""

import json

import numpy as np
import pyarrow as pa

from gpuprof_auto.outside.requests.lives import FINISHES, NEVER, ProcessRequestEvents, ids_by_key, join_events
from gpuprof_auto.outside.runs.step_log import StepLog
from gpuprof_auto.outside.traces import model
from gpuprof_auto.outside.traces.columns import Column
from gpuprof_auto.outside.traces.tracks import Track
from gpuprof_auto.rundir.requests import QUEUED

_MOST_REQUESTS = 20_000  # the latest; a viewer gives each that overlaps others a row


def add_requests(trace: model.Trace, log: StepLog, pid: int) -> model.Trace:
    if not (log.request_events["event"] == QUEUED).any():
        return trace
    lives, preemptions = join_events([ProcessRequestEvents(log.request_events, 0)], log.last_ns)
    rows = np.sort(np.argsort(lives.queued_ns)[-_MOST_REQUESTS:])
    events, texts = model.EventsBuilder(), list[str]()
    events.add(trace.events)
    track = trace.tracks[Track(pid, 1)]

    def add(phase: str, name: str, time_ns: Column, **columns: Column) -> None:
        kind = trace.kinds[model.Kind(phase, "request")]
        events.add(model.Events.of(time_ns, kind=kind, track=track, name=trace.names[name], **columns))

    def with_args(values: list[dict[str, object]]) -> Column:
        texts.extend(map(json.dumps, values))
        return len(trace.args) + np.arange(len(texts) - len(values), len(texts))

    own, ids = lives[rows], ids_by_key(log.records["request_ids"], lives.key[rows])
    columns = own.key, own.finish, own.prompt_tokens, own.cached_tokens, own.output_tokens
    names = ("prompt_tokens", "cached_tokens", "output_tokens")
    args = with_args(
        [
            {"id": ids.get(key), "finish": FINISHES[finish]}
            | {name: n for name, n in zip(names, counts, strict=True) if n >= 0}
            for key, finish, *counts in zip(*(column.tolist() for column in columns), strict=True)
        ]
    )
    # A nanosecond apart, so that they nest in whatever order they are read.
    add("b", "requests", own.queued_ns - 1, link=rows, args=args)
    add("e", "requests", own.left_ns + 1, link=rows)
    edges_ns = own.queued_ns, own.scheduled_ns, own.first_token_ns, own.left_ns
    for name, start_ns, end_ns in zip(("queued", "prefill", "decode"), edges_ns, edges_ns[1:], strict=False):
        lasts = end_ns - start_ns > 1
        add("b", name, start_ns[lasts], link=rows[lasts])
        add("e", name, end_ns[lasts] - 1, link=rows[lasts])
    for name, time_ns in (("preempted", preemptions.start_ns), ("resumed", preemptions.resumed_ns)):
        is_drawn = np.isin(preemptions.request, rows) & (time_ns != NEVER)
        add("n", name, time_ns[is_drawn], link=preemptions.request[is_drawn])
    loads = log.loads[log.loads["start_ns"] >= own.queued_ns.min(initial=NEVER)]
    counts = with_args([{"running": r, "waiting": w} for r, w in loads[["running", "waiting"]].tolist()])
    add(model.COUNTER, "requests", loads["start_ns"], args=counts)
    loads = loads[loads["cache_use"] >= 0]
    add(
        model.COUNTER,
        "KV cache",
        loads["start_ns"],
        args=with_args([{"use": round(u, 4)} for u in loads["cache_use"].tolist()]),
    )
    trace.events, trace.args = events.build(), pa.concat_arrays([trace.args, model.args_table(texts)])
    return trace
