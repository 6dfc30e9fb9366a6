"""Requests with a known trouble, sent to a real engine, beside what its client and the engine itself say."""

import json
import random
import re
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tests.engines import sglang, vllm
from tests.engines.modes import together
from tests.support.programs import RunFolder

LIMIT = 4
FORWARD = [
    "sglang.srt.model_executor.model_runner:ModelRunner.forward",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner.execute_model",
]
TOKENIZE = [
    "sglang.srt.managers.tokenizer_manager:TokenizerManager._tokenize_one_request",
    "vllm.v1.engine.input_processor:InputProcessor.assign_request_id",
]


@dataclass
class Sent:
    id: str
    prompt_tokens: int
    output_tokens: int
    client_ms: float
    engine_ms: float | None = None
    engine_ttft_ms: float | None = None
    cached_tokens: int | None = None
    cause: str | None = None  # that was injected
    reason: str | None = None


class Trials:
    UNRESERVED: ClassVar = {}

    def __init__(self, server, folder):
        self.server, self.folder, self.sent = server, folder, []
        self._random = random.Random(0)

    def alone(self):
        return self.send(self._random.randrange(3, 60), 12)

    def queueing(self):
        sent = together(*[partial(self.send, 8, 12)] * (5 * LIMIT))
        self._expect(max(sent, key=lambda one: one.client_ms), "queued", "limit")

    def long_prefills(self):
        def others():
            time.sleep(0.05)
            return [self.send(200, 1) for _ in range(4)]

        self._expect(together(partial(self.send, 5, 40), others)[0], "other_prefills")

    def preemption(self):
        sent = together(*[partial(self.send, 50, 200, **self.UNRESERVED)] * 3)
        self._expect(max(sent, key=lambda one: one.client_ms), "preempted")

    def full_cache(self):
        sent = together(*[partial(self.send, 190, 50)] * 3)
        self._expect(max(sent, key=lambda one: one.client_ms), "queued", "cache")

    def collection(self):
        (self.folder / "collect").touch()
        self._expect(self.send(8, 20), "stalled", "gc")

    def slow_front_end(self):
        (self.folder / "tokenize-slowly").touch()
        self._expect(self.send(8, 20), "front_end")

    def each_trouble(self):
        for trouble in (
            self.queueing,
            self.long_prefills,
            self.preemption,
            self.full_cache,
            self.collection,
            self.slow_front_end,
        ):
            trouble()

    def send(self, prompt_tokens, output_tokens, **fields):
        prompt, began_s = [self._random.randrange(10, 500) for _ in range(prompt_tokens)], time.monotonic()
        sent = Sent(
            **self._call(prompt, output_tokens, **fields), client_ms=1e3 * (time.monotonic() - began_s)
        )
        self.sent.append(sent)
        return sent

    def _expect(self, sent, cause, reason=None):
        sent.cause, sent.reason = cause, reason


class SglangTrials(Trials):
    UNRESERVED: ClassVar = {"ignore_eos": False}  # or it sets room aside for all of the output

    def streamed(self):
        return self.send(20, 12, stream=True)

    def _call(self, prompt, output_tokens, ignore_eos=True, **fields):
        sampling = {"temperature": 0, "max_new_tokens": output_tokens, "ignore_eos": ignore_eos}
        reply = self.server.call("/generate", {"input_ids": prompt, "sampling_params": sampling, **fields})
        meta = _last_json(reply)["meta_info"]
        return {
            "id": meta["id"],
            "prompt_tokens": meta["prompt_tokens"],
            "output_tokens": meta["completion_tokens"],
            "cached_tokens": meta["cached_tokens"],
            "engine_ms": 1e3 * meta["e2e_latency"],
            "engine_ttft_ms": 1e3 * meta.get("first_token_latency", 0) or None,
        }


class VllmTrials(Trials):
    """Its figures are totals, so they are known only for a request that ran alone."""

    def alone(self):
        before, sent = self._totals_ms(), super().alone()
        sent.engine_ms, sent.engine_ttft_ms = (b - a for a, b in zip(before, self._totals_ms(), strict=True))
        return sent

    def streamed(self):
        return self.send(20, 12, stream=True, stream_options={"include_usage": True})

    def _totals_ms(self):
        metrics = self.server.call("/metrics").decode()
        names = "e2e_request_latency", "time_to_first_token"
        return [
            1e3 * float(re.search(rf"^vllm:{name}_seconds_sum\S* (\S+)", metrics, re.MULTILINE)[1])
            for name in names
        ]

    def _call(self, prompt, output_tokens, **fields):
        body = {"prompt": prompt, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True, **fields}
        reply = _last_json(self.server.call("/v1/completions", body))
        usage = reply["usage"]
        return {
            "id": f"{reply['id']}-0",
            "prompt_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
        }


def _last_json(reply):
    return json.loads(re.findall(rb"^(?:data: )?(\{.*)", reply, re.MULTILINE)[-1])


@contextmanager
def trials_on(engine, model, folder, flags=()):
    """`engine` is vllm, or a version of SGLang. Yields the trials and their run."""
    run = RunFolder(folder / "run")
    probes = "version = 1\n"
    for places, hook in ((FORWARD, "before_forward"), (TOKENIZE, "before_tokenizing")):
        own = [at for at in places if at.startswith("vllm") == (engine == "vllm")]
        probes += f'[[probe]]\nat = {own}\nspan = false\nbefore = "tests.engines.stand_ins.troubles:{hook}"\n'
    (folder / "troubles.toml").write_text(probes)
    launcher = ["gpuprof-run", "-o", run.directory, "--probes=troubles.toml"]
    if engine == "vllm":
        own = [f"--max-num-seqs={LIMIT}", "--num-gpu-blocks-override=6", "--no-enable-prefix-caching"]
        kind, serving = VllmTrials, vllm.serving(model, folder, [*own, *flags], launcher)
    else:
        own = [
            f"--max-running-requests={LIMIT}",
            "--max-total-tokens=560",
            "--schedule-conservativeness=0.01",
            "--enable-metrics",
        ]
        kind, serving = SglangTrials, sglang.serving(engine, model, folder, [*own, *flags], launcher)
    with serving as server:
        yield kind(server, folder), run


def found_by_id(run):
    return {one["id"]: one for one in run.json("requests", "--slowest=10000")["requests"]}


def has_its_counts(sent, found):
    is_cached_alike = sent.cached_tokens in (None, found["cached_tokens"]) or found["preemptions"] > 0
    return is_cached_alike and (found["prompt_tokens"], found["output_tokens"], found["finish"]) == (
        sent.prompt_tokens,
        sent.output_tokens,
        "finished",
    )


def is_close(ours_ms, engine_ms):
    return abs(ours_ms - engine_ms) <= max(2, 0.02 * engine_ms)


def has_its_cause(sent, found):
    return found["cause"] == sent.cause and sent.reason in (None, found["reason"])
