"""Databases with the tables' and views' names and columns of rocprofv3's, as far as we read them."""

import json
import sqlite3
from contextlib import closing

_WORK = "guid, pid, tid, stack_id, start, end"
_COLUMNS = {
    "regions": f"{_WORK}, category, name, extdata",
    "kernels": f"{_WORK}, name, agent_type_index, stream_id, queue_id,"
    " grid_x, grid_y, grid_z, workgroup_x, workgroup_y, workgroup_z",
    "memory_copies": f"{_WORK}, stream_id, queue_id, size,"
    " src_agent_type, src_agent_type_index, dst_agent_type, dst_agent_type_index",
    "rocpd_info_agent": "type, type_index, product_name",
    "rocpd_info_node": "hostname",
    "rocpd_info_process": "pid, environment",
}
_TABLES = {
    "regions": "rocpd_region",
    "kernels": "rocpd_kernel_dispatch",
    "memory_copies": "rocpd_memory_copy",
}


class Rocpd:
    """Times are in nanoseconds."""

    def __init__(self, pid=500, guid="0000a1b2", **environment):
        self.pid, self.guid, self.rows = pid, guid, {view: [] for view in _COLUMNS}
        self.rows["rocpd_info_agent"] += [("CPU", 0, "AMD EPYC"), ("GPU", 0, "AMD Instinct MI300X")]
        self.rows["rocpd_info_node"].append(("node",))
        self.rows["rocpd_info_process"].append((pid, json.dumps(environment)))

    def call(self, name, start, end, stack_id=0):
        self._add("regions", stack_id, start, end, "HIP_RUNTIME_API_EXT", name, "{}")

    def marker(self, text, start, end):
        message = json.dumps({"message": text})
        self._add("regions", 0, start, end, "MARKER_CORE_RANGE_API", "roctxThreadRangeA", message)

    def kernel(self, name, start, end, stack_id, stream=1):
        self._add("kernels", stack_id, start, end, name, 0, stream, 3, 1024, 1, 1, 256, 1, 1)

    def copy_to_gpu(self, size, start, end, stack_id):
        self._add("memory_copies", stack_id, start, end, 1, 0, size, "CPU", 0, "GPU", 0)

    def add_events(self, events):
        """Kineto's."""
        for one in events:
            start, end = (round(1000 * us) for us in (one["ts"], one["ts"] + one["dur"]))
            if one["cat"] == "user_annotation":
                self.marker(one["name"], start, end)
            elif one["cat"] == "kernel":
                self.kernel(one["name"], start, end, one["args"]["correlation"])
            else:
                self.call(one["name"].replace("cuda", "hip"), start, end, one["args"]["correlation"])
        return self

    def save(self, path, *others):
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as database, database:
            for view, columns in _COLUMNS.items():
                table = f"{_TABLES.get(view, view)}_{self.guid}"
                marks = ", ".join("?" for _ in columns.split(","))
                database.execute(f"create table {table} ({columns})")
                for one in (self, *others):
                    database.executemany(f"insert into {table} values ({marks})", one.rows[view])
                for name in {view, _TABLES.get(view, view)}:
                    database.execute(f"create view {name} as select * from {table}")
        return path

    def _add(self, view, stack_id, *values):
        self.rows[view].append((self.guid, self.pid, self.pid, stack_id, *values))
