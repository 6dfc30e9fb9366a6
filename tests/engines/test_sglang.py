"""Real, unmodified SGLang under gpuprof-run."""

import functools
import json
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest

from gpuprof_auto import engines
from tests.engines import sglang
from tests.engines.downloads import SMOL_MODEL
from tests.support import perfetto
from tests.support.answers import decode_bytes, unnamed_share_of_startup
from tests.support.models import MULTIPLIED_WEIGHTS
from tests.support.nvtx import COLORS
from tests.support.programs import RunFolder

pytestmark = pytest.mark.engines

VERSIONS = ["1.0.1", pytest.param("0.5.4", marks=pytest.mark.exhaustive)]
STAGE_COLORS = {
    "scheduler.recv_requests": "blue",
    "scheduler.process_input_requests": "purple",
    "scheduler.get_next_batch_to_run": "green",
    "scheduler.run_batch": "red",
    "scheduler.process_batch_result": "cyan",
}
SGLANG_FILES = {path.name for path in Path(engines.__file__).parent.glob("sglang*")}
# The server's warm-up prompt has three tokens, and its health check one.
PROMPTS = [[5, 6, 7, 8, 9], [21, 22, 23, 24, 25, 26, 27], [31, 32, 33, 34]]


def launcher(directory, options):
    return ["gpuprof-run", "-o", str(directory), "--profile-id=id", *options.split()]


def steps_of(run):
    return {c["file"]: [step["number"] for step in c["steps"]] for c in run.manifest["captures"]}


@pytest.fixture(scope="module")
def bare_tokens(tiny_llama, tmp_path_factory):
    @functools.cache
    def ask(version, *flags):
        with sglang.serving(version, tiny_llama, tmp_path_factory.mktemp("bare"), flags) as server:
            return [server.generate(prompt, 10) for prompt in PROMPTS]

    return ask


LAYOUTS = {
    "--disable-overlap-schedule": ["TP-0"],
    "--tp=2": ["TP-0", "TP-1"],
    "--pp-size=2": ["TP-0-PP-0", "TP-0-PP-1"],
}


def copy_into_another_package(site):
    """It leaves a file once it is imported, and makes the built-in hooks fail to import."""
    shutil.copytree(
        Path(engines.__file__).parent, site / "elsewhere", ignore=lambda _, names: {*names} - SGLANG_FILES
    )
    (site / "elsewhere/__init__.py").write_text(
        "import sys; sys.modules['gpuprof_auto.engines'] = None; open('imported-elsewhere', 'w').close()"
    )
    (metadata := site / "elsewhere-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: elsewhere\nVersion: 1")
    (metadata / "entry_points.txt").write_text("[gpuprof_auto.engines]\nsglang = elsewhere:sglang.toml")


@pytest.mark.parametrize(
    ("version", "flags", "ranks", "package"),
    [
        ("0.5.4", [], ["TP-0"], "built in"),
        *[
            pytest.param("0.5.4", [flag], ranks, "built in", marks=pytest.mark.exhaustive)
            for flag, ranks in LAYOUTS.items()
        ],
        ("1.0.1", [], ["TP-0"], "built in"),
        *[("1.0.1", [flag], ranks, "built in") for flag, ranks in LAYOUTS.items()],
        pytest.param("1.0.1", ["--tp=2"], LAYOUTS["--tp=2"], "another", marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_server_gives_the_same_tokens_and_exactly_the_steps_asked_for(
    version, flags, ranks, package, bare_tokens, tiny_llama, tmp_path
):
    expected_tokens = bare_tokens(version, *(flags if len(ranks) > 1 else []))  # splitting changes rounding
    assert len({token for tokens in expected_tokens for token in tokens}) > 10

    run = RunFolder(tmp_path / "run")
    windows = "prefill:2,decode:5,decode:2:start_step=30:repeat=20"
    if package == "another":
        copy_into_another_package(tmp_path / "site")
    search_path = f"PYTHONPATH={tmp_path / 'site'}:{sglang.environment(version)['PYTHONPATH']}"
    launch = ["env", search_path, *launcher(run.directory, f"--capture {windows}")]
    with sglang.serving(version, tiny_llama, tmp_path, flags, launch) as server:
        server.call("/health_generate")
        tokens = [server.generate(prompt, 10) for prompt in PROMPTS]
        server.generate([41, 42], 60)
        server.wait_for(f"wrote id_21-{ranks[-1]}-DECODE")
        server.call("/health_generate")
        assert len(server.generate([51, 52], 3)) == 3
        server.stop()

    assert tokens == expected_tokens
    assert (tmp_path / "imported-elsewhere").exists() == (package == "another")
    manifest = run.manifest
    assert manifest["engines"]["sglang"] == version
    assert (manifest["probes"]["missing"], manifest["warnings"]) == ([], [])
    assert [(worker["rank"], worker["label"]) for worker in manifest["ranks"]] == list(enumerate(ranks))
    assert Counter(capture["status"] for capture in manifest["captures"]) == {"complete": 22 * len(ranks)}
    assert f"sglang {version}: " in server.log.read_text()
    assert sglang.ADMIN_KEY not in json.dumps(manifest)
    for number in range(len(ranks)):
        phases = [phase["name"] for phase in manifest["phases"] if phase["rank"] == number]
        assert phases[0] == "startup.load_tokenizer"
        assert phases[1:4] == ["startup.init_distributed", "startup.load_weights", "startup.memory_pool"]
    assert ("startup.warm_up", None) in [(phase["name"], phase["rank"]) for phase in manifest["phases"]]
    assert unnamed_share_of_startup(run) < 0.05
    assert len(manifest["merges"]) == 22 * (len(ranks) > 1)
    for log in run.step_logs:  # the first prompt, and then one more token a step
        assert log.steps["context"][:6].tolist() in ([], [5, 6, 7, 8, 9, 10])
    if "--pp-size=2" not in flags:
        assert decode_bytes(run) == pytest.approx(2 * MULTIPLIED_WEIGHTS / len(ranks), rel=0.03)
    numbers = steps_of(run)
    for rank in ranks:
        assert run.trace(f"id-{rank}-EXTEND").steps == [
            "step[EXTEND bs=1 toks=5]",
            "step[EXTEND bs=1 toks=7]",
        ]
        assert numbers[f"id-{rank}-DECODE.trace.json.gz"] == [2, 3, 4, 5, 6]
        decode = run.trace(f"id-{rank}-DECODE")
        assert decode.steps == ["step[DECODE bs=1]"] * 5
        counts = Counter(decode.spans)
        for name in ("scheduler.run_batch", "worker.forward_batch_generation", "model_runner.forward"):
            assert counts[name] == 5, name
        if "--pp-size=2" not in flags:
            assert [counts[name] for name in [*STAGE_COLORS, "model_runner.sample"]] == [5] * 6
        assert "aten::linear" in decode.names("cpu_op")
        for repeat in range(2, 22):
            assert run.trace(f"id_{repeat}-{rank}-DECODE").steps == ["step[DECODE bs=1]"] * 2
            first_rank = numbers[f"id_{repeat}-{ranks[0]}-DECODE.trace.json.gz"]
            assert numbers[f"id_{repeat}-{rank}-DECODE.trace.json.gz"] == first_rank
    for stage, count in (("EXTEND", 2), ("DECODE", 5)):
        trace = run.trace(f"id-{ranks[-1]}-{stage}").path
        assert perfetto.query(trace, "select count(*) n from slice where name glob 'step[[]*'") == [
            [(count,)]
        ]


OFFLINE = f"""
    import json, sys
    import sglang

    if __name__ == "__main__":
        engine = sglang.Engine(model_path=sys.argv[1], **{sglang.CPU_OPTIONS})
        for prompt in ("The capital of France is", "One, two, three,"):
            reply = engine.generate(prompt, dict(temperature=0, max_new_tokens=6, ignore_eos=True))
            print("REPLY", json.dumps(reply["text"]))
        engine.shutdown()
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_offline_engine_keeps_a_capture_that_is_open_at_shutdown(version, project, nvtx_listener):
    project.write("main.py", OFFLINE)
    command, variables = ("python", "main.py", SMOL_MODEL), sglang.environment(version)
    bare = project.run(*command, **variables)
    variables |= nvtx_listener.variables | {"SGLANG_ENABLE_NVTX_SCHEDULER": "1"}
    run = project.profile("--capture prefill:2,decode:50 --layers 5", *command, **variables)

    replies = [[line for line in r.stdout.splitlines() if line.startswith("REPLY")] for r in (bare, run)]
    assert replies[0] == replies[1] and "Paris" in replies[0][0]
    (worker,) = run.manifest["ranks"]
    assert run.trace("*-EXTEND").steps == ["step[EXTEND bs=1 toks=5]", "step[EXTEND bs=1 toks=6]"]
    assert run.trace("*-DECODE").steps == ["step[DECODE bs=1]"] * worker["steps"]["decode"]
    assert sum(name.endswith("layers.29.self_attn") for name in run.trace("*-EXTEND").spans) == 2
    assert (
        f"decode:50 got too few steps: the run ended after {worker['steps']['decode']} decode steps"
        in run.stderr
    )

    ranges = [found for found in nvtx_listener.ranges() if found.name in STAGE_COLORS]
    assert {(found.pid, found.name, found.color) for found in ranges} == {
        (worker["pid"], name, COLORS[color]) for name, color in STAGE_COLORS.items()
    }
    assert sum(found.name == "scheduler.run_batch" for found in ranges) == sum(worker["steps"].values())
    assert not any(found.name.startswith(("step[", "model_runner")) for found in nvtx_listener.ranges())


OPERATIONS = {
    "0.5.4": "from sglang.srt.operations import YieldOperation, execute_operations",
    "1.0.1": """
        from sglang.srt.batch_overlap.operations import YieldOperation, execute_operations
        from sglang.srt.model_executor.forward_context import ForwardContext, set_forward_context
        set_forward_context(ForwardContext(attn_backend=None))
    """,
}


@pytest.mark.parametrize("version", VERSIONS)
def test_batch_overlap_operations_have_one_span_each(version, project, nvtx_listener):
    project.write(
        "main.py",
        OPERATIONS[version],
        """
        from unittest.mock import MagicMock
        def op_attention(state, forward_batch): pass
        def op_mlp(state): pass
        def step():
            inputs = {"forward_batch": MagicMock(global_dp_buffer_len=None)}  # a real one needs a GPU
            execute_operations(inputs, [op_attention, YieldOperation(), op_mlp])
        step()
        """,
    )
    variables = sglang.environment(version, **nvtx_listener.variables)
    run = project.profile("--step-function __main__:step --capture any:1 --nvtx operations", **variables)
    expected = ["primary0", "attention", "primary1", "mlp"]
    assert run.trace().spans[2:] == expected
    assert sorted(found.name for found in nvtx_listener.ranges()) == sorted(expected)


@pytest.mark.parametrize("version", VERSIONS)
def test_idle_minute_nvtx_flag_and_the_engines_own_profiler(version, tiny_llama, tmp_path, nvtx_listener):
    run = RunFolder(tmp_path / "run")
    options = "--capture decode:12,decode:1000:start_step=100"
    with sglang.serving(
        version,
        tiny_llama,
        tmp_path,
        launcher=launcher(run.directory, f"{options} --nvtx forward"),
        **nvtx_listener.variables,
    ) as server:
        server.generate(PROMPTS[0], 6)
        time.sleep(2)
        before_idling = sum(path.stat().st_size for path in run.directory.rglob("piece-*"))
        time.sleep(60)
        server.generate(PROMPTS[1], 20)
        server.wait_for("wrote id-TP-0-DECODE")

        # SGLang's own capture, begun while the second window is open.
        server.generate(PROMPTS[2], 80)
        own = {
            "output_dir": str(tmp_path / "own"),
            "num_steps": 3,
            "activities": ["CPU"],
            "with_stack": False,
        }
        server.call("/start_profile", own)
        server.generate(PROMPTS[2], 10)
        server.stop()

    trace = run.trace("id-TP-0-DECODE")
    assert trace.steps == ["step[DECODE bs=1]"] * 12
    assert len(json.dumps(trace.document)) < 2 * before_idling + 1_000_000
    assert trace.spans.count("scheduler.recv_requests") < 20
    assert len(list((tmp_path / "own").glob("*.trace.json.gz"))) == 1
    assert run.warnings == ["other-profiler"]
    second = run.manifest["captures"][1]
    assert (second["status"], second["pieces"]) == ("short", 2)

    names = Counter(found.name for found in nvtx_listener.ranges())
    assert names["step[EXTEND bs=1 toks=7]"] == 1
    assert (
        sum(count for name, count in names.items() if name.startswith("step["))
        == names["model_runner.forward"]
    )
    assert not names.keys() & STAGE_COLORS.keys()
