"""From hook to sentence, with kernels of known length as the truth: on the double, and on a real GPU."""

import pytest

from tests.support.gpu_double import gpu_double
from tests.support.programs import eventually

SPIN_ON_THE_DOUBLE = """
    from tests.support.gpu_double.cuda import Kernel

    def spin(ms): gpu.launch(Kernel("spin", int(ms * 1e6)))
"""
SPIN_ON_A_GPU = """
    import torch

    def ms_of(cycles):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), torch.cuda._sleep(cycles), end.record(), end.synchronize()
        return start.elapsed_time(end)

    ms_of(10**9)  # brings the clocks up
    cycles_per_ms = 10**9 / ms_of(10**9)

    def spin(ms): torch.cuda._sleep(int(ms * cycles_per_ms))
"""
ENGINE = """
    import time
    from collections import deque

    def schedule(ms): time.sleep(ms / 1000)

    def forward(kernels_ms, launches_ms):
        for _ in range(10):
            spin(kernels_ms / 10)
            time.sleep(launches_ms / 10_000)

    def run_batch(kernels_ms, launches_ms=2, stage="decode", schedule_ms=0):
        forward(kernels_ms, launches_ms)
        (done := torch.cuda.Event()).record()
        return done

    def describe(stage="decode", **times):
        size = 8 if stage == "decode" else 1
        return {"stage": stage, "batch_size": size, "tokens": size}

    def read_result(done): done.synchronize()

    def serve(batches, ahead=1, reads_every=1):
        unread = deque()
        for number, batch in enumerate(batches, 1):
            schedule(batch.get("schedule_ms", 0))
            unread.append(run_batch(**batch))
            while len(unread) > ahead and number % reads_every == 0:
                read_result(unread.popleft())
        torch.cuda.synchronize()
"""
PROBES = """
    version = 1
    probe = [
        { at = "__main__:schedule", role = "schedule" },
        { at = "__main__:run_batch", describe = "__main__:describe" },
        { at = "__main__:forward", role = "forward", device_work = true },
        { at = "__main__:read_result", role = "results" },
    ]
"""
OPTIONS = "--probes probes.toml"


@pytest.fixture(params=["double", pytest.param("gpu", marks=pytest.mark.gpu)])
def write_loop(request, project):
    spin = [gpu_double(), SPIN_ON_THE_DOUBLE] if request.param == "double" else [SPIN_ON_A_GPU]
    project.write("probes.toml", PROBES)
    return lambda loop: project.write("main.py", *spin, ENGINE, loop)


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def long_stalls(report):
    return [(s["step"], s["cause"]) for s in report["stalls"] if s["duration_ms"] - s["expected_ms"] > 100]


def test_an_overlapped_loop_counts_a_prefill_once(project, write_loop):
    write_loop("""
        decodes = [dict(kernels_ms=40)] * 15
        serve([*decodes, dict(kernels_ms=400, stage="prefill"), *decodes])
    """)
    report = project.profile(OPTIONS).json("report")
    decode, prefill = report["stages"]["decode"], report["stages"]["prefill"]
    assert (decode["p50_ms"], prefill["p50_ms"]) == pytest.approx((40, 400), rel=0.02)
    assert decode["tokens_per_s"] == pytest.approx(200, rel=0.1)
    assert (long_stalls(report), "host_bound" in kinds(report)) == ([(17, "prefill")], False)


@pytest.mark.slow
def test_one_sync_for_eight_steps_is_no_stall(project, write_loop):
    write_loop("serve([dict(kernels_ms=30)] * 40, ahead=0, reads_every=8)")
    report = project.profile(OPTIONS).json("report")
    assert long_stalls(report) == []
    assert report["stages"]["decode"]["p50_ms"] == pytest.approx(30, rel=0.02)


@pytest.mark.parametrize(
    ("batch", "words"), [("launches_ms=20", "to launch"), ("schedule_ms=20", "schedule")]
)
def test_a_gpu_that_waits_for_its_host(project, write_loop, batch, words):
    write_loop(f"serve([dict(kernels_ms=3, {batch})] * 30)")
    finding = project.profile(OPTIONS).json("report")["findings"][0]
    assert (finding["kind"], words in finding["sentence"]) == ("host_bound", True)


@pytest.mark.slow
def test_slower_fires_on_a_slow_gpu_and_not_on_a_slow_launch_that_it_hides(project, write_loop):
    write_loop("""
        calm = [dict(kernels_ms=60)] * 12
        serve([*calm, *calm, dict(kernels_ms=60, launches_ms=25), *calm, dict(kernels_ms=400), *calm])
    """)
    ((status, (step,)),) = project.profile(f"{OPTIONS} --capture decode:1:slower=3x").captured()
    assert status == "complete" and 38 < step <= 44


@pytest.mark.slow
def test_status_gives_the_gpus_time_and_knows_a_hang_between_steps(project, write_loop):
    write_loop("serve([dict(kernels_ms=50)] * 20 + [dict(kernels_ms=60_000)] * 2)")
    with project.serving(OPTIONS) as run:
        run.wait_for_steps()
        rank = eventually(lambda: (status := run.status()[0])["step"] == 22 and status)
        assert rank["p50_ms"] == pytest.approx(50, rel=0.02)
        rank = eventually(lambda: (status := run.status()[0])["state"] != "running" and status)
    assert (rank["state"], [span["name"] for span in rank["open_spans"]]) == ("stuck", ["read_result"])
