"""gpuprof requests, from a probe table's hooks to the answer."""

import os
import signal
from pathlib import Path

import pytest

from tests.support import perfetto
from tests.support.programs import RunFolder, eventually
from tests.support.queueing_engine import ENGINE, OPTIONS, write_server

PRIVATE, LONG = "user <b>ada</b>@example.org \N{SNOWMAN}", "x" * 47 + "-y" * 8


def test_a_queue_is_the_answer_everywhere(project):
    write_server(
        project, [(name, 7, 30) for name in ("a", "a-1", PRIVATE, LONG, "z" * 65, "last-0")], limit=1
    )
    run = project.profile(OPTIONS)
    answer = run.json("requests", "--slowest=2")
    last, hashed = answer["requests"]
    assert (answer["count"], last["id"], last["prompt_tokens"], last["output_tokens"]) == (6, "last-0", 7, 30)
    assert (last["cause"], last["reason"], last["finish"]) == ("queued", "limit", "finished")
    assert last["ttft_ms"] > 5 * 30 * 5 and hashed["id"].startswith("hashed-")
    assert "is spent queued behind the limit of 1 running" in " ".join(run.stderr.split())

    def found(name):
        return [one["id"] for one in run.json("requests", f"--id={name}")["requests"]]

    assert (found("a"), found("last"), found(LONG)) == (["a"], ["last-0"], [LONG])
    assert found("z" * 65) == found(hashed["id"]) == [hashed["id"]]
    assert "hashed-" in run.gpuprof("requests", f"--id={PRIVATE}").stdout
    assert "no request has the id 'las'" in run.gpuprof("requests", "--id=las", expect=2).stderr
    kept = b"".join(file.read_bytes() for file in run.directory.rglob("*") if file.is_file())
    assert b"example.org" not in kept and b"987654321" not in kept
    assert run.manifest["engine_settings"] == {"limit": "1"}

    steps = [step["args"] for step in run.timeline.slices("step")]
    assert [(step["waiting"], step["cache_use"]) for step in steps] == [
        (5 - n // 30, 0.1) for n in range(180)
    ]
    drawn = "select name, depth, count(*) n from slice where category = 'request' and dur > 0 group by 1, 2"
    assert perfetto.query(run.timeline.path, drawn) == [
        [("decode", 1, 6), ("prefill", 1, 6), ("queued", 1, 6), ("requests", 0, 6)]
    ]


def test_a_live_run_and_one_that_was_killed(project):
    write_server(project, [("short", 1, 2), ("long", 1, 10**6), ("longer", 1, 10**6), ("waits", 1, 5)])
    with project.serving(OPTIONS) as run:
        run.wait_for_steps()
        status = eventually(lambda: (found := run.json("status"))["ranks"][0]["step"] > 30 and found)
        (scheduler,), (rank,) = status["schedulers"], status["ranks"]
        assert [scheduler[key] for key in ("running", "waiting", "held_by", "cache_use")] == [
            2,
            1,
            "limit",
            0.2,
        ]
        assert scheduler["first_tokens"] == 3 and scheduler["ttft_ms"]["p50"] >= 5 and status["hang"] is None
        decode = rank["stages"]["decode"]
        assert decode["tokens_per_s"] == pytest.approx(2 * decode["steps_per_s"], rel=0.01)
        assert (
            "2 running, 1 waiting behind the limit on running requests; KV cache 20% full"
            in run.gpuprof("status").stdout
        )
        live = run.json("requests")
        os.killpg(run.launcher.pid, signal.SIGKILL)
    for answer in (live, run.json("requests")):
        ends = {one["id"]: (one["finish"], one["ttft_ms"] is not None) for one in answer["requests"]}
        assert ends == {
            "short": ("finished", True),
            "long": ("unfinished", True),
            "longer": ("unfinished", True),
            "waits": ("unfinished", False),
        }


def test_without_a_record_it_says_why(project, tmp_path):
    write_server(project, [("a", 1, 5)])
    run = project.profile(f"{OPTIONS} --no-requests")
    assert "without --no-requests" in run.gpuprof("requests", expect=3).stderr
    assert (
        run.manifest["ranks"][0]["steps"] == {"prefill": 1, "decode": 4}
        and run.manifest["probes"]["missing"] == []
    )
    released = Path(__file__).parents[2] / "released" / "run-v1"
    done = project.run("gpuprof", "requests", released, expect=3)
    assert "no record of requests, since the gpuprof that made it kept none" in done.stderr
    assert "absent" in RunFolder(tmp_path / "absent").gpuprof("requests", expect=2).stderr


def test_a_request_hook_that_fails_costs_no_step(project):
    write_server(project, [("a", 1, 5)], engine=ENGINE.replace('"first_token"', '"no such event"'))
    run = project.profile(OPTIONS)
    assert (run.stdout, run.warnings) == ("served\n", ["probe-failed"])
    assert run.manifest["ranks"][0]["steps"] == {"prefill": 1, "decode": 4}


def test_requests_whose_records_are_overwritten_are_left_out(project):
    write_server(project, [(f"r{n}", 1, 1) for n in range(3000)], limit=100)
    project.write(
        "main.py",
        (project.path / "main.py")
        .read_text()
        .replace("engine.add(*request)", "engine.add(*request); request[0][-2:] == '99' and engine.serve()"),
    )
    answer = project.profile(f"{OPTIONS} --step-log-size 1MB").json("requests", "--slowest=5000")
    numbers = sorted(int(one["id"][1:]) for one in answer["requests"])
    assert 500 < len(numbers) < 800 and numbers == list(range(3000 - len(numbers), 3000))
    assert answer["unfinished"] == 0 and "is full" in answer["notes"][0]
