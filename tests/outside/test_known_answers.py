"""Real traces from public projects, converted or merged, and loaded by Perfetto."""

from collections import Counter

import numpy as np
import pytest

from gpuprof_auto import merge_traces
from gpuprof_auto.outside.readers.formats import read_trace
from gpuprof_auto.outside.traces.collectives import find_collectives
from tests.support import perfetto
from tests.support.traces import Output, converted

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


@pytest.fixture
def convert(real_traces, tmp_path):
    def convert_and_check(name, **options):
        output = converted(real_traces / name, output_json=tmp_path / "out.json.gz", **options)
        slices, flows = perfetto.query(
            output.path, "select count(*) n from slice", "select count(*) n from flow"
        )
        assert slices == [(len(output.of("X")) + len(output.of("i")),)]
        output.flows = flows[0][0]
        return output

    return convert_and_check


def count_and_total(slices):
    return len(slices), sum(end - start for _, start, end in slices)


def test_vllm_on_an_amd_gpu(convert):
    output = convert("rpd/vllm-fp8.rpd.gz")
    assert count_and_total(output.slices(*GPU_WORK)) == (10_124, 416_625_081)
    markers = len(output.slices("user_annotation")) + len(output.of("i"))
    assert (markers, markers + len(output.slices("cuda_runtime")), output.flows) == (11_884, 14_736, 10_124)
    graphs = [
        e["args"]["ops"] for e in output.of("X", "gpu_user_annotation") if e["name"].startswith("Graph 0x")
    ]
    assert (len(graphs), sum(graphs)) == (20, 8360)
    assert len(output.of("C", "monitor")) == 81 + 8  # and a closing value for each of eight devices
    assert sorted(Counter(event["tid"] for event in output.of("X", *GPU_WORK)).values()) == [96, 10_028]


def test_a_window_of_it_holds_its_share(convert):
    halves = [convert("rpd/vllm-fp8.rpd.gz", **window) for window in ({"end": "37.5%"}, {"start": "37.5%"})]
    assert sum(count_and_total(half.slices(*GPU_WORK))[1] for half in halves) == 416_625_081


def test_matmul(convert):
    output = convert("rpd/matmul.rpd")
    assert count_and_total(output.slices("kernel")) == (29, 26_399_795)
    assert (len(output.slices(*GPU_WORK)), len(output.slices("cuda_runtime")), output.flows) == (85, 125, 85)
    assert output.of("X", "kernel")[0]["args"]["grid"] == [1792, 782, 1]
    assert len(output.of("C", "monitor")) == 15 + len({event["pid"] for event in output.of("C", "monitor")})


def test_schema_3_markers(convert):
    output = convert("rpd/schema3-markers.rpd")
    steps = [f"{who} decode step={n}" for who in ("parent", "child") for n in range(3)]
    assert Counter(name for name, *_ in output.slices()) == Counter([*steps, *['layer "0"'] * 6])
    assert [mark["name"] for mark in output.of("i")] == ["done"] * 2


@pytest.mark.parametrize(
    ("name", "kernels", "ranges"),
    [
        ("before", [(1993, 270_875_926), (2017, 264_324_724)], 19_118),
        ("after", [(1793, 237_473_368), (1794, 251_362_038)], 17_113),
    ],
)
def test_nsight(convert, name, kernels, ranges):
    output = convert(f"nsys/two-gpus-{name}.sqlite")
    by_gpu = [[e for e in output.of("X", "kernel") if e["args"]["device"] == gpu] for gpu in (0, 1)]
    assert [(len(found), sum(e["end"] - e["start"] for e in found)) for found in by_gpu] == kernels
    assert len(output.slices("user_annotation")) + len(output.of("i")) == ranges
    launchers = {e["args"]["correlation"]: e["pid"] for e in output.of("X", "cuda_runtime", "cuda_driver")}
    pairs = {(e["pid"], launchers.get(e["args"]["correlation"])) for e in output.of("X", *GPU_WORK)}
    assert all(output.processes[gpu].endswith(f"of process {pid}") for gpu, pid in pairs if pid)
    assert (
        output.flows == sum(e["args"]["correlation"] in launchers for e in output.of("X", *GPU_WORK)) > 4000
    )


@pytest.mark.parametrize(
    ("name", "kernels", "busy_ms", "span_ms"),
    [
        ("sglang-mi300x-decode", 555, 9.7729, 473.7499),
        ("sglang-mi300x-prefill", 527, 492.8069, 987.2889),
        ("vllm-decode-graph", 425, 10.7177, 10.7432),
        ("vllm-b200-rank0-of-8", 768, 11.5965, 84.4872),
    ],
)
def test_inference_traces(convert, name, kernels, busy_ms, span_ms):
    output = convert(f"kineto/inference/{name}.json.gz")
    start, end = np.array([times for _, *times in output.slices(*GPU_WORK)]).T
    reached = np.maximum.accumulate(end)
    idle = (start[1:] - reached[:-1]).clip(min=0).sum()
    assert len(output.slices("kernel")) == kernels
    assert (reached[-1] - start[0]) / 1e6 == pytest.approx(span_ms, abs=1e-4)
    assert (reached[-1] - start[0] - idle) / 1e6 == pytest.approx(busy_ms, abs=1e-4)


def test_collectives_beyond_nccl(real_traces):
    assert (
        find_collectives(read_trace(real_traces / "kineto/inference/vllm-b200-rank0-of-8.json.gz")).sum()
        == 74
    )


def test_odd_traces(convert):
    assert len(convert("kineto/odd/mi250.json.gz").slices("kernel")) == 14
    assert len(convert("kineto/odd/no-rank-no-kernels.json.gz").slices()) == 2467


@pytest.mark.slow
def test_eight_ranks_keep_their_own_arrows(real_traces, tmp_path):
    output = Output(merge_traces(real_traces / "kineto/training-8-ranks", tmp_path / "merged.json"))
    rank_of_slice = """
        with ranked as (
            select s.id, substr(p.name, 1, 8) rank from slice s join thread_track t on s.track_id = t.id
            join thread using (utid) join process p using (upid)
        )
    """
    arrows = "select count(*) n, sum(a.rank != b.rank) stray from flow join ranked a on slice_out = a.id"
    assert perfetto.query(
        output.path,
        "select count(*) n from slice",
        f"{rank_of_slice} {arrows} join ranked b on slice_in = b.id",
    ) == [[(19_805,)], [(2116, 0)]]
    nccl_us = Counter()
    for kernel in output.of("X", "kernel"):
        nccl_us[output.processes[kernel["pid"]][:8]] += kernel["dur"] * ("nccl" in kernel["name"])
    assert [nccl_us[f"[rank {n}]"] for n in range(8)] == [5798, 11336, 3492, 9774, 6587, 6251, 3558, 1746]


@pytest.mark.parametrize(
    ("folder", "ranks"), [("sglang-0.5.4-tp2", ["TP-0", "TP-1"]), ("vllm-0.32-tp2", ["rank 0", "rank 1"])]
)
def test_the_engines_own_traces(real_traces, tmp_path, folder, ranks, caplog):
    files = sorted((real_traces / "kineto/cpu" / folder).iterdir())
    output = Output(merge_traces(files[0].parent, tmp_path / "merged.json"))
    assert (output.header["gpuprof_merge"]["ranks"], caplog.text) == (ranks, "")
    assert sorted(output.slices()) == sorted(found for file in files for found in Output(file).slices())
    assert perfetto.query(output.path, "select count(*) n from slice") == [
        [(len(output.of("X") + output.of("i")),)]
    ]


def test_unrelated_traces_still_load_whole(real_traces, tmp_path, caplog):
    paths = [real_traces / name for name in ("kineto/odd", "rpd/matmul.rpd", "nsys/two-gpus-after.sqlite")]
    output = Output(merge_traces(paths, tmp_path / "merged.json"))
    assert perfetto.query(output.path, "select count(*) n from slice") == [
        [(len(output.of("X") + output.of("i")),)]
    ]
    assert caplog.text.count("days from the first trace") == 3
