"""What the public exports lack. Tables and columns are named as in them."""

import sqlite3
from contextlib import closing

from tests.support.traces import converted

PROCESS = (1 << 48) + (77 << 24)
THREAD = PROCESS + 78


def test_nvtx_of_every_kind_and_whole_graphs(tmp_path, caplog):
    with closing(sqlite3.connect(tmp_path / "report.sqlite")) as database:
        database.executescript(f"""
            create table StringIds (id integer primary key, value);
            insert into StringIds values (0, 'registered'), (1, 'cudaGraphLaunch_v10000');
            create table TARGET_INFO_SESSION_START_TIME (utcEpochNs);
            insert into TARGET_INFO_SESSION_START_TIME values (1000000);
            create table NVTX_EVENTS (start, end, eventType, text, globalTid, textId, domainId, int64Value);
            insert into NVTX_EVENTS values
                (0, null, 75, 'NCCL', {THREAD}, null, 1, null),
                (100, 900, 59, null, {THREAD}, 0, 1, 42),
                (200, null, 34, 'mark', {THREAD}, null, 0, null),
                (1000, null, 60, 'never ended', {THREAD}, null, 0, null);
            create table CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
            insert into CUPTI_ACTIVITY_KIND_RUNTIME values (300, 400, {THREAD}, 5, 1);
            create table CUPTI_ACTIVITY_KIND_GRAPH_TRACE (
                start, end, deviceId, streamId, correlationId, globalPid, graphId
            );
            insert into CUPTI_ACTIVITY_KIND_GRAPH_TRACE values (500, 2000, 0, 7, 5, {PROCESS}, 3);
        """)
    output = converted(tmp_path / "report.sqlite")
    host = output.of("X", "user_annotation", "cuda_runtime")
    assert [(e["name"], e["start"], e["end"], e["pid"], e["tid"]) for e in host] == [
        ("registered", 1_000_100, 1_000_900, 77, 78),
        ("cudaGraphLaunch", 1_000_300, 1_000_400, 77, 78),
        ("never ended", 1_001_000, 1_002_000, 77, 78),
    ]
    assert host[0]["args"] == {"domain": "NCCL", "payload": 42}
    assert [mark["name"] for mark in output.of("i")] == ["mark"]
    assert output.slices("kernel") == [("CUDA graph 3", 1_000_500, 1_002_000)]
    assert {name for name, *_ in output.slices("gpu_user_annotation")} == {"registered", "Graph"}
    assert "never ended drawn to the end of the trace: 1" in caplog.text
