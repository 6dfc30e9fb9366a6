"""rocprofv3's rocpd databases. Only their views are read, since the tables differ from version to version."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.readers.builder import TraceBuilder
from gpuprof_auto.outside.readers.database import Database
from gpuprof_auto.outside.traces import model
from gpuprof_auto.outside.traces.args import CORRELATION
from gpuprof_auto.outside.traces.columns import Codes
from gpuprof_auto.outside.traces.model import Events, Trace

_TIMES = ("ifnull(cast(start as integer), 0)", "ifnull(cast(end - start as integer), 0)")
_OWNER = ("guid", "ifnull(cast(pid as integer), 0)", "ifnull(cast(stack_id as integer), 0)")
_IS_MARKER = "(category like 'MARKER%' or category like 'ROCTX%')"
_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))


def read_rocpd(database: Database) -> Trace:
    if "kernels" not in database.names:
        raise InputError("it is a rocpd database without its views: let rocprofv3 finish writing it")
    return _Reader(database).read()


def _from_json(column: str, key: str) -> str:
    return f"case when json_valid({column}) then json_extract({column}, '$.{key}') end"


class _Reader:
    def __init__(self, database: Database) -> None:
        self._database, self._builder = database, TraceBuilder(database.repairs)
        self._processes = Codes[tuple[str, int]]()
        self._pids: dict[tuple[str, int], int] = {}

    def read(self) -> Trace:
        builder = self._builder
        regions = "regions_and_samples" if "regions_and_samples" in self._database.names else "regions"
        message = _from_json("extdata", "message")
        text = f"cast(ifnull(case when {_IS_MARKER} then {message} end, name) as text)"
        for rows in self._rows(regions, "ifnull(cast(tid as integer), 0)", "category", _IS_MARKER, text):
            self._add(rows, self._region)
        sizes = [f"ifnull({size}_{axis}, 1)" for size in ("grid", "workgroup") for axis in "xyz"]
        for rows in self._rows("kernels", "agent_type_index", "stream_id", "queue_id", "name", *sizes):
            self._add(rows, self._kernel)
        ends = [f"{end}_agent_{what}" for end in ("src", "dst") for what in ("type", "type_index")]
        for rows in self._rows("memory_copies", "stream_id", "queue_id", "size", *ends):
            self._add(rows, self._copy)
        return builder.finish(header=self._header())

    def _rows(self, view: str, *columns: str) -> Iterator[list[tuple[Any, ...]]]:
        return self._database.view_rows(view, *_TIMES, *_OWNER, *columns)

    def _add(self, rows: list[tuple[Any, ...]], describe: Any) -> None:
        """A launch and its work share a stack id, which each process counts from 1."""
        described: dict[tuple[Any, ...], tuple[int, ...]] = {}
        columns = []
        for start, duration, guid, pid, stack_id, *details in rows:
            if (key := (guid, pid, duration == 0, *details)) not in described:
                described[key] = self._processes[guid, pid] << 40, *describe(self._pid(guid, pid), *key[2:])
            base, track, kind, name, args = described[key]
            columns.append((kind, track, name, start, duration, base + stack_id if stack_id else -1, args))
        events = Events(*np.array(columns, np.int64).T)
        is_marker = self._builder.kinds.where(lambda kind: kind.category == model.ANNOTATION)[events.kind]
        events.link[is_marker] = model.NO_LINK
        self._builder.events.add(events)

    def _pid(self, guid: str, pid: int) -> int:
        """Databases that were merged may come from containers with the same pids."""
        if (guid, pid) not in self._pids:
            self._pids[guid, pid] = max(self._pids.values()) + 1 if pid in self._pids.values() else pid
        return self._pids[guid, pid]

    def _region(self, pid: int, is_instant: bool, tid: int, domain: Any, is_marker: int, name: Any) -> Any:
        builder = self._builder
        track, name = builder.host_track(pid, tid, f"process {pid}", f"thread {tid}"), name or "(unnamed)"
        if is_marker:
            return track, *builder.describe(model.ANNOTATION, name, {}, is_instant)
        category = model.RUNTIME if str(domain).startswith("HIP") else model.DRIVER
        return track, *builder.describe(category, name, {CORRELATION: 0})

    def _kernel(self, pid: int, _: bool, gpu: Any, stream: Any, queue: Any, name: Any, *sizes: int) -> Any:
        name, block = str(name or "(unnamed)").removesuffix(".kd"), sizes[3:]
        grid = [items // max(threads, 1) for items, threads in zip(sizes, block, strict=False)]
        category = model.KERNEL
        if name.startswith(("__amd_rocclr_copy", "__amd_rocclr_fill")):
            category = model.GPU_COPY if "rocclr_copy" in name else model.GPU_FILL
        return self._work(pid, gpu, stream, queue, category, name, {"grid": grid, "block": block})

    def _copy(self, pid: int, _: bool, stream: Any, queue: Any, size: Any, *ends: Any) -> Any:
        source, source_index, target, target_index = ends
        name = f"Memcpy {'to'.join('D' if kind == 'GPU' else 'H' for kind in (source, target))}"
        gpu = source_index if source == "GPU" else target_index
        return self._work(pid, gpu, stream, queue, model.GPU_COPY, name, {"bytes": size})

    def _work(
        self, pid: int, gpu: Any, stream: Any, queue: Any, category: str, name: str, args: dict[str, Any]
    ) -> Any:
        """Without HIP tracing, and in graphs, all work has stream 0; the queue then tells it apart."""
        tid, label = (
            (int(stream), f"stream {stream}") if stream else (1000 + int(queue or 0), f"queue {queue}")
        )
        track = self._builder.device_track(f"GPU {gpu} of process {pid}", tid, label)
        args = {"device": gpu, "stream": stream, **args, CORRELATION: 0}
        return track, *self._builder.describe(category, name, args)

    def _header(self) -> dict[str, Any]:
        def distinct(view: str, *columns: str) -> list[tuple[Any, ...]]:
            return list({row: None for rows in self._database.view_rows(view, *columns) for row in rows})

        gpus = distinct("rocpd_info_agent", "type", "type_index", "product_name")
        header: dict[str, Any] = {
            "deviceProperties": [{"id": index, "name": name} for kind, index, name in gpus if kind == "GPU"]
        }
        if len(hosts := distinct("rocpd_info_node", "hostname")) == 1:
            header["host_name"] = hosts[0][0]
        if len(self._processes) == 1:
            for variables in _RANK_VARIABLES:
                values = (f"cast({_from_json('environment', name)} as integer)" for name in variables)
                for rank, world_size in distinct("rocpd_info_process", *values):
                    if rank is not None and world_size:
                        header.setdefault("distributedInfo", {"rank": rank, "world_size": world_size})
        return header
