import json
import sqlite3
from contextlib import closing

import pytest

from gpuprof_auto import merge_traces
from tests.support import perfetto
from tests.support.answers import ranks_of, report_of
from tests.support.rocpd import Rocpd
from tests.support.traced_jobs import Job
from tests.support.traces import Output, converted


def one_launch(kernel="gemm.kd", **options):
    database = Rocpd(**options)
    database.marker('layer "0"', 1000, 9000)
    database.call("hipLaunchKernel", 2000, 3000, stack_id=1)
    database.kernel(kernel, 4000, 12_000, stack_id=1)
    return database


def test_calls_markers_kernels_and_copies(tmp_path):
    database = one_launch()
    database.call("hipMemcpyAsync", 13_000, 14_000, stack_id=2)
    database.copy_to_gpu(4096, 15_000, 16_000, stack_id=2)
    output = converted(database.save(tmp_path / "500_results.db"))
    assert output.slices("user_annotation", "cuda_runtime", "kernel", "gpu_memcpy") == [
        ('layer "0"', 1000, 9000),
        ("hipLaunchKernel", 2000, 3000),
        ("gemm", 4000, 12_000),
        ("hipMemcpyAsync", 13_000, 14_000),
        ("Memcpy HtoD", 15_000, 16_000),
    ]
    kernel, copy = (one["args"] for one in output.of("X", "kernel", "gpu_memcpy"))
    assert (kernel["grid"], kernel["block"], copy["bytes"]) == ([4, 1, 1], [256, 1, 1], 4096)
    assert output.slices("gpu_user_annotation") == [('layer "0"', 4000, 12_000)]
    assert perfetto.query(output.path, "select count(*) n from flow") == [[(2,)]]


def test_processes_with_the_same_pid_and_ids_stay_apart(tmp_path):
    path = one_launch("first").save(tmp_path / "both.db", one_launch("second", guid="ffff"))
    output = converted(path)
    calls, kernels = (output.of("X", category) for category in ("cuda_runtime", "kernel"))
    assert len({one["pid"] for one in calls}) == len({one["pid"] for one in kernels}) == 2
    links = [{one["args"]["correlation"] for one in events} for events in (calls, kernels)]
    assert links[0] == links[1] and len(links[0]) == 2


def test_a_database_for_each_rank(tmp_path):
    for rank, file in enumerate(sorted(Job(ranks=3, cause="device").write(tmp_path / "json").iterdir())):
        database = Rocpd(pid=900 - rank, RANK=str(rank), WORLD_SIZE="3")
        database.add_events(json.loads(file.read_text())["traceEvents"])
        database.save(tmp_path / "out" / "node" / f"{900 - rank}_results.db")
    assert [(one.rank, one.cause) for one in ranks_of(tmp_path / "out").ranks if one.slow] == [(1, "device")]
    assert report_of(tmp_path / "out").stages["decode"].steps == 20
    merged = Output(merge_traces([tmp_path / "out"], tmp_path / "all.json"))
    assert len(merged.of("X", "kernel")) == 3 * 20 * (4 * 6 + 1)


def test_one_that_was_not_finished_is_refused(tmp_path):
    with closing(sqlite3.connect(path := one_launch().save(tmp_path / "a.db"))) as database:
        database.execute("drop view kernels")
    with pytest.raises(ValueError, match="let rocprofv3 finish"):
        converted(path)
