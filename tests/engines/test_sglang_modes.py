"""Real SGLang in the modes that production uses. The right counts are those of its own metrics."""

import re
from functools import partial

import pytest

from tests.engines import sglang
from tests.engines.modes import logs_by_rank, of_stage, pieces_and_steps, together, variant
from tests.engines.servers import traffic
from tests.support.programs import RunFolder

pytestmark = pytest.mark.engines


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


def serving(run, model, flags, windows, **variables):
    launcher = ["gpuprof-run", "-o", run.directory, "--profile-id=id", f"--capture={windows}"]
    flags = ["--enable-metrics", *flags.split()]
    return sglang.serving("1.0.1", model, run.directory.parent, flags, launcher, **variables)


def own_tokens(server, **labels):
    """Of prompts and of decode steps, once the scheduler has taken in its last result."""
    server.call("/flush_cache?timeout=60", {})
    count = partial(server.metric, "sglang:realtime_tokens_total", **labels)
    return [count(mode="prefill_compute"), count(mode="decode")]


def since(before, after):
    return [late - early for early, late in zip(before, after, strict=True)]


def logged_tokens(log):
    return [of_stage(log, stage)["tokens"].sum() for stage in ("prefill", "decode")]


def test_data_parallel_attention_with_mixed_chunks_and_retraction(run, tiny_llama, tmp_path):
    qwen = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 64}
    model = variant(tiny_llama, tmp_path / "qwen", **qwen)
    flags = "--tp=2 --attn-dp-size=2 --load-format=dummy --enable-mixed-chunk --chunked-prefill-size=64"
    retraction = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "17"}
    with serving(run, model, flags, "prefill:1,decode:10", **retraction) as server:
        server.call("/health_generate")
        before = [own_tokens(server, dp_rank=rank) for rank in (0, 1)]
        server.generate([5, 6, 7, 8, 9], 14, routed_dp_rank=0)
        long = [list(range(start, start + 70)) for start in (100, 200, 300)]
        together(
            *(partial(server.generate, prompt, 30, routed_dp_rank=0) for prompt in long),
            partial(server.generate, [11, 12, 13], 4, routed_dp_rank=1),
        )
        with traffic(partial(server.generate, [21, 22], 40, routed_dp_rank=1), clients=1):
            run.gpuprof("capture", "decode:5", "--profile-id=live")
        counted = [since(before[rank], own_tokens(server, dp_rank=rank)) for rank in (0, 1)]
        assert server.metric("sglang:num_retracted_requests_total") > 0
        server.stop()

    busy, light = logs = logs_by_rank(run)
    assert run.warnings == [] and busy.steps["number"].tolist() == light.steps["number"].tolist()
    assert (busy.steps["start_ns"][:-1] < light.steps["start_ns"][1:]).all()
    assert (light.steps["start_ns"][:-1] < busy.steps["start_ns"][1:]).all()
    assert busy.steps["follows_idle"].tolist() == light.steps["follows_idle"].tolist()
    assert busy.steps["tokens"][:3].tolist() == [5, 1, 1]
    assert of_stage(light, "other")["number"][:14].tolist() == list(range(1, 15))
    mixed_in = list(map(int, re.findall(r"mixed in (\d+) decode", server.log.read_text())))
    assert len(of_stage(busy, "mixed")) == len(mixed_in) > 0
    counted[0][0] += sum(mixed_in)
    for log, (prompt_tokens, decode_tokens) in zip(logs, counted, strict=True):
        assert set(of_stage(log, "other")[["batch_size", "tokens"]].tolist()) == {(0, 0)}
        assert of_stage(log, "prefill", "mixed")["tokens"].sum() == prompt_tokens
        assert of_stage(log, "decode")["tokens"].sum() == decode_tokens

    assert pieces_and_steps(run, id="id", stage="prefill") == [(1, [1])] * 2
    assert pieces_and_steps(run, id="id", stage="decode") == [(1, list(range(2, 12)))] * 2
    one, other = pieces_and_steps(run, id="live")
    assert one == other
    assert "Drain" not in run.gpuprof("ranks", expect=None).stdout


@pytest.mark.exhaustive
def test_data_parallel_replicas(run, tiny_llama):
    with serving(run, tiny_llama, "--dp-size=2", "decode:5") as server:
        before = [own_tokens(server, dp_rank=rank) for rank in (0, 1)]
        server.generate([5, 6, 7], 30, routed_dp_rank=0)
        server.generate([8, 9], 10, routed_dp_rank=1)
        counted = [since(before[rank], own_tokens(server, dp_rank=rank)) for rank in (0, 1)]
        server.stop()
    assert [logged_tokens(log) for log in logs_by_rank(run)] == counted == [[3, 29], [2, 9]]
    assert [rank["steps"].get("other") for rank in run.manifest["ranks"]] == [None, None]
    assert pieces_and_steps(run) == [(1, [2, 3, 4, 5, 6])] * 2


@pytest.mark.exhaustive
def test_a_pipeline_with_one_request(run, tiny_llama):
    with serving(run, tiny_llama, "--pp-size=2", "decode:20") as server:
        before = own_tokens(server, pp_rank=0)
        server.generate([5, 6, 7], 30)
        counted = since(before, own_tokens(server, pp_rank=0))
        server.stop()
    for log in logs_by_rank(run):
        assert logged_tokens(log) == counted and not log.steps["follows_idle"][1:].any()
    assert pieces_and_steps(run) == [(1, list(range(2, 22)))] * 2


def test_a_decode_server(run, tiny_llama):
    flags = "--disaggregation-mode=decode --disaggregation-transfer-backend=fake"
    flags += " --disaggregation-decode-retraction-backup=cpu_tensor"  # its default needs CUDA
    with serving(run, tiny_llama, flags, "decode:5") as server:
        before = own_tokens(server)
        # That host is SGLang's word for no transfer, as in its own warm-up. Nothing connects to it.
        generate = partial(server.generate, bootstrap_host="2.2.2.2", bootstrap_port=1)
        together(*(partial(generate, [5, 6, room], 20, bootstrap_room=room) for room in (7, 8)))
        counted = since(before, own_tokens(server))
        server.stop()
    (rank,), (log,) = run.manifest["ranks"], logs_by_rank(run)
    assert (rank["role"], rank["label"], list(rank["steps"])) == ("decode", "decode-TP-0", ["decode"])
    assert logged_tokens(log) == counted and run.warnings == []
    assert len(run.trace("id-decode-TP-0-DECODE").steps) == 5


@pytest.mark.exhaustive
def test_the_warm_up_of_the_rust_server_is_no_step(run, tiny_llama):
    with serving(run, tiny_llama, "", "prefill:1", SGLANG_RUST_SERVER="1") as server:
        server.call("/health_generate")
        server.generate([5, 6, 7, 8, 9], 8)
        server.generate([20, 21, 22], 8)
        server.stop()
    assert run.trace().steps == ["step[EXTEND bs=1 toks=5]"]
    assert run.manifest["ranks"][0]["tokens"] == {"prefill": 8, "decode": 14}
