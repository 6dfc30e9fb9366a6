"""Real vLLM on a CPU."""

import json
from pathlib import Path

from tests.engines.servers import Server, free_port, loopback_environment, running

VERSION = "0.32.0"
CONNECTORS = Path(__file__).parent / "connectors"
CPU_OPTIONS = {
    "dtype": "bfloat16",
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 128 << 20,
}


def environment(**variables):
    own = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    own |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return loopback_environment(f"vllm-{VERSION}", [CONNECTORS], **own | variables)


class VllmServer(Server):
    def generate(self, prompts, new_tokens, replica=None):
        body = {"prompt": prompts, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        reply = json.loads(self.call("/v1/completions", body, **headers))
        return [choice["text"] for choice in reply["choices"]]


def serving(model, folder, flags=(), launcher=(), **variables):
    port = free_port()
    options = [f"--{name.replace('_', '-')}={value}" for name, value in CPU_OPTIONS.items()]
    options += [f"--model={model}", "--enforce-eager", "--host=127.0.0.1", f"--port={port}", *flags]
    # This build's `vllm` command crashes; the module starts the same server.
    command = [*launcher, "python", "-m", "vllm.entrypoints.openai.api_server", *options]
    return running(
        VllmServer, command, environment(**variables), folder, port, "Application startup complete"
    )
