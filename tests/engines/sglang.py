"""Real SGLang on a CPU: its environment, and a server to talk to."""

import json
import os
from pathlib import Path

from tests.engines.downloads import ENVIRONMENTS
from tests.engines.servers import ADMIN_KEY, Server, free_port, loopback_environment, running

STAND_INS = Path(__file__).parent / "stand_ins"
CPU_OPTIONS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "max_total_tokens": 2048,
    "context_length": 512,
}


def environment(version, ranks=1, **variables):
    name = f"sglang-{version}"
    models = next((ENVIRONMENTS / name).glob("lib/*/site-packages/sglang/srt/models"))
    unused_models = {path.stem for path in models.iterdir()} - {"llama", "qwen3"}  # importing all takes long
    return loopback_environment(
        name,
        [STAND_INS, STAND_INS / name],
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_CPU_OMP_THREADS_BIND="|".join([str(_own_core())] * ranks),
        SGLANG_DISABLED_MODEL_ARCHS=",".join(sorted(unused_models)),
        SGLANG_HOST_IP="127.0.0.1",
        TORCHDYNAMO_DISABLE="1",  # or the first --tp 2 step compiles C++
        **variables,
    )


def _own_core():
    cores = sorted(os.sched_getaffinity(0))
    return cores[int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % len(cores)]


class SglangServer(Server):
    def generate(self, prompt_ids, new_tokens, **fields):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        body = {"input_ids": prompt_ids, "sampling_params": sampling, **fields}
        return json.loads(self.call("/generate", body))["output_ids"][-new_tokens:]


def serving(version, model, folder, flags=(), launcher=(), **variables):
    """The server, past its own warm-up."""
    needs_a_gpu = version == "0.5.4" and "--pp-size=2" in flags
    entry = [STAND_INS / "pipeline_server.py"] if needs_a_gpu else ["-m", "sglang.launch_server"]
    if "--attn-dp-size=2" in flags:
        entry = [STAND_INS / "attention_server.py"]
    port = free_port()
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
    command, variables = [*launcher, "python", *entry, *options], environment(version, ranks, **variables)
    return running(SglangServer, command, variables, folder, port, "The server is fired up")
