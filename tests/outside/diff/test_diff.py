"""gpuprof diff"""

import numpy as np
import pytest

from gpuprof_auto.outside.diff.compare import compare
from gpuprof_auto.outside.diff.gate import judge
from gpuprof_auto.outside.evidence.sources import Sources
from tests.support import simulated_traces
from tests.support.programs import RunFolder
from tests.support.queueing_engine import OPTIONS, write_server
from tests.support.scripted_server import ScriptedServer
from tests.support.simulated_logs import SCHEDULE, Log, jittered
from tests.support.simulated_traces import LAYERS

LOOP = """
    import sys, time

    def sample():
        time.sleep(0.002 + 0.03 * ("--slow" in sys.argv))

    def step():
        time.sleep(0.01)
        sample()

    for _ in range(60):
        step()
"""


def write_run(path, seed, batches=(1, 16), schedule=1.0, spread=0.02, steps=400):
    batch = np.random.default_rng(seed).integers(*batches, steps)
    forward = jittered(5 + 0.5 * batch, steps, seed, spread)
    return RunFolder(Log(forward, schedule, columns={"batch_size": batch}).write(path))


def test_real_runs_show_the_span_and_the_flag_that_changed(project):
    project.write("main.py", LOOP)
    options = "--step-function __main__:step=decode --span __main__:sample"
    old, new = (
        project.profile(options, "python", "main.py", *flags) for flags in (["--a=1"], ["--slow", "--a", 1])
    )
    diff = old.json("diff", new.directory, "--fail-above", "3%", expect=1)
    assert diff["stages"]["decode"]["spans"][0]["name"] == "sample"
    assert diff["differences"] == [{"name": "--slow", "old": None, "new": "(given)"}]
    backwards = new.gpuprof("diff", old.directory, "--fail-above=3%").stdout
    assert "faster" in backwards and backwards.split()[-3:] == ["--slow", "(given)", "(none)"]


@pytest.mark.parametrize(("limit", "status"), [([], 0), (["--fail-above=3%"], 1), (["--fail-above= 8 "], 0)])
def test_five_percent_fails_only_above_the_limit(limit, status, tmp_path):
    old, new = write_run(tmp_path / "old", 1), write_run(tmp_path / "new", 2, schedule=1.5)
    decode = old.json("diff", new.directory, *limit, expect=status)["stages"]["decode"]
    assert (decode["verdict"], decode["change"]) == ("slower", pytest.approx(0.05, abs=0.005))
    assert (decode["spans"][0]["name"], decode["spans"][0]["change_ms"]) == (
        SCHEDULE,
        pytest.approx(0.5, abs=0.01),
    )


@pytest.mark.parametrize(("batches", "status"), [((3, 18), 0), ((10, 40), 3)])
def test_a_heavier_load_is_no_regression_but_passes_only_if_much_of_it_matches(batches, status, tmp_path):
    old, new = write_run(tmp_path / "old", 1), write_run(tmp_path / "new", 2, batches)
    diff = old.json("diff", new.directory, "--fail-above=3%", expect=status)
    assert diff["verdict"] == "unchanged" and ("stand for only" in str(diff["gate"]["reasons"])) == bool(
        status
    )


def test_a_change_within_the_noise_neither_fails_nor_passes(tmp_path):
    old = write_run(tmp_path / "old", 1, (8, 9), spread=0.3, steps=40)
    new = write_run(tmp_path / "new", 1, (8, 9), schedule=1.5, spread=0.3, steps=40)
    decode = old.json("diff", new.directory)["stages"]["decode"]
    assert 0.03 < decode["change"] < decode["noise"]
    assert "times as long, for" in old.gpuprof("diff", new.directory, "--fail-above=3%", expect=3).stdout


def test_a_lower_limit_on_running_requests_fails_and_is_named(project):
    write_server(project, [(f"r{n}", 1, 40) for n in range(8)])
    old, new = (project.profile(OPTIONS, LIMIT=limit) for limit in ("8", "2"))
    diff = old.json("diff", new.directory, "--fail-above=3%", expect=1)
    rate = diff["throughput"]
    assert rate["old_tokens_per_s"] > 2 * rate["new_tokens_per_s"] and rate["waited_in"] == ["NEW"]
    assert diff["differences"] == [{"name": "limit", "old": "8", "new": "2"}]
    assert [diff["batches"]["decode"][f"{run}_mean_size"] for run in ("old", "new")] == [8, 2]
    backwards = new.gpuprof("diff", old.directory, "--fail-above=3%", expect=3).stdout
    assert "Throughput while requests waited is faster" in backwards


def scripted(path, front_end_ms=2, clients=1, prompt=100, is_queued=False):
    server = ScriptedServer()
    for wave in range(40):
        names = [f"r{wave}-{client}" for client in range(clients)]
        for name in names:
            server.event(name, "arrived")
        server.wait(front_end_ms)
        server.load(1, int(is_queued), "limit" if is_queued else None)
        for name in names:
            server.event(name, "sent")
            server.event(name, "queued", prompt)
        for name in names:
            server.start(name, prompt)
            server.decode(10)
            server.finish(name, 11)
        server.idle()
    return Sources([server.write(path)])


@pytest.mark.parametrize(
    ("change", "verdict", "words"),
    [
        ({}, "passed", ""),
        ({"front_end_ms": 30}, "failed", "the time to the first token is 127.3% longer"),
        ({"clients": 3}, "not_enough_evidence", "but under another load"),
        ({"prompt": 3000, "is_queued": True}, "not_enough_evidence", "too few prefill steps match"),
    ],
)
def test_requests_fail_the_gate_only_at_like_work_and_load(change, verdict, words, tmp_path):
    found = judge(compare(scripted(tmp_path / "old"), scripted(tmp_path / "new", **change)), 0.03)
    assert found.verdict == verdict and words in " ".join(found.reasons)


@pytest.mark.parametrize(
    ("stalls", "verdict"), [(slice(None, None, 5), "failed"), (slice(200, 201), "passed")]
)
def test_frequent_stalls_fail_the_gate_though_the_median_stays(stalls, verdict, tmp_path):
    forward = jittered(50, 400)
    old = Log(forward).write(tmp_path / "old")
    forward[stalls] = 250
    assert (
        judge(compare(Sources([old]), Sources([Log(forward).write(tmp_path / "new")])), 0.03).verdict
        == verdict
    )


def test_loads_that_do_not_overlap(tmp_path):
    old, new = write_run(tmp_path / "old", 1, (1, 5)), write_run(tmp_path / "new", 2, (32, 33))
    reason = old.gpuprof("diff", new.directory, expect=3).stdout
    assert "do not overlap" in reason and "batch 1-4" in reason and "batch 32," in reason


def test_traces_name_the_kernel(tmp_path):
    for seed, (name, factor) in enumerate({"old": 1, "new": 1.5}.items()):
        simulated_traces.write_ranks(
            tmp_path / name,
            LAYERS,
            np.full((2, 8), factor),
            np.full((2, 8), 50),
            seed,
            slowed=lambda n: "att" in n,
        )
    diff = RunFolder(tmp_path / "old").json("diff", tmp_path / "new", "--fail-above=3%", expect=1)
    kernel = diff["stages"]["decode"]["kernels"][0]
    assert (kernel["name"], kernel["change_ms"]) == ("flash_attention", pytest.approx(1.8, abs=0.1))


def test_real_traces_without_steps_still_list_their_kernels(real_traces):
    old, new = (real_traces / f"nsys/two-gpus-{when}.sqlite" for when in ("before", "after"))
    assert "flash_fwd_kernel" in RunFolder(old).json("diff", new, expect=3)["whole_trace_kernels"][0]["name"]


@pytest.mark.parametrize(
    ("limit", "words"), [("0.03", "0.03% or 3%"), ("-3%", "such as 3%"), ("nan", "such as")]
)
def test_an_unclear_limit_is_refused(limit, words, tmp_path):
    assert words in RunFolder(tmp_path).gpuprof("diff", tmp_path, f"--fail-above={limit}", expect=2).stderr
