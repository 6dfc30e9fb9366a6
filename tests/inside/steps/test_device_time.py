"""A step's place on the GPU, in real processes on the double."""

import json

import pytest

from tests.support.gpu_double import gpu_double

STEPS = "--step-function __main__:step=decode"
PROGRAM = """
    import json
    from tests.support.gpu_double.cuda import Kernel, Stream

    def work(device=None): gpu.launch(Kernel("gemm", 50_000_000), device=device)
"""
TRUTH = "print(json.dumps([(w.start_ns, w.end_ns) for w in gpu.work if w.name]))"


def device_steps(run):
    (log,) = run.step_logs
    return log.of_steps("device_steps", log.steps)


def test_steps_end_when_their_kernels_do_though_the_host_is_far_ahead(project):
    loop = """
        def step(): work()
        for _ in range(3):
            for _ in range(4): step()
            gpu.wait_for(gpu.work[-1])
    """
    project.write("main.py", gpu_double(), PROGRAM, loop, TRUTH, "assert not gpu.calls['synchronize']")
    run = project.profile(STEPS)
    ends_ns = [end_ns for _, end_ns in json.loads(run.stdout)]
    assert device_steps(run)["device_end_ns"].tolist() == pytest.approx(ends_ns, abs=1e6)


def test_a_step_makes_few_calls_reuses_its_events_and_leaves_a_graph_capture_alone(project):
    loop = """
        def step(): gpu.launch(Kernel("gemm", 1000))
        for _ in range(100): step()
        gpu.calls.clear()
        for _ in range(640): step()
        print(json.dumps({name: round(count / 640) for name, count in gpu.calls.items()}))
        gpu.is_capturing = True
        step()
        gpu.is_capturing = False
    """
    project.write("main.py", gpu_double(), PROGRAM, loop)
    run = project.profile(STEPS)
    calls = json.loads(run.stdout)
    assert (calls["record"], calls["elapsed_time"], calls.get("Event", 0)) == (2, 2, 0)
    assert sum(calls.values()) <= 16
    assert len(device_steps(run)) == 740 and run.warnings == []


@pytest.mark.parametrize("has_context_on_0", [False, True])
def test_a_model_on_another_gpu_than_the_current_one(project, has_context_on_0):
    loop = f"""
        gpu.contexts = {{1, {int(not has_context_on_0)}}}
        work(1)
        def step(): work(1)
        for _ in range(5): step()
        gpu.synchronize(1)
        print(sorted(gpu.contexts))
    """
    project.write("main.py", gpu_double(), PROGRAM, loop)
    run = project.profile(f"{STEPS} --capture decode:2")
    assert run.stdout == ("[0, 1]\n" if has_context_on_0 else "[1]\n")
    assert run.step_logs[0].steps["device_ns"].min() >= 50e6
    assert (run.trace().names("kernel"), run.warnings) == (["gemm"] * 2, [])


@pytest.mark.parametrize("key", ["true", '"__main__:stream_of"'])
def test_work_on_a_stream_of_its_own_is_timed_there(project, key):
    project.write("probes.toml", f'version = 1\n[[probe]]\nat = "__main__:launch"\ndevice_work = {key}')
    loop = f"""
        own, is_entered_outside = Stream(gpu, 0, 1), {key == "true"}
        def stream_of(): return own
        def launch():
            with gpu.stream(own): work()
        def step():
            with gpu.stream(own if is_entered_outside else gpu.current_stream()): launch()
        for _ in range(4): step()
        gpu.synchronize()
    """
    project.write("main.py", gpu_double(), PROGRAM, loop, TRUTH)
    run = project.profile(f"{STEPS} --probes probes.toml")
    ends_ns = [end_ns for _, end_ns in json.loads(run.stdout)]
    assert device_steps(run)["device_end_ns"].tolist() == pytest.approx(ends_ns, abs=1e6)
