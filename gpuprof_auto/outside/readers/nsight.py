"""The SQLite export of NVIDIA Nsight Systems. Any of its tables may be absent."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuprof_auto.outside.readers.builder import TraceBuilder
from gpuprof_auto.outside.readers.database import Database, StringTable
from gpuprof_auto.outside.traces import model
from gpuprof_auto.outside.traces.args import CORRELATION
from gpuprof_auto.outside.traces.columns import Codes, Column, map_rows
from gpuprof_auto.outside.traces.model import Events, Trace

_CUPTI = "CUPTI_ACTIVITY_KIND_"
_NVTX_MARKS, _NVTX_RANGES, _NVTX_DOMAIN = (34, 69), (59, 60, 70, 71), 75
_NVTX_PAYLOADS = ("int64Value", "uint64Value", "doubleValue", "int32Value", "uint32Value", "floatValue")
_COPY_KINDS = (
    "",
    "HtoD",
    "DtoH",
    "HtoA",
    "AtoH",
    "AtoA",
    "AtoD",
    "DtoA",
    "DtoD",
    "HtoH",
    "PtoP",
    "HtoD",
    "DtoH",
    "DtoD",
)
_DRIVER_CALL = 1
_NEVER_ENDED = -(2**62)

_Work = tuple[str, str, dict[str, Any]]  # category, name and arguments


def read_nsight(database: Database) -> Trace:
    return _Reader(database).read()


class _Reader:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._builder = TraceBuilder(database.repairs)
        self._strings = StringTable(database, "StringIds", "value")
        self._process_names = {
            _pid(id_ or 0): name for id_, name in database.all_rows("PROCESSES", "globalPid", "name")
        }
        self._thread_names = dict(database.all_rows("ThreadNames", "globalTid", "nameId"))
        self._processes = Codes[int]()

    def read(self) -> Trace:
        self._add_calls()
        self._add_nvtx()
        sizes = ("gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ")
        self._add_gpu_work("KERNEL", self._kernel, "demangledName", "shortName", "registersPerThread", *sizes)
        self._add_gpu_work("MEMCPY", _copy, "copyKind", "bytes")
        self._add_gpu_work("MEMSET", lambda size: (model.GPU_FILL, "Memset", {"bytes": size}), "bytes")
        # Without --cuda-graph-trace=node, a whole graph is one piece of work.
        self._add_gpu_work("GRAPH_TRACE", lambda graph: (model.KERNEL, f"CUDA graph {graph}", {}), "graphId")
        started = self._database.all_rows("TARGET_INFO_SESSION_START_TIME", "cast(utcEpochNs as integer)")
        gpus = self._database.all_rows("TARGET_INFO_GPU", "id", "cast(name as text)")
        header = {"deviceProperties": [{"id": id_, "name": name} for id_, name in gpus]} if gpus else {}
        trace = self._builder.finish((started[0][0] or 0) if started else 0, header)
        if (unfinished := trace.events.duration_ns == _NEVER_ENDED).any():
            last_ns = max(trace.time_range_ns()[1], trace.events.start_ns.max())
            trace.events.duration_ns[unfinished] = last_ns - trace.events.start_ns[unfinished]
            trace.repairs["slices that never ended drawn to the end of the trace: {}"] = int(unfinished.sum())
        return trace

    def _add_calls(self) -> None:
        def describe(name_code: int, event_class: int) -> Any:
            name = re.sub(r"_v\d{4,}$", "", self._strings.texts[name_code])
            category = model.DRIVER if event_class == _DRIVER_CALL else model.RUNTIME
            return self._builder.describe(category, name, {CORRELATION: 0})

        table = f"{_CUPTI}RUNTIME"
        columns = ("start", "end - start", "globalTid", "correlationId", "nameId")
        batches = self._database.integers(table, *columns, self._database.column_or(table, "eventClass"))
        for start, duration, thread, correlation, name_id, event_class in batches:
            kind, name, args = map_rows(describe, self._strings.codes(name_id), event_class)
            track, link = map_rows(self._host_track, thread), self._links(thread, correlation)
            self._builder.events.add(Events(kind, track, name, start, duration, link, args))

    def _add_nvtx(self) -> None:
        table = "NVTX_EVENTS"
        optional = partial(self._database.column_or, table, default="null")
        label = ("cast(text as text)", optional("textId"))
        named = self._database.all_rows(
            table, optional("domainId"), *label, where=f"eventType = {_NVTX_DOMAIN}"
        )
        domains = {domain: text or self._strings.text(text_id) for domain, text, text_id in named}
        payload = f"coalesce({', '.join(map(optional, _NVTX_PAYLOADS))})"
        columns = [
            "start",
            f"ifnull(end - start, {_NEVER_ENDED})",
            "ifnull(globalTid, 0)",
            f"ifnull({label[1]}, 0)",
        ]
        columns += ["eventType", label[0], optional("domainId"), payload]
        for rows in self._database.rows(table, *columns, where=f"eventType in {_NVTX_MARKS + _NVTX_RANGES}"):
            start, duration, thread, text_id = np.array([row[:4] for row in rows], np.int64).T
            described = []
            for (*_, event_type, text, domain, value), code in zip(
                rows, self._strings.codes(text_id), strict=True
            ):
                args = {
                    k: v for k, v in (("domain", domains.get(domain)), ("payload", value)) if v is not None
                }
                name = text or self._strings.texts[code]
                described.append(
                    self._builder.describe(model.ANNOTATION, name, args, event_type in _NVTX_MARKS)
                )
            kind, name_codes, args_codes = np.array(described).T
            duration[self._builder.kinds.where(lambda kind: kind.phase == model.INSTANT)[kind]] = 0
            track = map_rows(self._host_track, thread)
            self._builder.events.add(
                Events.of(
                    start, duration_ns=duration, kind=kind, track=track, name=name_codes, args=args_codes
                )
            )

    def _add_gpu_work(self, table: str, describe_work: Callable[..., _Work], *details: str) -> None:
        def describe(process: int, device: int, stream: int, *values: int) -> Any:
            # Two processes on one GPU number their streams alike.
            gpu = f"GPU {device} of process {_pid(process)}"
            track = self._builder.device_track(gpu, stream, f"stream {stream}")
            category, name, args = describe_work(*values)
            args = {"device": device, "stream": stream, **args, CORRELATION: 0}
            return track, *self._builder.describe(category, name, args)

        table = _CUPTI + table
        columns = ("correlationId", "globalPid", "deviceId", "streamId", *details)
        present = (self._database.column_or(table, column) for column in columns)
        for start, duration, correlation, *rest in self._database.integers(
            table, "start", "end - start", *present
        ):
            track, kind, name, args = map_rows(describe, *rest)
            self._builder.events.add(
                Events(kind, track, name, start, duration, self._links(rest[0], correlation), args)
            )

    def _kernel(self, name_id: int, short_name_id: int, registers: int, *sizes: int) -> _Work:
        name = self._strings.text(name_id) or self._strings.text(short_name_id)
        return model.KERNEL, name, {"grid": sizes[:3], "block": sizes[3:], "registers per thread": registers}

    def _host_track(self, global_tid: int) -> int:
        pid, tid = _pid(global_tid), global_tid & 0xFFFFFF
        process = f"{self._process_names.get(pid) or 'process'} {pid}"
        name = self._strings.text(self._thread_names[global_tid]) if global_tid in self._thread_names else ""
        return self._builder.host_track(
            pid, tid, process, f"thread {tid} ({name})" if name else f"thread {tid}"
        )

    def _links(self, global_ids: Column, correlation: Column) -> Column:
        """Every process counts its correlation ids from 1."""
        process = map_rows(lambda global_id: self._processes[_pid(global_id)], global_ids)
        return np.where(correlation > 0, (process << 32) + correlation, model.NO_LINK)


def _pid(global_id: int) -> int:
    return global_id >> 24 & 0xFFFFFF


def _copy(kind: int, size: int) -> _Work:
    direction = _COPY_KINDS[kind] if 0 <= kind < len(_COPY_KINDS) else ""
    return model.GPU_COPY, f"Memcpy {direction}".strip(), {"bytes": size}
