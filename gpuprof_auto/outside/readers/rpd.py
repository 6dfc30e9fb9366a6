"""AMD's rocmProfileData files, schemas 2 and 3."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers.builder import TraceBuilder
from gpuprof_auto.outside.readers.database import Database, StringTable
from gpuprof_auto.outside.traces import model
from gpuprof_auto.outside.traces.args import CORRELATION
from gpuprof_auto.outside.traces.columns import NOT_FOUND, Codes, Column, look_up, map_rows
from gpuprof_auto.outside.traces.model import Events, Kind, Trace, replays_graph

_NEWEST_SCHEMA = 3
_MARKER = "UserMarker"
_MARKER_DOMAINS = ("roctx", "nvtx", "torch")
_GRAPH = re.compile(r"graphExec ?= ?(\w+)")
_SIZES = ("gridX", "gridY", "gridZ", "workgroupX", "workgroupY", "workgroupZ")

_Details = tuple[tuple[str, Any], ...]


def read_rpd(database: Database) -> Trace:
    return _Reader(database).read()


class _Reader:
    """Calls come first in the trace, so a call's row, plus one, serves as its correlation id."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._builder = TraceBuilder(database.repairs)
        listed = database.all_rows("rocpd_metadata", "tag", "cast(value as integer)")
        self._metadata: dict[str, int] = {tag: value or 0 for tag, value in listed}
        if (schema := self._metadata.get("schema_version", 1)) > _NEWEST_SCHEMA:
            raise InputError(f"it has RPD schema {schema}, newer than {_NEWEST_SCHEMA}: upgrade gpuprof-auto")
        self._strings = StringTable(database, "rocpd_string", "string")
        has_labels_apart = schema == 3 or (schema != 2 and database.has("rocpd_ustring"))
        self._labels = StringTable(database, "rocpd_ustring", "string") if has_labels_apart else self._strings
        self._details = Codes[_Details]([()])

    def read(self) -> Trace:
        call_ids = self._add_calls("rocpd_api", model.RUNTIME)
        self._add_calls("rocpd_hsaApi", model.DRIVER)
        # Ids rise with row ids in the tracer's own files, but not in every copy of one.
        rows = None if (call_ids[1:] >= call_ids[:-1]).all() else np.argsort(call_ids)
        call_row = partial(look_up, call_ids if rows is None else call_ids[rows], values=rows)
        self._add_ops(call_row, self._read_details(call_row, len(call_ids)))
        self._add_monitors()
        return self._builder.finish()

    def _add_calls(self, table: str, category: str) -> Column:
        builder, ids = self._builder, bytearray()
        graphs = dict(
            self._database.all_rows("rocpd_graphLaunchapi", "api_ptr_id", "cast(graphExec as text)")
        )
        graph_ids, graph_names = np.array(sorted(graphs), np.int64), Codes([""])
        graph_codes = np.array([graph_names[graphs[id_] or ""] for id_ in graph_ids.tolist()], np.int64)

        def track(pid: int, tid: int) -> int:
            code = builder.host_track(pid, tid, self._on_node("process", pid, "pid_stride"), f"thread {tid}")
            return builder.tracks.beside(code, "HSA") if category == model.DRIVER else code

        def describe(
            name_code: int, label_code: int, is_instant: bool, graph_code: int, domain: int = 0
        ) -> Any:
            name, label = self._strings.texts[name_code], self._labels.texts[label_code]
            if name == _MARKER:
                return builder.describe(model.ANNOTATION, label or name, {}, is_instant)
            args: dict[str, Any] = {"desc": label} if label else {}
            if self._strings.texts[domain] in _MARKER_DOMAINS:
                return builder.describe(model.ANNOTATION, name, args, is_instant)
            if graph := graph_names.all[graph_code] or (replays_graph(name) and _first(_GRAPH, label)):
                args["graph"] = graph
            return builder.describe(category, name or "(unnamed)", args | {CORRELATION: 0})

        columns = ["id", "pid", "tid", "start", "end - start", "apiName_id", "args_id"]
        columns += filter(None, [self._database.column_or(table, "domain_id", "")])
        for id_, pid, tid, start, duration, name_id, label_id, *domain_id in self._database.integers(
            table, *columns
        ):
            kind, name, args = map_rows(
                describe,
                self._strings.codes(name_id),
                self._labels.codes(label_id),
                duration == 0,
                look_up(graph_ids, id_, graph_codes, default=0),
                *map(self._strings.codes, domain_id),
            )
            lost = np.isin(name, [builder.names.get(name, NOT_FOUND) for name in (_MARKER, "(unnamed)")])
            builder.repairs["calls and markers whose name the tracer had not yet written: {}"] += int(
                lost.sum()
            )
            link = len(builder.events) + 1 + np.arange(len(id_))
            builder.events.add(Events(kind, map_rows(track, pid, tid), name, start, duration, link, args))
            ids += id_.data
        return np.frombuffer(ids, np.int64)

    def _read_details(self, call_row: Callable[[Column], Column], calls: int) -> Column:
        """Codes of sizes, by call row. The extra last one, for NOT_FOUND, stays empty."""
        details = np.zeros(calls + 1, np.int32)

        def launch_sizes(*sizes: int) -> int:
            return self._details[("grid", sizes[:3]), ("block", sizes[3:])]

        for call_id, *sizes in self._database.integers("rocpd_kernelapi", "api_ptr_id", *_SIZES):
            details[call_row(call_id)] = map_rows(launch_sizes, *sizes)
        for call_id, size in self._database.integers("rocpd_copyapi", "api_ptr_id", "size"):
            details[call_row(call_id)] = map_rows(lambda size: self._details[(("bytes", size),)], size)
        details[NOT_FOUND] = 0
        return details

    def _add_ops(self, call_row: Callable[[Column], Column], details: Column) -> None:
        builder = self._builder
        linked_ops, linked_calls = self._read_links(call_row)

        def describe(
            gpu: int, queue: int, type_code: int, name_code: int, sizes: int, is_linked: bool
        ) -> Any:
            op_type, name = self._strings.texts[type_code], self._strings.texts[name_code]
            track = builder.device_track(self._on_node("GPU", gpu, "gpu_stride"), queue, f"queue {queue}")
            args = {"device": gpu, "stream": queue, "kind": op_type, **dict(self._details.all[sizes])}
            args |= {CORRELATION: 0} if is_linked else {}
            return track, *builder.describe(_op_category(op_type), name or op_type or "(unnamed)", args)

        columns = ("id", "gpuId", "queueId", "start", "end - start", "opType_id", "description_id")
        for id_, gpu, queue, start, duration, type_id, name_id in self._database.integers(
            "rocpd_op", *columns
        ):
            call = look_up(linked_ops, id_, linked_calls)
            texts = self._strings.codes(type_id), self._strings.codes(name_id)
            track, kind, name, args = map_rows(describe, gpu, queue, *texts, details[call], call != NOT_FOUND)
            link = np.where(call == NOT_FOUND, model.NO_LINK, call + 1)
            builder.events.add(Events(kind, track, name, start, duration, link, args))

    def _read_links(self, call_row: Callable[[Column], Column]) -> tuple[Column, Column]:
        """Op ids in order, and the row of each one's call."""
        op_ids, call_rows = bytearray(), bytearray()
        for op_id, call_id in self._database.integers("rocpd_api_ops", "op_id", "api_id"):
            op_ids += op_id.data
            call_rows += call_row(call_id).astype(np.int32).data
        order = np.argsort(np.frombuffer(op_ids, np.int64), kind="stable")
        return np.frombuffer(op_ids, np.int64)[order], np.frombuffer(call_rows, np.int32)[order]

    def _add_monitors(self) -> None:
        """They number the GPUs in another way than the ops do, so they get tracks of their own."""
        builder = self._builder
        samples: list[tuple[int, ...]] = []
        latest: dict[tuple[int, str], tuple[int, ...]] = {}
        times = ("ifnull(cast(start as integer), 0)", "ifnull(cast(end as integer), 0)")
        columns = (
            "deviceType",
            "ifnull(cast(deviceId as integer), 0)",
            "cast(monitorType as text)",
            *times,
            "value",
        )
        for device_type, device, name, start, end, text in self._database.all_rows("rocpd_monitor", *columns):
            if (value := _as_number(text)) is None or not name:
                builder.repairs["monitor samples that are not numbers left out: {}"] += 1
                continue
            track = builder.device_track(
                self._on_node(f"Monitor of {device_type}", device, "gpu_stride"), 0, None
            )
            sample = (start, max(end - start, 0), track, builder.names[name], builder.args({name: value}))
            samples.append(sample)
            latest[track, name] = max(latest.get((track, name), sample), sample)
        # A viewer draws a counter only as far as its last value.
        samples += [(start + duration, 0, *rest) for start, duration, *rest in latest.values() if duration]
        if samples:
            start, duration, track, name, args = np.array(sorted(samples), np.int64).T
            kind = builder.kinds[Kind(model.COUNTER, "monitor")]
            builder.events.add(
                Events.of(start, duration_ns=duration, kind=kind, track=track, name=name, args=args)
            )

    def _on_node(self, what: str, number: int, stride_tag: str) -> str:
        node, local = divmod(number, stride) if (stride := self._metadata.get(stride_tag)) else (0, number)
        return f"{what} {local} on node {node}" if node else f"{what} {local}"


def _op_category(op_type: str) -> str:
    """A kernel that a graph replays has the type Task."""
    for words, category in (
        ("copy|memcpy", model.GPU_COPY),
        ("fill|memset", model.GPU_FILL),
        ("barrier|marker|wait", model.GPU_WAIT),
    ):
        if re.search(words, op_type, re.IGNORECASE):
            return category
    return model.KERNEL


def _first(pattern: re.Pattern[str], text: str) -> str:
    return match[1] if (match := pattern.search(text)) else ""


def _as_number(text: Any) -> float | None:
    try:
        value = float(text)
    except (TypeError, ValueError):
        return None
    return (
        (int(value) if value.is_integer() and abs(value) < 2**53 else value) if math.isfinite(value) else None
    )
