import json

import pytest

from tests.support.gpu_double import gpu_double, gpu_log
from tests.support.snippets import DECODE, TOKEN_LOOP

HISTORY_ON, HISTORY_OFF = "history all all python 100000", "history None"


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_mem_leaves_a_snapshot_for_each_piece_beside_the_trace(project, kind):
    project.write("main.py", gpu_double(kind), TOKEN_LOOP, "generate(3); generate(3)")
    run = project.profile("--capture decode:4 --activities cpu,mem")
    assert gpu_log(project) == ["sync", HISTORY_ON, "sync", "snapshot", HISTORY_OFF] * 2
    snapshots = ["id-TP-0-DECODE-memory.pickle", "id-TP-0-DECODE-memory.2.pickle"]
    assert run.manifest["captures"][0]["other_files"] == snapshots
    assert all((run.directory / name).stat().st_size for name in snapshots)
    assert run.trace().steps == [DECODE] * 4 and "memory_viz" in run.stderr


def test_mem_leaves_the_programs_own_history_on(project):
    project.write(
        "main.py", gpu_double(), "torch._C._cuda_isHistoryEnabled = lambda: True", TOKEN_LOOP, "generate()"
    )
    run = project.profile("--capture decode:2 --activities mem")
    assert gpu_log(project) == ["sync", "sync", "snapshot"]
    assert "id-TP-0-DECODE-memory.pickle: 2 decode steps (2-3)" in run.stderr


def test_cuda_profiler_brackets_exactly_the_window(project):
    steps = "model.register_forward_hook(lambda *_: log('step')); generate(5)"
    project.write("main.py", gpu_double(), TOKEN_LOOP, steps)
    run = project.profile("--capture decode:2:start_step=3 --activities cuda_profiler")
    window = ["sync", "cudaProfilerStart", "step", "step", "sync", "cudaProfilerStop"]
    assert gpu_log(project) == ["step", "step", *window, "step"]
    assert (run.captured(), run.trace_names) == ([("complete", [3, 4])], [])
    assert "rank 0 marked decode:2:start_step=3: 2 decode steps (3-4)" in run.stderr


def test_a_back_end_that_raises_leaves_none_running(project):
    failing = "torch.cuda.profiler.start = lambda: 1 / 0"
    project.write("main.py", gpu_double(), failing, TOKEN_LOOP, "print(len(generate()))")
    run = project.profile("--capture decode:2 --activities mem,cuda_profiler,cpu")
    assert (run.stdout, gpu_log(project)) == ("8\n", ["sync", HISTORY_ON, HISTORY_OFF])
    assert "decode:2 failed: ZeroDivisionError" in run.stderr


def test_a_gpu_that_the_process_has_not_chosen_is_left_alone(project):
    project.write(
        "main.py",
        gpu_double(),
        "gpu.contexts.clear()",
        TOKEN_LOOP,
        "generate()",
    )
    run = project.profile("--capture decode:2 --activities cpu,gpu,mem")
    assert not (project.path / "gpu.log").exists()
    assert (run.trace().steps, run.warnings) == ([DECODE] * 2, ["activity-skipped"])


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_gpu_means_the_accelerator_in_use_and_no_kernels_is_a_failure(project, kind):
    spy = """
        real = torch.autograd.profiler.profile
        torch.autograd.profiler.profile = lambda use_device, **options: log(use_device) or real(**options)
    """
    project.write("main.py", gpu_double(kind), spy, TOKEN_LOOP, "generate()")
    run = project.profile("--capture decode:2")
    assert gpu_log(project) == [kind, "sync", "sync"]
    assert "decode:2 failed: it holds no GPU kernel" in run.stderr


@pytest.mark.slow
def test_a_model_on_the_second_gpu_is_recorded_there_and_the_first_is_left_alone(project):
    program = """
        from contextlib import contextmanager
        from tests.support.gpu_double.cuda import Kernel

        @contextmanager
        def device(index):
            before, gpu.device = gpu.device, index
            yield
            gpu.device = before

        gpu.contexts, torch.cuda.device = {1}, device
        torch.cuda.profiler.start = torch.cuda.profiler.stop = lambda: log("profiler on", gpu.device)
        model.register_forward_hook(lambda *_: gpu.launch(Kernel("gemm", 1000), device=1))
        generate(4)
        print(gpu.device, gpu.contexts)
    """
    project.write("main.py", gpu_double(), TOKEN_LOOP, program)
    run = project.profile("--capture decode:2 --activities cpu,gpu,mem")
    assert (run.stdout, run.manifest["captures"][0]["activities"]) == ("0 {1}\n", ["MEM", "CPU", "GPU"])
    assert [(kernel["name"], kernel["pid"]) for kernel in run.trace().slices("kernel")] == [("gemm", 1)] * 2
    assert project.profile("--capture decode:2 --activities cuda_profiler").stdout == "0 {1}\n"
    assert [line for line in gpu_log(project) if "profiler" in line] == ["profiler on 1"] * 2


# As torch_npu 2.14 has them: stopping leaves raw data, and `analyse` makes events with times in quotes.
TORCH_NPU = {
    "torch_npu/__init__.py": """
        import types, torch
        event = types.SimpleNamespace(record=bool, query=lambda: True, elapsed_time=lambda end: 7.0)
        torch.npu = types.SimpleNamespace(
            is_initialized=lambda: True,
            synchronize=lambda device: None,
            current_stream=lambda device: None,
            current_device=lambda: 0,
            Event=lambda enable_timing: event,
        )
    """,
    "torch_npu/profiler/__init__.py": "from .profiler import *",
    "torch_npu/profiler/profiler.py": """
        import enum, json, pathlib, time

        ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")

        def tensorboard_trace_handler(dir_name=None, worker_name=None, analyse_flag=True, async_mode=False):
            assert not analyse_flag
            return pathlib.Path(dir_name, "worker_ascend_pt")

        class profile:
            def __init__(self, *, activities, on_trace_ready, record_shapes, with_stack):
                self.folder, self.names = on_trace_ready, [activity.name for activity in activities]
            def start(self):
                self.folder.mkdir(parents=True)
            def stop(self):
                (self.folder / "raw").write_text(json.dumps([self.names, time.time_ns()]))

        def analyse(profiler_path):
            (raw,) = pathlib.Path(profiler_path).glob("*/raw")
            names, ns = json.loads(raw.read_text())
            ts = f"{ns // 1000}.{ns % 1000:03}"
            event = dict(ph="X", name="MatMul", pid=3, tid=2, ts=ts, dur=1, args={"of": names})
            (output := raw.with_name("ASCEND_PROFILER_OUTPUT")).mkdir()
            (output / "trace_view.json").write_text(json.dumps([event]))
    """,
}


@pytest.mark.slow
def test_ascend_is_recorded_in_the_worker_and_analysed_outside(project):
    for name, source in TORCH_NPU.items():
        project.write(name, source)
    project.write("main.py", "import torch_npu", TOKEN_LOOP, "generate(3); generate(3)")
    run = project.profile("--capture decode:4")
    assert (run.captured(), run.warnings) == ([("complete", [2, 3, 5, 6])], [])
    assert json.dumps([e["args"] for e in run.trace().events if e["name"] == "MatMul"]) == json.dumps(
        [{"of": ["CPU", "NPU"]}] * 2
    )
    assert not list(run.directory.rglob("*.ascend"))
