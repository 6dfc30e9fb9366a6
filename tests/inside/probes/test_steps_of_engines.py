"""The keys for batches without requests, for requests that wait and for drafts, on a scripted engine."""

import pytest

from gpuprof_auto.rundir.step_log import CACHE_FULL

TABLE = """
    version = 1
    engine = "toy"

    [[probe]]
    at = "toy:look"
    rank = "toy:rank"
    idle = "toy:answer"

    [[probe]]
    at = "toy:run"
    describe = "toy:describe"
    idle_follows = true

    [[probe]]
    at = "toy:take"
    result = "toy:result"
"""
ENGINE = """
    def look(answer): pass
    def run(**description): pass
    def take(**result): pass

    def rank(answer): return {"number": 0, "world_size": 1, "tp": 0}
    def answer(given): return given
    def describe(**description): return {"stage": "decode", "batch_size": 2, "tokens": 2} | description
    def result(returned, **result): return result

    def warm_up():
        "Past the first steps, of which the Recorder hears anyway."
        look(False)
        for _ in range(70):
            run()
"""


@pytest.fixture
def play(project):
    project.write("probes.toml", TABLE)
    project.write("toy.py", ENGINE)

    def play(script, options=""):
        project.write("main.py", "import time; from toy import *", script)
        return project.profile(f"--probes probes.toml {options}")

    return play


def test_waiting_is_a_pause_and_only_a_long_maybe_is_idleness(play):
    (log,) = play("""
        warm_up()
        look("waiting"), look("waiting"), run()
        run()
        look("maybe"), time.sleep(0.06), run()
        time.sleep(0.06), run()
        look("waiting"), look(True), run()
        look("waiting")
    """).step_logs
    steps, waits = log.steps[69:], log.pauses[[log.name(code) == CACHE_FULL for code in log.pauses["name"]]]
    assert steps["follows_idle"][1:].tolist() == [0, 0, 1, 0, 1] and len(waits) == 3
    for wait, before, after in zip(waits[:2], steps[[0, 4]], steps[[1, 5]], strict=True):
        assert before["end_ns"] <= wait["start_ns"] < wait["end_ns"] <= after["start_ns"]


def test_a_result_goes_to_its_own_step_however_late_and_on_whichever_thread(play):
    (log,) = play("""
        import threading
        warm_up()
        run(id="a", drafted=6), run(id="lost", drafted=5), run(id="b", drafted=4), run()
        take(id="b", produced=3), take(id="unknown", produced=9)
        threading.Thread(target=take, kwargs={"id": "a", "produced": 7}).start()
    """).step_logs
    results = log.of_steps("results", log.steps[70:])
    assert results[["produced", "drafted"]].tolist() == [(7, 6), (0, 0), (3, 4), (0, 0)]


def test_a_count_that_is_no_int_costs_its_probe_only(play):
    run = play("look(False), run(drafted=1), take(produced=2.0), run()")
    assert (run.warnings, run.manifest["ranks"][0]["steps"]) == (["probe-failed"], {"decode": 2})


GROUP = """
    import torch
    look(False)
    decodes, prefills = {"stage": "decode", "batch_size": 32}, {"stage": "prefill"}
    for _ in range(3):
        run(stage="other", batch_size=0, tokens=0, mode="IDLE", group=decodes)
    run(group=prefills)
    run(stage="mixed", group=prefills)
    run(group=decodes)
    look(True)
"""


def test_windows_go_by_the_group_and_the_log_by_the_rank(play):
    run = play(GROUP, "--capture decode:4:min_batch=32,prefill:1,mixed:1")
    assert run.captured() == [("complete", [1, 2, 3, 6]), ("complete", [4]), ("complete", [5])]
    assert run.trace("*-DECODE").steps == ["step[IDLE bs=0]"] * 3 + ["step[DECODE bs=2]"]
    assert (run.manifest["ranks"][0]["steps"], run.warnings) == ({"decode": 2, "mixed": 1, "other": 3}, [])
