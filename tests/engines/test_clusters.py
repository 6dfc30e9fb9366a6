"""Real engines whose workers do not inherit from a launcher."""

import subprocess
import tempfile
from contextlib import contextmanager
from secrets import token_hex

import psutil
import pytest

from tests.engines import sglang, vllm
from tests.engines.servers import free_port
from tests.support.programs import RunFolder, eventually

pytestmark = pytest.mark.engines


def with_sglang(model, folder, flags, launcher):
    with sglang.serving("1.0.1", model, folder, flags, launcher) as server:
        yield lambda: server.generate([5, 6, 7], 8)
        server.stop()


def with_vllm(model, folder, flags, launcher):
    with vllm.serving(model, folder, flags, launcher) as server:
        yield lambda: server.generate([[5, 6, 7]], 8)
        server.stop()


SERVERS = {"sglang": contextmanager(with_sglang), "vllm": contextmanager(with_vllm)}
ON_RAY = {"sglang": ["--use-ray"], "vllm": ["--distributed-executor-backend=ray"]}


def assert_whole(run):
    (rank,) = run.manifest["ranks"]
    assert (rank["steps"]["prefill"], run.warnings) == (1, [])
    assert run.trace("*-DECODE").steps == ["step[DECODE bs=1]"] * 3
    assert [(one["prompt_tokens"], one["output_tokens"]) for one in run.json("requests")["requests"]] == [
        (3, 8)
    ]


@pytest.mark.parametrize("engine", ["vllm", pytest.param("sglang", marks=pytest.mark.exhaustive)])
def test_the_plug_in_needs_only_the_variables(engine, tiny_llama, tmp_path):
    run = RunFolder(tmp_path / "run")
    variables = ["env", f"GPUPROF_DIR={run.directory}", "GPUPROF_CAPTURE=decode:3"]
    with SERVERS[engine](tiny_llama, tmp_path, [], variables) as generate:
        generate()
    run.gpuprof("finish")
    assert_whole(run)


@contextmanager
def ray_cluster(environment, folder):
    """Gives the variables for a program that uses it."""
    address, log = f"127.0.0.1:{free_port()}", folder / "ray.log"
    search_path = f"{sglang.STAND_INS / 'ray_node'}:{environment['PYTHONPATH']}"
    variables = {"PYTHONPATH": search_path, "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": token_hex(32)}
    command = [
        "ray",
        "start",
        "--head",
        "--block",
        "--num-cpus=2",
        "--num-gpus=1",
        "--include-dashboard=false",
    ]
    command += ["--node-ip-address=127.0.0.1", f"--port={address[10:]}", f"--object-store-memory={10**8}"]
    command += ["--min-worker-port=31000", "--max-worker-port=31999"]  # it refuses a --port among these
    with tempfile.TemporaryDirectory() as short_path, log.open("w") as output:  # it holds Unix sockets
        node = subprocess.Popen(
            [*command, f"--temp-dir={short_path}"],
            env=environment | variables | {"PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            eventually(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
            assert node.poll() is None, log.read_text()
            yield [f"{name}={value}" for name, value in (variables | {"RAY_ADDRESS": address}).items()]
        finally:
            node.terminate()
            node.wait()


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", SERVERS)
def test_workers_on_a_running_ray_cluster_get_the_settings(engine, tiny_llama, tmp_path):
    run = RunFolder(tmp_path / "run")
    environment = vllm.environment() if engine == "vllm" else sglang.environment("1.0.1")
    with ray_cluster(environment, tmp_path) as variables:
        launcher = ["env", *variables, "gpuprof-run", "-o", run.directory, "--capture=decode:3"]
        with SERVERS[engine](tiny_llama, tmp_path, ON_RAY[engine], launcher) as generate:
            generate()
            (worker,) = run.status()
            assert "raylet" in psutil.Process(worker["pid"]).parent().name()
    assert_whole(run)
