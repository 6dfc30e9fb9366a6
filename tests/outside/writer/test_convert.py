import gzip
import inspect

import pytest

from gpuprof_auto import rpd_to_chrome_trace
from tests.support import perfetto
from tests.support.rpd import Rpd
from tests.support.traces import Output, converted


def test_it_takes_sglangs_arguments_and_names_its_output_alike(rpd):
    defaults = {name: p.default for name, p in inspect.signature(rpd_to_chrome_trace).parameters.items()}
    expected = {"output_json": None, "start": "0%", "end": "100%", "format": "object"}
    assert defaults == {"input_rpd": inspect.Parameter.empty} | expected
    rpd.op("kernel", 1000, 2000)
    assert rpd_to_chrome_trace(str(rpd.save())) == rpd.path.with_name("trace.trace.json.gz")


def test_the_command_with_a_gzipped_input_and_the_array_format(rpd, project):
    rpd.launch("kernel", 1000, 2000, 3000)
    (project.path / "my trace?#%.bin").write_bytes(gzip.compress(rpd.save().read_bytes()))
    result = project.run("gpuprof", "convert", "my trace?#%.bin", "--format", "array", "-o", "out.json")
    assert (result.stdout, (project.path / "out.json").read_text()[:2]) == ("", "[{")
    assert "wrote out.json: 2 slices" in result.stderr
    assert perfetto.query(project.path / "out.json", "select count(*) n from flow") == [[(1,)]]


def test_categories_sizes_and_graph_launches(rpd):
    rpd.database.executescript("""
        create table rocpd_copyapi (api_ptr_id integer primary key, size);
        create table rocpd_kernelapi (
            api_ptr_id integer primary key, gridX, gridY, gridZ, workgroupX, workgroupY, workgroupZ
        );
    """)
    sizes = {"gridX": 8, "gridY": 2, "gridZ": 1, "workgroupX": 256, "workgroupY": 1, "workgroupZ": ""}
    rpd.insert("kernelapi", api_ptr_id=rpd.launch("gemm", 1000, 2000, 3000), **sizes)
    rpd.insert("copyapi", api_ptr_id=rpd.launch("", 1200, 3000, 4000, kind="CopyHostToDevice"), size=4096)
    graph = rpd.call("hipGraphLaunch", 1400, 1900, "graphExec = 0xab | stream = 0x0")
    rpd.op("replayed", 5000, 6000, graph, kind="Task")
    rpd.op("", 6000, 7000, graph, kind="FillBuffer")
    rpd.marker("done", 8000, 8000)
    output = converted(rpd.save())

    gemm, copy, replayed, fill = work = output.of("X", "kernel", "gpu_memcpy", "gpu_memset")
    assert [event["cat"] for event in work] == ["kernel", "gpu_memcpy", "kernel", "gpu_memset"]
    assert (gemm["args"]["grid"], gemm["args"]["block"]) == ([8, 2, 1], [256, 1, 0])
    assert (copy["name"], copy["args"]["bytes"], fill["name"]) == ("CopyHostToDevice", 4096, "FillBuffer")
    calls = [call["args"]["correlation"] for call in output.of("X", "cuda_runtime")]
    assert [event["args"]["correlation"] for event in work] == [*calls, calls[-1]]
    assert replayed["args"]["stream"] == 0 and len(set(calls)) == 3
    assert output.slices("gpu_user_annotation") == [("Graph 0xab", 5000, 7000)]
    assert [mark["name"] for mark in output.of("i")] == ["done"]
    depths = [(1000, 1), (1200, 2), (1400, 4), (3000, 3), (4000, 2), (6000, 1), (7000, 0), (8000, 0)]
    assert output.counter("QueueDepth") == depths
    assert output.counter("Idle") == [(1000, 0), (7000, 1), (8000, 1)]
    assert perfetto.query(output.path, "select count(*) n from flow") == [[(4,)]]


def test_nested_markers_frame_each_queue_that_they_launched_on(rpd):
    rpd.marker("step", 0, 9000)
    rpd.marker("layer", 1000, 2000)
    rpd.marker("another thread's", 0, 9000, tid=101)
    for at, queue in ((1000, 0), (3000, 0), (4000, 1)):
        rpd.launch("kernel", at, at + 10_000, at + 10_500, queue=queue)
    frames = [("step", 11_000, 13_500), ("layer", 11_000, 11_500), ("step", 14_000, 14_500)]
    assert converted(rpd.save()).slices("gpu_user_annotation") == frames


def test_nodes_and_processes_are_named_and_sorted(tmp_path):
    rpd = Rpd(tmp_path / "nodes.rpd", schema=3)
    rpd.insert("metadata", tag="pid_stride", value="10000000")
    rpd.insert("metadata", tag="gpu_stride", value="1000")
    for pid, gpu in ((10_000_007, 1002), (8, 10), (7, 2)):
        rpd.launch("kernel", 1000, 2000, 3000, pid=pid, gpu=gpu)
    assert list(converted(rpd.save()).processes.values()) == [
        *("process 7", "process 8", "process 7 on node 1"),
        *("GPU 2", "GPU 10", "GPU 2 on node 1"),
    ]


def test_rows_of_every_pattern_across_batches(rpd):
    """Sparse ids, columns that stop being constant, and NULL, text and floats among the integers."""
    name, rows = rpd.string("hipMalloc"), []
    for n in range(140_000):
        id_, tid = n + 1 + (n > 70_000) * 2**32, 5 + (n == 40_000) + (n > 110_000) * n % 3
        rows.append(
            (
                id_,
                100,
                tid,
                10**15 + n * 100,
                10**15 + n * 100 + 50,
                name,
                [0, None, "", 1.5][(n > 135_000) * n % 4],
            )
        )
    rpd.database.executemany("insert into rocpd_api values (?, ?, ?, ?, ?, ?, ?)", rows)
    rpd.op("kernel", 2 * 10**15, 2 * 10**15 + 1, call=rows[100_000][0])
    output = converted(rpd.save())
    assert [(e["tid"], e["start"], e["end"]) for e in output.of("X", "cuda_runtime")] == [
        row[2:5] for row in rows
    ]
    assert [arrow["start"] for arrow in output.of("s")] == [rows[100_000][3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--start", "101%"], "bad start '101%': expected 0% to 100%"),
        (["--end", "soon"], "bad end 'soon'"),
        (["--start", "60%", "--end", "40%"], "the trace runs from 1000.000 to 2000.500 us"),
        (["--end", "500"], "nothing lies in that window"),
        (["-o", "trace.rpd"], "would replace an input"),
        (["-o", "link.json"], "would replace an input"),
        (["-o", "."], "is a folder"),
        (["-o", "nowhere/out.json"], "there is no folder nowhere"),
    ],
)
def test_bad_options_change_nothing(rpd, project, options, message):
    rpd.op("kernel", 1_000_000, 2_000_500)
    (project.path / "link.json").symlink_to(rpd.save())
    before = {path: path.read_bytes() for path in project.path.iterdir()}
    stderr = project.run("gpuprof", "convert", "trace.rpd", *options, expect=2).stderr
    assert message in stderr and stderr.count("\n") == 1
    assert {path: path.read_bytes() for path in project.path.iterdir()} == before


def test_a_start_that_was_meant_as_an_offset_is_pointed_out(rpd, project):
    rpd.op("kernel", 1_000_000, 2_000_000)
    stderr = project.run("gpuprof", "convert", rpd.save(), "--start", "300").stderr
    assert "the start cuts nothing: times are on the trace's own clock, from 1000 us" in stderr
    assert Output(project.path / "trace.trace.json.gz").slices() == [("kernel", 1_000_000, 2_000_000)]
