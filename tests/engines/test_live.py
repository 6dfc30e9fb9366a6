"""The step log and live control on real engines, Ray and Triton."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.engines import sglang, vllm
from tests.engines.servers import loopback_environment, traffic
from tests.support.programs import BIN, RunFolder, Trace, eventually

pytestmark = pytest.mark.engines


@pytest.mark.parametrize("engine", ["sglang", pytest.param("vllm", marks=pytest.mark.exhaustive)])
def test_two_ranks_are_captured_live_and_a_frozen_one_is_named(engine, tiny_llama, tmp_path):
    run = RunFolder(tmp_path / "run")
    launcher = ["gpuprof-run", "-o", run.directory]
    if engine == "sglang":
        serving, prompt = sglang.serving("1.0.1", tiny_llama, tmp_path, ["--tp=2"], launcher), [5, 6, 7]
    else:
        serving, prompt = vllm.serving(tiny_llama, tmp_path, ["-tp=2"], launcher), [[5, 6, 7]]
    with serving as server:
        with traffic(lambda: server.generate(prompt, 100)):
            for name in ("first", "second"):
                files = run.gpuprof("capture", "decode:5", f"--profile-id={name}").stdout.splitlines()
                assert [len(Trace(Path(file)).steps) for file in files] == [5, 5, 10]
                one, other = (c["steps"] for c in run.manifest["captures"] if c["request"] == name)
                assert one == other
            frozen = run.status()[1]
            os.kill(frozen["pid"], signal.SIGSTOP)
            assert "rank 1 is stopped by a signal" in run.gpuprof("status").stdout
            os.kill(frozen["pid"], signal.SIGCONT)
            eventually(lambda: run.status()[1]["step"] > frozen["step"] + 1)
        server.stop()

    assert run.warnings == []
    steps = [step["args"] for step in run.timeline.slices("step")]
    assert len(steps) == sum(sum(worker["steps"].values()) for worker in run.manifest["ranks"])
    assert [(step["tokens"], step["context"]) for step in steps[:2]] in ([(3, 3)] * 2, [(6, 6)] * 2)
    assert len(run.step_logs) >= 4  # the front end and the detokenizer, or the engine core, have one too
    assert "model_runner.sample" in run.timeline.spans


ACTORS = """
    import json, sys, ray

    @ray.remote
    class Replica:
        def generate(self, steps):
            import torch
            model = torch.nn.Embedding(9, 4)
            for length in [3] + [1] * steps:
                model(torch.zeros(1, length, dtype=torch.long))

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
    variables = json.loads(sys.argv[1])
    replicas = [
        Replica.options(runtime_env={"env_vars": variables | {"RANK": str(rank), "WORLD_SIZE": "2"}}).remote()
        for rank in range(2)
    ]
    ray.get([replica.generate.remote(6) for replica in replicas])
    for replica in replicas:
        ray.kill(replica)
"""


def test_ray_actors_need_only_env_and_finish(project):
    run = RunFolder(project.path / "run")
    variables = project.run("gpuprof", "env", "--json", "-o", run.directory, "--capture=decode:2").stdout
    project.write("main.py", ACTORS)
    project.run(BIN / "python", "main.py", variables, **loopback_environment("", RAY_USAGE_STATS_ENABLED="0"))
    assert run.gpuprof("finish").stderr == run.gpuprof("finish").stderr
    assert run.captured() == [("complete", [2, 3])] * 2 and len(run.manifest["merges"]) == 1
    assert len(run.timeline.slices("step")) == 14
    assert json.loads(variables)["GPUPROF_DIR"] == str(run.directory)


def test_a_triton_compilation_is_a_pause(project):
    project.write(
        "main.py",
        """
        import triton, triton.language as tl
        from triton.backends.compiler import GPUTarget

        @triton.jit
        def kernel(pointer):
            tl.store(pointer, 1.0)

        def step():  # it compiles for a GPU without needing one
            source = triton.compiler.ASTSource(kernel, {"pointer": "*fp32"})
            triton.compile(source, target=GPUTarget("cuda", 80, 32))

        step()
        """,
    )
    variables = sglang.environment("1.0.1", TRITON_CACHE_DIR=str(project.path / "cache"))
    run = project.profile("--step-function __main__:step", **variables)
    assert run.timeline.names("pause").count("triton.compile") == 1
