"""The double itself: against real traces, and against what CUDA documents."""

import pytest

from tests.support.gpu_double.cuda import MOST_QUEUED, Gpu, Kernel, SimulatedClock, Stream
from tests.support.gpu_double.timeline import KERNEL, Timeline, Work
from tests.support.programs import Trace

MS = 10**6
ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


@pytest.mark.parametrize(
    "name",
    [
        "inference/sglang-mi300x-decode.json.gz",
        "inference/sglang-mi300x-prefill.json.gz",
        "inference/vllm-decode-graph.json.gz",
        "inference/vllm-b200-rank0-of-8.json.gz",
        "odd/mi250.json.gz",
    ],
)
def test_real_launches_and_kernel_lengths_give_the_real_span(name, real_traces):
    trace = Trace(real_traces / "kineto" / name)
    calls = [*trace.slices("cuda_runtime"), *trace.slices("cuda_driver")]
    # A graph begins to run while its call goes on.
    launched_us = {
        call["args"].get("correlation"): call["ts"] + (0 if "GraphLaunch" in call["name"] else call["dur"])
        for call in calls
    }
    real = sorted((event for kind in ON_GPU for event in trace.slices(kind)), key=lambda event: event["ts"])
    real, timeline = [event for event in real if event["args"]["correlation"] in launched_us], Timeline()
    # The GPU may still be at work from before the trace.
    first_ns = int(real[0]["ts"] * 1000)
    for event in real:
        launched_ns = max(int(launched_us[event["args"]["correlation"]] * 1000), first_ns)
        timeline.add(0, Work(KERNEL, str(event["tid"]), launched_ns, length_ns=int(event["dur"] * 1000)))
    timeline.advance()
    (work,) = timeline.work
    span_us = (max(one.end_ns for one in work) - min(one.start_ns for one in work)) / 1000
    assert span_us == pytest.approx(max(e["ts"] + e["dur"] for e in real) - real[0]["ts"], rel=0.05)


def test_events_come_late_and_a_stream_can_wait_for_one():
    gpu = Gpu(clock=SimulatedClock())
    start, end, other_end = gpu.Event(), gpu.Event(), gpu.Event()
    start.record(), gpu.launch(Kernel("gemm", 5 * MS)), end.record()
    with gpu.stream(other := Stream(gpu, 0, 1)):
        other.wait_event(end), gpu.launch(Kernel("gemm", 2 * MS)), other_end.record()
    assert not end.query()
    with pytest.raises(RuntimeError, match="not ready"):
        start.elapsed_time(end)
    gpu.synchronize()
    assert (start.elapsed_time(end), start.elapsed_time(other_end)) == (5, 7)


def test_launching_blocks_once_the_queue_is_full():
    gpu = Gpu(clock=SimulatedClock())
    began_ns = gpu.clock.now_ns()
    for _ in range(MOST_QUEUED + 10):
        gpu.launch(Kernel("gemm", MS))
    assert round((gpu.clock.now_ns() - began_ns) / MS) == 10


def test_a_collective_ends_after_the_last_rank_arrives_and_never_without_it():
    timeline = Timeline(2)
    early, late = (Gpu(timeline, rank, SimulatedClock()) for rank in range(2))
    early.launch(Kernel("all_reduce", MS, is_collective=True))
    early.clock.sleep(1000 * MS)
    assert not early.has_passed(early.work[0])
    late.launch(Kernel("all_reduce", MS, is_collective=True), host_ns=30 * MS)
    assert early.has_passed(early.work[0])
    assert [(gpu.work[0].end_ns - gpu.work[0].start_ns) / MS for gpu in (early, late)] == [31, 1]
