"""What one trace says of its GPU: early starts, exchanges, blocking calls and lost kernels."""

import pytest

from gpuprof_auto import rpd_to_chrome_trace
from gpuprof_auto.outside.evidence.kinds import is_compute, kind_of_work
from gpuprof_auto.outside.evidence.sources import Sources
from tests.support.answers import report_of
from tests.support.gpu_double import gpu_double
from tests.support.programs import Trace
from tests.support.traced_jobs import Job
from tests.support.traces import event, write_trace

EXCHANGES = """
    ncclSymkDevKernel_AllReduce_AGxLL_R multimem_all_reduce_kernel cross_device_reduce_1stage
    all_reduce_1shot_push allreduce_fusion_kernel_oneshot_lamport moeAllToAllKernel
    moe_alltoall::moeA2ADispatchKernel
    deep_ep::internode_ll::dispatch deep_ep::elastic::combine_impl EpDispatchIntraNodeKernel_bf16
    mori::moe::EpCombineInterNodeV1Kernel mori_shmem_barrier_all_block moe_comm::moeA2ACombineKernel
    ipc_rsag_kernel ipc_topo_rsag8_kernel ipc_tp2_remote_push_kernel ulysses_a2a_kernel nvlink_push_kernel
    <unnamed>::nvlink_pull_kernel ipc_a2a::copy_kernel pair_push_kernel mooncake::dispatch mooncake::combine
    a2a_dispatch_send_kernel a2a_combine_recv_kernel
"""


def only_process(path):
    ((_, (traced,)),) = Sources([path]).traces()
    return traced


def call(name, ts, dur=1, link=0):
    return event(name, ts, dur, "cuda_runtime", correlation=link)


def kernel(ts, dur, link, name="gemm", category="kernel"):
    return event(name, ts, dur, category, 0, 7, correlation=link)


def test_every_family_of_exchanges_is_communication():
    assert [n for n in EXCHANGES.split() if kind_of_work(f"void {n}<8>(int*)") != "communication"] == []
    assert kind_of_work("_ZN8mooncake8dispatchILi3EEEvPv") == "communication"
    for name in ("flash_fwd_splitkv_combine_kernel", "prepDispatchIndices", "triton_poi_fused_0a2a3"):
        assert kind_of_work(name) != "communication"


def test_a_kernel_that_may_also_wait_is_not_known_compute():
    assert all(
        map(is_compute, ["nvjet_tst_128x8", "void at::native::reduce_kernel<512>()", "fused_moe_kernel"])
    )
    assert not any(map(is_compute, ["sm100_fp8_mega_moe_impl", "moe_barrier", "Memcpy HtoD", "CUDA graph 3"]))


@pytest.mark.parametrize("is_converted", [False, True])
def test_the_wait_of_an_early_start_is_not_compute(is_converted, tmp_path):
    """Converting moves a kernel that overlaps another to a track of its own."""
    events = [kernel(0, 700, 1, "ncclDevKernel_AllReduce"), kernel(2, 998, 2), kernel(4, 1096, 3, "norm")]
    path = write_trace(tmp_path / "t.json", events)
    work = report_of(rpd_to_chrome_trace(path) if is_converted else path).work["whole trace"]
    assert (work.gpu.compute_ms, work.gpu.exposed_communication_ms) == (0.4, 0.7)
    assert work.ms_by_kind == {"communication": 0.7, "matmul": 0.3, "norm": 0.1}


@pytest.mark.parametrize(
    ("name", "copy", "call_us", "blocks"),
    [
        ("cudaMemcpyAsync", "Memcpy DtoD (Device -> Device)", 5, False),
        ("cudaMemcpyAsync", "Memcpy DtoD (Device -> Device)", 60, False),
        ("cudaMemcpyAsync", "Memcpy DtoH (Device -> Pinned)", 5, False),
        ("cudaMemcpyAsync", "Memcpy DtoH (Device -> Pageable)", 60, True),
        ("cudaMemcpy", "Memcpy DtoD (Device -> Device)", 5, False),
        ("hipMemcpyWithStream", "Memcpy DtoD (Device -> Device)", 60, True),
    ],
)
def test_a_copy_is_a_sync_only_if_the_host_waited_for_it(name, copy, call_us, blocks, tmp_path):
    events = [call(name, 10, call_us, 2), kernel(50, 10, 2, copy, "gpu_memcpy")]
    for link, ts in ((1, 0), (3, 100)):
        events += [call("cudaLaunchKernel", ts, link=link), kernel(ts + 5, 40, link, "all_reduce")]
    assert only_process(write_trace(tmp_path / "t.json", events)).collectives.follows_sync[1] == blocks


def test_only_the_first_collective_of_the_b200_trace_follows_a_sync(real_traces):
    traced = only_process(real_traces / "kineto/inference/vllm-b200-rank0-of-8.json.gz")
    assert traced.collectives.follows_sync.tolist() == [True] + [False] * 73


@pytest.mark.parametrize(
    "name",
    [
        "kineto/inference/sglang-mi300x-decode.json.gz",
        "kineto/inference/sglang-mi300x-decode-capture.json.gz",  # launches that only build a graph
        "nsys/two-gpus-before.sqlite",  # it ends before its last 20 kernels do
        "rpd/vllm-fp8.rpd.gz",
    ],
)
def test_real_traces_lost_nothing(name, real_traces):
    ((file, processes),) = Sources([real_traces / name]).traces()
    assert file.lost_launches == 0
    assert any(traced.lacks_kernels.any() for traced in processes) == ("capture" in name)  # it ran no step


@pytest.mark.parametrize("kept", [slice(0), slice(None, None, 8)], ids=["none", "one in eight"])
def test_a_real_replay_that_lost_its_kernels_is_not_an_idle_gpu(kept, real_traces, tmp_path):
    trace = Trace(real_traces / "kineto/inference/vllm-decode-graph.json.gz")
    (link,) = (e["args"]["correlation"] for e in trace.slices("cuda_runtime") if "GraphLaunch" in e["name"])
    replayed = [e for e in trace.slices("kernel") if e["args"]["correlation"] == link]
    lost = set(map(id, replayed)) - set(map(id, replayed[kept]))
    report = report_of(write_trace(tmp_path / "t.json", [e for e in trace.events if id(e) not in lost]))
    assert "lost kernels of 1 of its 5 launches (graph replays: 1" in report.notes[0]
    assert not any("idle" in finding.sentence for finding in report.findings)


def test_a_replay_with_fewer_kernels_than_those_of_like_steps_lost_some(tmp_path):
    events = []
    for step, (batch, kernels) in enumerate([(8, 16), (8, 14), (4, 12), (8, 16)]):
        events += [event(f"step[DECODE bs={batch}]", 1000 * step, 900, "user_annotation")]
        events += [call("hipGraphLaunch", 1000 * step + 1, link=step + 1)]
        events += [kernel(1000 * step + 10 + 50 * n, 50, step + 1) for n in range(kernels)]
    traced = only_process(write_trace(tmp_path / "t.json", events))
    assert traced.lacks_kernels.tolist() == [False, True, False, False]


def test_kernels_that_lost_only_their_links_are_not_lost(tmp_path):
    events = [call("hipGraphLaunch", 0, link=1), kernel(10, 50, 9), call("hipDeviceSynchronize", 5, 5000)]
    assert report_of(write_trace(tmp_path / "t.json", events)).notes == []


def test_losing_every_kernel_is_reported(tmp_path):
    Job(steps=5, is_graph=True, loss="replays").write(tmp_path)
    assert [file.lost_launches for file in report_of(tmp_path).traces] == [5, 0]


def test_the_summary_of_a_run_says_that_its_capture_lost_kernels(project):
    program = """
        from tests.support.gpu_double.cuda import Kernel

        def step():
            gpu.replay([Kernel("gemm", 100_000)] * 4)
            gpu.launch(Kernel("argmax", 10_000))

        gpu.loses_graph_kernels = True
        for _ in range(6): step()
    """
    project.write("main.py", gpu_double(), program)
    run = project.profile("--step-function __main__:step=decode --capture decode:3:start_step=2")
    (repair,) = run.manifest["captures"][0]["repairs"]
    assert "lost kernels of 3 of its 6 launches" in repair and repair in run.stderr
