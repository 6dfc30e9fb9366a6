"""The other back ends, phases and layers on a real GPU. A test skips if its tool is not installed."""

import json
import pickle
import shutil
from importlib.util import find_spec

import pytest
import torch

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.launch.preload import rpd_libraries
from tests.support.programs import clean_environment
from tests.support.snippets import DECODE, GPU_LOOP
from tests.support.traces import converted

pytestmark = pytest.mark.gpu

STEPS = "--step-function __main__:step --capture decode:3"
needs_nsys = pytest.mark.skipif(not shutil.which("nsys"), reason="nsys is not installed")


def cosines(names):
    return sum("cos_kernel" in name for name in names)


def test_a_memory_snapshot_has_python_frames_and_opens_in_the_viewer(project):
    from torch.cuda._memory_viz import trace_plot

    project.write("main.py", GPU_LOOP, "generate(5)")
    run = project.profile(f"{STEPS} --activities cpu,gpu,mem")
    snapshot = pickle.loads((run.directory / "id-TP-0-DECODE-memory.pickle").read_bytes())  # this test's own
    allocations = [entry for entry in snapshot["device_traces"][0] if entry["action"] == "alloc"]
    assert sum(entry["size"] == 4096 * 4096 * 4 for entry in allocations) == 6
    assert allocations[0]["frames"][0]["filename"].endswith("main.py")
    assert "<html" in trace_plot(snapshot) and cosines(run.trace().names("kernel")) == 3


def test_cuda_profiler_calls_succeed_with_no_tool_attached(project):
    project.write("main.py", GPU_LOOP, "generate(5)")
    assert project.profile(f"{STEPS} --activities cuda_profiler").captured() == [("complete", [2, 3, 4])]


@needs_nsys
def test_nsys_holds_the_windows_kernels_and_steps(project):
    project.write("main.py", GPU_LOOP, "generate(5)")
    (export,) = project.profile(f"{STEPS} --nsys").directory.glob("*.sqlite")
    output = converted(export)
    assert cosines(name for name, *_ in output.slices("kernel")) == 3
    assert [name for name, *_ in output.slices("gpu_user_annotation")].count(DECODE) == 3


@needs_nsys
def test_the_users_own_nsys_obeys_cuda_profiler_start(project):
    project.write("main.py", GPU_LOOP, "generate(5)")
    nsys = [
        "nsys",
        "profile",
        "-s",
        "none",
        "-c",
        "cudaProfilerApi",
        "--kill=none",
        "--export=sqlite",
        "-o",
        "own",
    ]
    project.run(*nsys, "gpuprof-run", *STEPS.split(), "python", "main.py")
    assert cosines(name for name, *_ in converted(project.path / "own.sqlite").slices("kernel")) == 3


def test_rpd(project):
    try:
        rpd_libraries(clean_environment())
    except InputError as reason:
        pytest.skip(str(reason))
    project.write("main.py", GPU_LOOP, "generate(5)")
    trace = project.profile(f"{STEPS} --activities rpd").trace()
    assert (trace.steps, cosines(trace.names("kernel"))) == ([DECODE] * 3, 3)


def test_a_phase_measures_memory_and_starts_no_context(project):
    project.write(
        "probes.toml", 'version = 1\n[[probe]]\nat = ["__main__:ask", "__main__:load"]\nphase = true'
    )
    project.write(
        "main.py",
        """
        import torch

        def ask():
            torch.cuda.get_device_capability()

        def load():
            return torch.empty(1 << 30, dtype=torch.uint8, device="cuda")

        ask()
        print(torch._C._cuda_hasPrimaryContext(0))
        first, second = load(), load()
        """,
    )
    run = project.profile("--probes probes.toml")
    assert run.stdout == project.run("python", "main.py").stdout
    assert run.manifest["phases"][-1]["freed_bytes"] == pytest.approx(-(1 << 30), rel=0.05)


@pytest.mark.skipif(not find_spec("torch_memory_saver"), reason="torch-memory-saver is not installed")
def test_memory_saver(project):
    project.write(
        "main.py",
        """
        import torch
        from torch_memory_saver import torch_memory_saver as saver

        with saver.region(tag="kv", enable_cpu_backup=True):
            cache = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
        saver.pause("kv")
        saver.resume("kv")
        print(cache[-1].item())
        """,
    )
    run = project.profile("--memory-saver")
    assert run.stdout == "1\n"
    assert [round(phase["freed_bytes"] / (1 << 30)) for phase in run.manifest["phases"][1:]] == [1, -1]


def test_layers_are_projected_onto_the_gpu(project):
    model = "torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).cuda()"
    project.write("main.py", f"import torch; {model}(torch.ones(2, 8, device='cuda'))")
    assert {"0", "1"} <= set(
        project.profile("--capture any:1 --layers 1").trace().names("gpu_user_annotation")
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_two_ranks_are_merged_with_their_collectives(project):
    project.write(
        "main.py",
        """
        import os, torch
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl")

        def step():
            torch.distributed.all_reduce(torch.ones(1 << 20, device="cuda"))

        for _ in range(5):
            step()
        """,
    )
    torchrun = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*torchrun, "--local-addr=127.0.0.1", "main.py"]
    run = project.profile(
        "--step-function __main__:step --capture any:3:start_step=2", *command, NCCL_SOCKET_IFNAME="lo"
    )
    merged = converted(run.directory / "merged-id.trace.json.gz", output_json=project.path / "merged.json")
    assert sum("nccl" in name.lower() for name, *_ in merged.slices("kernel")) == 6


def test_doctor_sees_the_gpu(project):
    checks = json.loads(project.run("gpuprof", "doctor", "--json", "--activities=gpu,mem").stdout)["checks"]
    assert {check["name"] for check in checks if check["status"] == "ok"} >= {"GPU", "MEM", "CUDA_PROFILER"}
