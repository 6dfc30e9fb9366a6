"""The report's figures and findings."""

import numpy as np
import pytest

from gpuprof_auto.rundir.names import Rank
from tests.support import simulated_traces
from tests.support.answers import report_of
from tests.support.programs import RunFolder
from tests.support.simulated_logs import FORWARD, SCHEDULE, Log, in_lockstep, jittered, write_ranks
from tests.support.simulated_traces import ALL_REDUCE, LAYERS, Kernel
from tests.support.snippets import TOKEN_LOOP
from tests.support.traces import event, write_trace


def only_finding(path):
    (finding,) = (one for one in report_of(path).findings if one.kind != "time_spent")
    return finding


@pytest.mark.parametrize(
    ("name", "stage", "kernels", "busy_ms", "span_ms"),
    [
        ("sglang-mi300x-decode", "decode", 555, 9.7729, 473.7499),
        ("sglang-mi300x-prefill", "prefill", 527, 492.8069, 987.2889),
        ("vllm-decode-graph", "decode", 425, 10.7177, 10.7432),
        ("vllm-b200-rank0-of-8", "prefill", 768, 11.5965, 84.4872),
    ],
)
def test_the_stored_answers_of_real_traces(name, stage, kernels, busy_ms, span_ms, real_traces):
    report = report_of(real_traces / f"kineto/inference/{name}.json.gz")
    (trace,), work = report.traces, report.work[stage]
    assert (trace.kernels, list(report.stages)) == (kernels, [stage])
    assert (trace.gpu_busy_ms, trace.gpu_span_ms) == pytest.approx((busy_ms, span_ms), rel=1e-4)
    assert work.gpu.busy_ms == pytest.approx(busy_ms, rel=1e-4)  # so the step owns its graph's kernels
    communication = sum(kernel.calls_per_step for kernel in work.kernels if kernel.kind == "communication")
    assert communication == trace.collectives == 74 * ("b200" in name)


@pytest.mark.parametrize("name", ["nsys/two-gpus-after.sqlite", "rpd/vllm-fp8.rpd.gz"])
def test_no_idle_moment_counts_twice_in_a_trace_without_steps(name, real_traces):
    gpu = report_of(real_traces / name).work["whole trace"].gpu
    assert sum(gpu.idle_ms_by_span.values()) == pytest.approx(gpu.idle_ms, rel=0.02)


def test_a_real_run_ends_with_its_answer(project):
    own_span = """
        with_own_span = torch.profiler.record_function("no_layer")(torch.nn.functional.linear)
        torch.nn.functional.linear = with_own_span
    """
    project.write("main.py", TOKEN_LOOP, own_span, "for _ in range(5): generate()")
    run = project.profile("--capture decode:3:start_step=12 --layers 1")
    assert "p99 ms" in run.stderr and run.stdout == "" and (run.directory / "report.html").exists()
    report = run.json("report")
    decode, (capture,) = report["stages"]["decode"], report["captures"]
    assert (decode["steps"], decode["captured_steps"], report["stages"]["prefill"]["steps"]) == (32, 3, 5)
    assert decode["batch_size"] == {"least": 2, "p50": 2, "most": 2}
    assert set(report["work"]["decode"]["ms_by_layer"]) == {"embed", "head"}
    assert "aten::addmm" in [operator["name"] for operator in report["work"]["decode"]["kernels"]]
    assert all(capture[figure] > 0 for figure in ("pause_ms", "before_ms", "during_ms", "after_ms"))


def test_stage_figures_leave_profiled_steps_out_and_count_a_batch_once(tmp_path):
    is_captured = np.arange(110) >= 100
    forward = np.tile(np.where(is_captured, 50.0, 9), (2, 1))
    run = write_ranks(tmp_path, in_lockstep(forward, np.ones((2, 110)), columns={"is_captured": is_captured}))
    decode = report_of(run).stages["decode"]
    assert (decode.steps, decode.captured_steps) == (100, 10)
    assert (decode.p50_ms, decode.p99_ms, decode.tokens_per_s) == pytest.approx((9.05, 9.05, 796), rel=0.005)
    assert [decode.host_ms_per_step[s] for s in (FORWARD, SCHEDULE)] == pytest.approx([9, 1], rel=0.02)


def test_a_healthy_run_says_so(tmp_path):
    assert (
        only_finding(Log(jittered(10, 500)).write(tmp_path)).sentence
        == "Healthy: nothing stands out in 500 steps."
    )


def test_host_bound_decode_names_the_scheduler_stage(tmp_path):
    finding = only_finding(Log(np.full(50, 6.0), 4, device=6).write(tmp_path / "log"))
    assert "idle for at least 40%" in finding.sentence and SCHEDULE in finding.sentence
    simulated_traces.write_ranks(tmp_path / "trace", LAYERS, np.ones((1, 8)), np.full((1, 8), 9200))
    finding = only_finding(tmp_path / "trace")
    assert "idle for 50%" in finding.sentence and SCHEDULE in finding.sentence


def test_decode_that_falls_out_of_graphs(tmp_path):
    batch = np.tile([16, 32, 32, 48], 50)
    columns = {"batch_size": batch, "graph_replays": batch <= 32}
    finding = only_finding(Log(np.where(batch <= 32, 10, 30), columns=columns).write(tmp_path))
    assert "in 25% of its steps, which take 30.0 ms against 10.0 ms" in finding.sentence
    assert "up to batch 48" in finding.next_step


def test_decode_that_a_peers_prefill_takes_out_of_graphs(tmp_path):
    prefills = np.arange(200) % 5 == 3
    forward, columns = np.where(prefills, 30, 10), {"graph_replays": ~prefills}
    logs = [
        Log(forward, columns=columns),
        Log(forward, stage=np.where(prefills, "prefill", "decode"), columns=columns),
    ]
    write_ranks(tmp_path, logs, lambda n, size: Rank(n, size, tp=n, dp=n, shares_collectives=True))
    (finding,) = (one for one in report_of(tmp_path).findings if one.kind == "out_of_graphs")
    assert "another rank's prefill" in finding.sentence


def test_exposed_communication(tmp_path):
    kernels = [Kernel("gemm", 700, 0), Kernel(ALL_REDUCE, 300, 5)]
    simulated_traces.write_ranks(tmp_path, kernels, np.ones((1, 20)), np.full((1, 20), 3))
    assert "takes 30% of a decode step" in only_finding(tmp_path).sentence


def test_communication_beside_compute_is_not_exposed(tmp_path):
    kernels = [event("gemm", 0, 1000, "kernel", 0, 7), event(ALL_REDUCE, 600, 500, "kernel", 0, 8)]
    gpu = report_of(write_trace(tmp_path / "t.json", kernels)).work["whole trace"].gpu
    assert (gpu.busy_ms, gpu.compute_ms, gpu.communication_ms, gpu.exposed_communication_ms) == (
        1.1,
        1,
        0.5,
        0.1,
    )


def test_prefills_that_interrupt_decode(tmp_path):
    is_prefill = np.arange(1, 106) % 10 == 0
    stage, batch = np.where(is_prefill, "prefill", "decode"), np.where(is_prefill, 1, 8)
    run = Log(np.where(is_prefill, 50, 10), stage=stage, columns={"batch_size": batch}).write(tmp_path)
    assert only_finding(run).sentence.startswith("Prefills held decode up 10 times, for 505 ms")


def test_collection_in_a_front_end_is_reported(project):
    project.write(
        "main.py",
        """
        import gc, os

        def step(): pass
        def reply(): gc.collect()

        step()
        if not os.fork():
            garbage = [[n] for n in range(3_000_000)]
            reply()
            os._exit(0)
        os.wait()
        step()
        """,
    )
    run = project.profile("--step-function __main__:step --span __main__:reply")
    (process,) = run.json("report")["front_end_pauses"]
    assert process["longest_ms"] >= 20


def test_nothing_to_report_and_bad_input_have_their_own_statuses(project):
    project.write("main.py", "pass")
    run = project.profile()
    assert "no steps" in run.gpuprof("report", expect=3).stdout
    assert (
        "would replace an input"
        in run.gpuprof("report", "--html", run.directory / "run.json", expect=2).stderr
    )
    assert "absent" in RunFolder(project.path / "absent").gpuprof("report", expect=2).stderr
