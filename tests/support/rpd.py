"""Small RPD files, with the tracer's own table and column names."""

import sqlite3
from contextlib import closing

_CALL = "id integer primary key, pid integer, tid integer, start integer, end integer, apiName_id, args_id"


def create_tables(database, schema):
    database.executescript(f"""
        create table rocpd_metadata (id integer primary key, tag text, value text);
        create table rocpd_string (id integer primary key, string text);
        create table rocpd_api ({_CALL}{", domain_id" * (schema == 3)});
        create table rocpd_op (
            id integer primary key, gpuId integer, queueId integer, start integer, end integer,
            description_id integer, opType_id integer
        );
        create table rocpd_api_ops (id integer primary key, api_id integer, op_id integer);
        create table rocpd_monitor (
            id integer primary key, deviceType text, deviceId integer, monitorType text,
            start integer, end integer, value text
        );
        insert into rocpd_metadata (tag, value) values ('schema_version', '{schema}');
    """)
    if schema == 3:
        database.execute("create table rocpd_ustring (id integer primary key, string text)")


class Rpd:
    """Times are in nanoseconds."""

    def __init__(self, path, schema=2):
        self.path, self.schema = path, schema
        self.database = sqlite3.connect(path)
        create_tables(self.database, schema)

    def insert(self, table, **values):
        query = f"insert into rocpd_{table} ({', '.join(values)}) values ({', '.join('?' * len(values))})"
        return self.database.execute(query, list(values.values())).lastrowid

    def string(self, text):
        return self.insert("string", string=text)

    def call(self, name, start, end, args="", pid=100, tid=100, table="api", **more):
        if table == "hsaApi":
            self.database.execute(f"create table if not exists rocpd_hsaApi ({_CALL})")
        args_id = self.insert("ustring" if self.schema == 3 else "string", string=args)
        return self.insert(
            table,
            pid=pid,
            tid=tid,
            start=start,
            end=end,
            apiName_id=self.string(name),
            args_id=args_id,
            **more,
        )

    def marker(self, label, start, end, **where):
        return self.call("UserMarker", start, end, label, **where)

    def op(self, name, start, end, call=None, kind="KernelExecution", gpu=2, queue=0):
        names = {"description_id": self.string(name), "opType_id": self.string(kind)}
        op = self.insert("op", gpuId=gpu, queueId=queue, start=start, end=end, **names)
        if call:
            self.insert("api_ops", api_id=call, op_id=op)

    def launch(self, name, at, start, end, pid=100, **where):
        call = self.call("hipLaunchKernel", at, at + 100, pid=pid, tid=pid)
        self.op(name, start, end, call, **where)
        return call

    def monitor(self, gauge, value, start, end):
        self.insert(
            "monitor", deviceType="gpu", deviceId=0, monitorType=gauge, start=start, end=end, value=value
        )

    def save(self):
        with closing(self.database):
            self.database.commit()
        return self.path
