"""Real SGLang on a CPU: its environment, and a server to talk to."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.engines.downloads import ENVIRONMENTS
from tests.support.programs import clean_environment

STAND_INS = Path(__file__).parent / "stand_ins"
ADMIN_KEY = "admin-key-of-a-test"
CPU_OPTIONS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "max_total_tokens": 2048,
    "context_length": 512,
}


def environment(version, ranks=1, **variables):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through tests/engines/loopback.sh"
    home = ENVIRONMENTS / f"sglang-{version}"
    models = next(home.glob("lib/*/site-packages/sglang/srt/models"))
    unused_models = {path.stem for path in models.iterdir()} - {"llama"}  # importing them all takes long
    return clean_environment(
        PATH=f"{home / 'bin'}:{os.environ['PATH']}",
        PYTHONPATH=f"{STAND_INS}:{STAND_INS / home.name}:{ENVIRONMENTS.parent}",
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_CPU_OMP_THREADS_BIND="|".join([str(_own_core())] * ranks),
        SGLANG_DISABLED_MODEL_ARCHS=",".join(sorted(unused_models)),
        SGLANG_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        TORCHDYNAMO_DISABLE="1",  # or the first --tp 2 step compiles C++
        HF_HUB_OFFLINE="1",
        no_proxy="127.0.0.1",
        **variables,
    )


def _own_core():
    cores = sorted(os.sched_getaffinity(0))
    return cores[int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % len(cores)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log

    def call(self, path, body=None):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as reply:
            return reply.read()

    def generate(self, prompt_ids, new_tokens):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        reply = json.loads(self.call("/generate", {"input_ids": prompt_ids, "sampling_params": sampling}))
        return reply["output_ids"][-new_tokens:]

    def wait_for(self, text, seconds=400):
        deadline = time.monotonic() + seconds
        while text not in self.log.read_text(errors="replace"):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-5000:]
            time.sleep(0.2)

    def stop(self):
        self.process.terminate()
        return self.process.wait(120)


@contextmanager
def serving(version, model, folder, flags=(), launcher=(), **variables):
    """The server, past its own warm-up."""
    needs_a_gpu = version == "0.5.4" and "--pp-size=2" in flags
    entry = [STAND_INS / "pipeline_server.py"] if needs_a_gpu else ["-m", "sglang.launch_server"]
    port = free_port() % 20000 + 10000  # SGLang derives other ports by adding to it
    options = [f"--{name.replace('_', '-')}={value}" for name, value in CPU_OPTIONS.items()]
    options += [
        f"--model-path={model}",
        "--skip-tokenizer-init",
        "--host=127.0.0.1",
        f"--port={port}",
        *flags,
    ]
    if not version.startswith("0."):
        options += ["--admin-api-key", ADMIN_KEY]
    axes = ("--tp",) if version.startswith("0.") else ("--tp", "--pp", "--dp")  # that get a core each
    ranks = 2 if any(flag.startswith(axes) for flag in flags) else 1
    log = folder / f"server-{port}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*launcher, "python", *entry, *options],
            env=environment(version, ranks, **variables),
            cwd=folder,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        server = Server(process, port, log)
        server.wait_for("The server is fired up")
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
