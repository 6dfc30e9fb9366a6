"""Real, unmodified vLLM under gpuprof-run."""

from collections import Counter

import pytest

from tests.engines import vllm
from tests.support import perfetto
from tests.support.answers import decode_bytes, unnamed_share_of_startup
from tests.support.models import MULTIPLIED_WEIGHTS
from tests.support.programs import RunFolder

pytestmark = pytest.mark.engines

WINDOWS = "--capture=prefill:1,decode:3,mixed:1"
FORWARD = ["worker.execute_model", "model_runner.execute_model", "model_runner.prepare_inputs"]
SAMPLING = ["worker.sample_tokens", "model_runner.sample"]

# The long prompt takes two steps, and its second chunk runs beside the short one's decoding.
OFFLINE = f"""
    import sys
    from vllm import LLM, SamplingParams

    if __name__ == "__main__":
        llm = LLM(sys.argv[1], enforce_eager="compile" not in sys.argv, **{vllm.CPU_OPTIONS})
        prompts = [dict(prompt_token_ids=list(range(10, 10 + n))) for n in (1, 90)]
        for reply in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)):
            print("REPLY", reply.outputs[0].token_ids)
"""


def replies(result):
    return [line for line in result.stdout.splitlines() if line.startswith("REPLY")]


@pytest.mark.parametrize("mode", ["eager", pytest.param("compile", marks=pytest.mark.exhaustive)])
def test_offline(project, tiny_llama, mode):
    project.write("main.py", OFFLINE)
    command = ("python", "main.py", tiny_llama, mode)
    # In one process, so that both prompts are there for the first step.
    variables = vllm.environment(
        VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CACHE_ROOT=str(project.path / "cache")
    )
    run = project.profile(f"{WINDOWS} --layers 4", *command, **variables)
    assert replies(run) == replies(project.run(*command, **variables)) and len(replies(run)) == 2

    manifest = run.manifest
    assert (manifest["engines"]["vllm"], manifest["probes"]["missing"], run.warnings) == (
        vllm.VERSION,
        [],
        [],
    )
    assert run.captured() == [("complete", [1]), ("complete", [3, 4, 5]), ("complete", [2])]
    assert run.trace("*-EXTEND").steps == ["step[EXTEND bs=2 toks=64]"]
    assert run.trace("*-MIXED").steps == ["step[MIXED bs=2]"]
    decode = run.trace("*-DECODE")
    assert decode.steps == ["step[DECODE bs=2]"] * 3
    counts = Counter(decode.spans)
    assert [counts[name] for name in FORWARD + SAMPLING] == [3] * 5
    assert counts["model.layers.1.self_attn"] == (3 if mode == "eager" else 0)
    phases = ["init_distributed", "load_weights", "measure_memory", "memory_pool", "warm_up"]
    found = [phase["name"].removeprefix("startup.") for phase in manifest["phases"]]
    assert [name for name in found if name not in ("configure", "load_tokenizer")] == phases
    assert decode_bytes(run) == pytest.approx(2 * MULTIPLIED_WEIGHTS, rel=0.04)


def test_server_with_two_ranks_keeps_its_captures_through_a_shutdown(tiny_llama, tmp_path, nvtx_listener):
    def traffic(server):
        alone = server.generate([[5, 6, 7]], 4)
        # However these two arrive, the long one has a chunk left while the short one decodes.
        return alone + server.generate([[8], list(range(10, 200))], 30)

    flags = ["--tensor-parallel-size=2"]
    with vllm.serving(tiny_llama, tmp_path, flags) as bare:
        expected = traffic(bare)
    run = RunFolder(tmp_path / "run")
    launcher = ["gpuprof-run", "-o", run.directory, "--profile-id=id", "--nvtx=scheduler", WINDOWS]
    launcher.append("--capture=decode:500:start_step=30")
    with vllm.serving(tiny_llama, tmp_path, flags, launcher, **nvtx_listener.variables) as server:
        assert traffic(server)[0] == expected[0]
        server.stop()

    assert [(worker["rank"], worker["label"]) for worker in run.manifest["ranks"]] == [
        (0, "TP-0"),
        (1, "TP-1"),
    ]
    assert unnamed_share_of_startup(run) < 0.05
    captured = run.captured()
    assert captured[:4] == captured[4:] and captured[:2] == [("complete", [1]), ("complete", [2, 3, 4])]
    assert [status for status, _ in captured[2:4]] == ["complete", "short"] and run.warnings == []
    for rank in ("TP-0", "TP-1"):
        assert run.trace(f"id-{rank}-EXTEND").steps == ["step[EXTEND bs=1 toks=3]"]
        assert run.trace(f"id-{rank}-DECODE").steps == ["step[DECODE bs=1]"] * 3
        assert run.trace(f"id-{rank}-MIXED").steps == ["step[MIXED bs=2]"]
    assert captured[3][1][-1] == sum(run.manifest["ranks"][0]["steps"].values())
    merged = run.directory / "merged-id-DECODE.trace.json.gz"
    assert perfetto.query(merged, "select count(*) n from slice where name glob 'step[[]*'") == [[(6,)]]
    in_engine = {(found.name, found.parent) for found in nvtx_listener.ranges()}
    assert in_engine >= {
        ("scheduler.schedule", "engine.step"),
        ("scheduler.update_from_output", "engine.step"),
    }
