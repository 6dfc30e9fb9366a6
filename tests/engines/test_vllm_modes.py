"""Real vLLM in the modes that production uses. The right counts are those of its own metrics."""

import json
from functools import partial

import pytest

from gpuprof_auto.rundir.step_log import CACHE_FULL
from tests.engines import vllm
from tests.engines.modes import logs_by_rank, of_stage, pauses, pieces_and_steps, together, variant
from tests.support.programs import RunFolder

pytestmark = pytest.mark.engines


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


def serving(run, model, flags, windows, **variables):
    launcher = ["gpuprof-run", "-o", run.directory, "--profile-id=id", f"--capture={windows}"]
    return vllm.serving(model, run.directory.parent, flags, launcher, **variables)


def own_tokens(server, **labels):
    """Of prompts, and generated."""
    return [server.metric(f"vllm:{kind}_tokens_total", **labels) for kind in ("prompt", "generation")]


@pytest.mark.parametrize("method", ["ngram", pytest.param("draft_model", marks=pytest.mark.exhaustive)])
def test_speculation_with_mixed_chunks(method, run, tiny_llama):
    source = (
        {"prompt_lookup_max": 3, "prompt_lookup_min": 1} if method == "ngram" else {"model": str(tiny_llama)}
    )
    config = json.dumps({"method": method, "num_speculative_tokens": 3, **source})
    with serving(run, tiny_llama, [f"--speculative-config={config}"], "decode:5") as server:
        body = {"prompt": [[5, 6, 7] * 3, [7, 5, 6] * 50], "max_tokens": 60}
        if method == "ngram":  # so that some of the words that it looks up are right
            body["allowed_token_ids"] = [5, 6, 7]
        server.call("/v1/completions", body | {"temperature": 0, "ignore_eos": True})
        drafted, accepted = (
            server.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")
        )
        server.stop()

    (log,) = logs_by_rank(run)
    results = log.of_steps("results", log.steps)
    assert accepted > 0 and results["drafted"].sum() == drafted and run.warnings == []
    assert len(of_stage(log, "mixed")) > 0
    decodes = of_stage(log, "decode")
    assert (decodes["tokens"] == decodes["batch_size"] + log.of_steps("results", decodes)["drafted"]).all()
    # A chunk of the long prompt produces nothing, unless it is the last.
    unfinished = of_stage(log, "prefill", "mixed")["number"][:-1]
    sure = log.steps["batch_size"].astype(int) - [number in unfinished for number in log.steps["number"]]
    assert (results["produced"] - sure)[results["drafted"] > 0].sum() == accepted


@pytest.mark.exhaustive
def test_preemption(run, tiny_llama):
    flags = ["--num-gpu-blocks-override=4", "--no-enable-prefix-caching"]
    with serving(run, tiny_llama, flags, "decode:5") as server:
        server.generate([list(range(start, start + 100)) for start in (100, 300)], 60)
        prompt_tokens, generated = own_tokens(server)
        assert server.metric("vllm:num_preemptions_total") == 1
        server.stop()
    (log,) = logs_by_rank(run)
    # The last token of each is not fed. The preempted one's first 128 are fed twice.
    assert log.steps["tokens"].sum() == prompt_tokens + generated - 2 + 128
    assert not log.steps["follows_idle"][1:].any()
    decodes = of_stage(log, "decode")
    assert (decodes["tokens"] == decodes["batch_size"]).all()


def test_a_pipeline_with_one_request(run, tiny_llama):
    with serving(run, tiny_llama, ["--pipeline-parallel-size=2"], "decode:20") as server:
        for _ in range(2):
            server.generate([[5, 6, 7]], 30)
        prompt_tokens, generated = own_tokens(server)
        server.stop()
    assert pieces_and_steps(run) == [(1, list(range(2, 22)))] * 2 and run.warnings == []
    for log in logs_by_rank(run):
        assert (of_stage(log, "prefill")["tokens"].sum(), len(log.steps)) == (prompt_tokens, generated)
        assert not of_stage(log, "decode")["follows_idle"].any() and not len(pauses(log, CACHE_FULL))
        assert log.steps["context"][:30].tolist() == list(range(3, 33))


def test_a_decode_server_whose_requests_wait_for_their_cache(run, tiny_llama):
    connector = {"kv_connector": "SlowConnector", "kv_connector_module_path": "slow_connector"}
    config = json.dumps(connector | {"kv_role": "kv_consumer"})
    with serving(run, tiny_llama, [f"--kv-transfer-config={config}"], "decode:15") as server:
        # The second joins while the first decodes. The third is ready only after both have ended.
        server.generate([list(range(10, 10 + length)) for length in (5, 10, 200)], 20)
        generated = own_tokens(server)[1]
        server.stop()
    (rank,), (log,) = run.manifest["ranks"], logs_by_rank(run)
    assert (rank["label"], rank["tokens"], run.warnings) == ("decode-TP-0", {"decode": generated}, [])
    assert log.steps["batch_size"].max() == 2 and not log.steps["follows_idle"][1:].any()
    wait, before, after = pauses(log, CACHE_FULL)[-1], log.steps[-21], log.steps[-20]
    assert before["end_ns"] < wait["start_ns"] < wait["end_ns"] < after["start_ns"]
    assert pieces_and_steps(run) == [(1, list(range(1, 16)))]


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_experts", [False, True])
def test_data_parallel_replicas(has_experts, run, tiny_llama, tmp_path):
    experts = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 4}
    model = variant(tiny_llama, tmp_path / "model", **experts if has_experts else {})
    with serving(run, model, ["--data-parallel-size=2", "--load-format=dummy"], "decode:8") as server:
        server.generate([[5, 6, 7]], 40, replica=0)
        together(*(partial(server.generate, [[8, 9]], 10, replica) for replica in (0, 1)))
        counted = [own_tokens(server, engine=replica) for replica in (0, 1)]
        server.stop()

    logs = logs_by_rank(run)
    for log, (prompt_tokens, generated) in zip(logs, counted, strict=True):
        assert of_stage(log, "prefill")["tokens"].sum() == prompt_tokens
        assert log.steps["batch_size"].sum() == generated
    if has_experts:
        busy, light = (log.steps[:50] for log in logs)
        assert not light["batch_size"][:40].any()
        assert (busy["start_ns"] < light["end_ns"]).all() and (light["start_ns"] < busy["end_ns"]).all()
        assert pieces_and_steps(run) == [(1, list(range(1, 9)))] * 2
    else:
        assert [len(log.steps) for log in logs] == [50, 10]
        assert pieces_and_steps(run) == [(1, list(range(2, 10)))] * 2
