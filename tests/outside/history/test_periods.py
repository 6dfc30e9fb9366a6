"""Part of a run: how it is spelt, found in the rings, and answered."""

import json
import random
from datetime import datetime

import numpy as np
import pytest

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.period import Period, parse_length_ns, parse_time_ns
from gpuprof_auto.outside.runs.step_log import next_time, read_end_of_log, read_step_log
from gpuprof_auto.outside.words import as_time
from tests.support.programs import RunFolder
from tests.support.scripted_server import ScriptedServer
from tests.support.simulated_logs import CHRISTMAS_NS, Log, in_lockstep, jittered, write_ranks


def at(seconds):
    return as_time(CHRISTMAS_NS + round(seconds * 1e9))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), (" 10 Min ", 600), ("1h30m", 5400), ("1.5 hours", 5400), ("7d", 604_800)],
)
def test_lengths(text, seconds):
    assert parse_length_ns(text) == seconds * 10**9


@pytest.mark.parametrize("text", ["", "10", "0m", "-5m", "10ms", "1 month", "m"])
def test_a_length_needs_a_known_unit(text):
    with pytest.raises(InputError, match="such as 90s"):
        parse_length_ns(text)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("03:12", "2026-12-24 03:12"),
        ("23:00:30", "2026-12-23 23:00:30"),
        ("last Tuesday 3:12", "2026-12-22 03:12"),
        ("thu 13:00", "2026-12-17 13:00"),
        ("2026-12-22", "2026-12-22 00:00"),
        ("2026-12-22t03:12:00z", "2026-12-22 03:12+00:00"),
        ("2026-12-22 03:12:00 UTC", "2026-12-22 03:12+00:00"),
        ("2026-12-22T03:12:00.250+01:00", "2026-12-22 02:12:00.250+00:00"),
    ],
)
def test_times(text, meant):
    thursday_noon_ns = int(datetime(2026, 12, 24, 12).timestamp()) * 10**9
    assert (
        parse_time_ns(text, thursday_noon_ns) == int(datetime.fromisoformat(meant).timestamp() * 1000) * 10**6
    )


@pytest.mark.parametrize("text", ["25:00", "12/11/2026", "someday 03:12", "3", "0000-01-01"])
def test_a_bad_time_names_the_forms(text):
    with pytest.raises(InputError, match="such as 03:12"):
        parse_time_ns(text, CHRISTMAS_NS)


@pytest.mark.parametrize("steps", [10, 3000, 9000])
def test_any_period_of_a_real_ring_has_all_its_records(project, steps):
    project.write("main.py", f"def step(): pass\nfor _ in range({steps}): step()")
    run = project.run("gpuprof", "env", "-o", "run", "--step-function=__main__:step", "--step-log-size=1MB")
    project.run("sh", "-c", f"{run.stdout}\npython main.py")
    (path,) = project.path.glob("run/processes/*/steps.ring")
    whole, draw = read_step_log(path), random.Random(0)
    assert whole.has_wrapped("steps") == (steps == 9000)
    starts_ns = whole.steps["start_ns"] + whole.header.unix_minus_monotonic_ns
    for _ in range(100):
        first, last = sorted(draw.choices(range(len(starts_ns)), k=2))
        found = read_step_log(path, Period(int(starts_ns[first]), int(starts_ns[last])), 0).steps["number"]
        assert (
            set(whole.steps["number"][first : last + 1]) <= set(found) and len(found) <= last - first + 4 * 64
        )
    end = read_end_of_log(path, 1e-9).steps["number"]
    assert len(end) <= 1024 and end.tolist() == list(range(steps - len(end) + 1, steps + 1))


def test_a_report_has_the_steps_and_stalls_of_its_period(tmp_path):
    forward = np.r_[np.full(3000, 9.496), np.full(3000, 19.496)]  # 30 s, and then 60 s
    forward[[1000, 4000]] += 500
    run = RunFolder(Log(forward).write(tmp_path / "run"))
    early = run.json("report", "--until", at(20.505))
    assert (early["stages"]["decode"]["steps"], [s["step"] for s in early["stalls"]]) == (2001, [1001])
    late = run.json("report", "--last", "10s")
    assert (round(late["stages"]["decode"]["p50_ms"]), late["stalls"]) == (19, [])
    assert late["stages"]["decode"]["steps"] == pytest.approx(500, abs=1)
    assert late["period"]["since"] == at(81)
    assert "step by step" in run.gpuprof("report").stdout.splitlines()[0]


@pytest.mark.parametrize("place", ["forward", "schedule"])
def test_a_period_inside_one_long_stall_shows_it(tmp_path, place):
    times = {"forward": np.full(2000, 9.5), "schedule": np.full(2000, 0.5)}
    times[place][1000] = 100_000
    run = RunFolder(Log(**times).write(tmp_path / "run"))
    (stall,) = run.json("report", "--since", at(50), "--until", at(60))["stalls"]
    assert (stall["step"], round(stall["duration_ms"], -3)) == (1001, 100_000)


def test_ranks_and_requests_take_a_period(tmp_path):
    schedule = jittered(0.5, (4, 2000))
    schedule[2, :1000] += 5
    run = RunFolder(write_ranks(tmp_path / "ranks", in_lockstep(jittered(10, (4, 2000)), schedule)))
    assert run.json("ranks", "--until", at(10), expect=1)["ranks"][0]["rank"] == 2
    assert run.json("ranks", "--last", "5s")["verdict"] == "healthy"
    server = ScriptedServer().warm_up()
    server.idle(60_000)
    server.serve_alone("late")
    answer = RunFolder(server.write(tmp_path / "served")).json("requests", "--last", "30s")
    assert [request["id"] for request in answer["requests"]] == ["late"] and answer["period"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--since", "2020-01-01", "--until", "2020-01-02"], "outside the run, which covers 2026-12-25"),
        (["--until", "1970-01-01"], "the run is not before"),
        (["--since", "2026-12-26", "--until", "2026-12-25"], "is not before"),
        (["--since", "03:12", "--last", "1h"], "not both"),
        (["--last", "10"], "bad --last '10'"),
    ],
)
def test_a_bad_period_is_refused(tmp_path, flags, words):
    run = RunFolder(Log(np.full(50, 10)).write(tmp_path / "run"))
    assert words in run.gpuprof("report", *flags, expect=2).stderr


def test_a_log_that_was_never_trimmed_begins_with_its_first_step(project):
    """Its ring has many unused pages, which count as the oldest."""
    project.write(
        "main.py", "import time\ndef step(): pass\nprint(time.time_ns())\nfor _ in range(5000): step()"
    )
    variables = json.loads(
        project.run("gpuprof", "env", "--json", "-o", "run", "--step-function=__main__:step").stdout
    )
    began_ns = int(project.run("python", "main.py", **variables).stdout)
    (path,) = project.path.glob("run/processes/*/steps.ring")
    assert began_ns < next_time(path, 0) < began_ns + 10**9
