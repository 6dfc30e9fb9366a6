"""What is left of a run once its step logs have come round."""

import json
import math

import numpy as np
import pytest

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.history import refresh, store
from gpuprof_auto.outside.history.changes import find_change
from gpuprof_auto.outside.history.summary import LoadSums, StallSums, Summary
from gpuprof_auto.outside.period import HOUR_NS, MINUTE_NS, Period
from gpuprof_auto.outside.words import as_time
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import Rank
from tests.support.answers import report_of, sentence_of
from tests.support.browser import drawn, opened, zoomed
from tests.support.long_runs import STEADY_LOOP, STEADY_OPTIONS, summarized, without_early_steps
from tests.support.programs import RunFolder, eventually
from tests.support.scripted_server import ScriptedServer
from tests.support.simulated_logs import CHRISTMAS_NS, Log, in_lockstep, jittered, write_ranks


def minute(number):
    return as_time(CHRISTMAS_NS + number * MINUTE_NS)


@pytest.fixture
def old_run(tmp_path):
    """Twenty minutes of two ranks at 10 steps/s, with a collection on rank 1 in the fourth."""
    forward = jittered(99.4, (2, 12_000), spread=0.002)
    forward[1, 2000] += 3000
    logs = in_lockstep(forward, np.full((2, 12_000), 0.5))
    logs[1].pauses = [("gc generation 2", 2001, 3000)]
    return RunFolder(without_early_steps(summarized(write_ranks(tmp_path / "run", logs)), 500))


def test_a_minute_that_is_overwritten_is_told_from_its_summary(old_run):
    report = old_run.json("report", "--since", minute(3), "--until", minute(4))
    history, (stall,) = report["history"], report["history"]["stalls"]
    assert (stall["rank"], stall["step"], stall["cause"]) == (1, 2001, "gc")
    assert [(g["cause"], g["count"], round(g["lost_ms"], -2)) for g in history["stall_groups"]] == [
        ("gc", 1, 3000)
    ]
    assert history["stages"]["decode"]["steps"] == pytest.approx(570, abs=2)
    assert history["stages"]["decode"]["p50_ms"] == pytest.approx(99.6, rel=0.07)
    assert (report["stages"], report["period"]["every_step_since"]) == ({}, None)
    assert "generation-2 GC" in report["findings"][0]["sentence"]
    calm = old_run.gpuprof("report", "--since", minute(6), "--until", minute(8)).stdout
    assert "from summaries of each minute; its steps are overwritten" in calm and "Healthy" in calm


def test_the_whole_report_counts_every_step_and_says_what_it_has_in_detail(old_run):
    report = old_run.json("report")
    assert (report["history"]["stages"]["decode"]["steps"], report["stages"]["decode"]["steps"]) == (
        12_000,
        500,
    )
    assert "summaries of each minute, and step by step since" in report["period"]["sentence"]
    assert [finding["kind"] for finding in report["findings"]] == ["stalls_in_history"]


@pytest.mark.parametrize(("early_ms", "kinds"), [(3000, ["stalls"]), (9000, ["stalls_in_history", "stalls"])])
def test_earlier_stalls_are_told_apart_only_if_they_were_worse_than_the_latest(tmp_path, early_ms, kinds):
    forward = jittered(99.4, (1, 3000), spread=0.002)
    forward[0, [1000, 2800]] += early_ms, 3000
    (log,) = in_lockstep(forward, np.full((1, 3000), 0.5))
    log.pauses = [("gc generation 2", 1001, early_ms), ("gc generation 2", 2801, 3000)]
    run = RunFolder(without_early_steps(summarized(write_ranks(tmp_path / "run", [log])), 500))
    assert [finding["kind"] for finding in run.json("report")["findings"]] == kinds
    whole, latest = run.gpuprof("report").stdout.split("In the latest steps:")
    assert ("step 1001" in whole, "step 2801" in latest) == (len(kinds) == 2, True)


def test_the_page_shows_the_whole_life(old_run, tmp_path):
    old_run.gpuprof("report", "--html", tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        steps, stalls = drawn(page, "history-steps")[0], drawn(page, "history-stalls")[0]
        assert "summaries of each minute" in page.inner_text(".period")
        page.get_by_role("link", name="Show the moment").press("Enter")
        since, until = zoomed(page, "history-stalls")
    assert len(steps["y"]) == 21 and np.argmax(stalls["z"][0]) == 3
    assert pytest.approx((since + until) / 2, abs=2) == CHRISTMAS_NS / 1e9 + 201.5


@pytest.mark.parametrize("has_gpu", [False, True])
def test_refreshes_at_any_moments_count_each_step_and_request_once(tmp_path, monkeypatch, has_gpu):
    server = ScriptedServer(has_gpu).warm_up()
    server.arrive("slow", 100)
    server.load(8, 1, "limit")
    server.decode(9000, batch=8)
    server.load(1, 0)
    server.start("slow", 100)
    server.finish("slow", 1)
    run = server.write(tmp_path / "run")
    life = Sources([run]).life()
    for until_ns in [*sorted(np.random.default_rng(0).integers(*life, 12).tolist()), life.until_ns + 1]:
        monkeypatch.setattr(refresh, "_settled_ns", lambda _, ns=until_ns: ns)
        total = refresh.refresh(Sources([run])).total
    assert {name: stage.steps for name, stage in total.stages.items()} == {"prefill": 11, "decode": 9100}
    assert (total.requests.count, round(total.requests.parts_ns["queued"] / 1e9)) == (11, 90)
    answer = RunFolder(without_early_steps(run, 5)).json("requests")["history"]
    assert (answer["count"], answer["requests"][0]["id"], answer["requests"][0]["reason"]) == (
        11,
        "slow",
        "limit",
    )


def test_the_nodes_of_one_job_count_their_steps_once(tmp_path):
    for number, log in enumerate(in_lockstep(np.full((2, 3000), 100.0), np.full((2, 3000), 0.5))):
        run = log.write(tmp_path / f"node{number}", Rank(number, 2, tp=number), f"node{number}")
        without_early_steps(summarized(run), 100)
    assert report_of(tmp_path).history.stages["decode"].steps == 3000


def test_a_damaged_history_loses_only_what_is_damaged(old_run):
    (file,) = old_run.directory.glob("history/minutes-*")
    lines = file.read_bytes().split(b"\n")
    lines[10] = lines[10][:50]
    file.write_bytes(b"\n".join([*lines, lines[5]]))
    done = old_run.gpuprof("report", "--json")
    assert f"{file} is damaged" in done.stderr
    assert json.loads(done.stdout)["history"]["stages"]["decode"]["steps"] == pytest.approx(11_400, abs=3)
    (old_run.directory / "history/state.json").write_text("{")
    done = old_run.gpuprof("report", "--json")
    assert "state.json is damaged" in done.stderr and json.loads(done.stdout)["history"]["stalls"]


def test_old_minutes_give_way_to_the_budget_and_their_hours_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MINUTES", store.MINUTES._replace(most_bytes=100_000))
    (run := RunDirectory(tmp_path)).history.mkdir()
    kept, state = store.Store(run, []), store.State(Summary(CHRISTMAS_NS, CHRISTMAS_NS))
    for since_ns in range(CHRISTMAS_NS, CHRISTMAS_NS + 240 * HOUR_NS, 5 * MINUTE_NS):
        kept.add(state, Summary(since_ns, since_ns + MINUTE_NS, stalls={"gc": StallSums(1, 1)}))
    kept.write_state(state)
    assert sum(file.stat().st_size for file in run.history.glob("minutes-*")) <= 100_000

    def counts(first_hour, last_hour):
        period = Period(*(CHRISTMAS_NS + round(hour * HOUR_NS) for hour in (first_hour, last_hour)))
        return [summary.stalls["gc"].count for summary in kept.summaries(period)]

    assert (sum(counts(0, 240)), counts(3.2, 3.3), counts(230, 230.5)) == (2880, [12], [1] * 6)
    assert len(counts(0, 240)) < 300


def minutes_of(loads, factors, seed=0):
    """A larger load takes longer."""
    noise = jittered(1, len(loads), seed, 0.01)
    return [
        Summary(
            since_ns, since_ns + MINUTE_NS, loads={load: LoadSums(500, 500 * math.log(1e6 * load * factor))}
        )
        for number, (load, factor) in enumerate(zip(loads, factors * noise, strict=True))
        for since_ns in [CHRISTMAS_NS + number * MINUTE_NS]
    ]


@pytest.mark.parametrize("seed", range(5))
def test_a_change_must_last_and_be_at_the_same_load(seed):
    loads, flat = np.random.default_rng(seed).integers(8, 14, 200).tolist(), np.ones(200)
    change = find_change(minutes_of(loads, np.r_[flat[:120], flat[120:] * 1.1], seed))
    assert (change.since, change.change) == (minute(120), pytest.approx(0.1, abs=0.01))
    assert find_change(minutes_of(loads, flat, seed)) is None
    assert find_change(minutes_of(sorted(loads), flat, seed)) is None
    assert find_change(minutes_of(loads, np.r_[flat[:120], flat[:70] * 1.3, flat[:10]], seed)) is None


def test_a_lasting_change_is_a_finding(tmp_path):
    run = summarized(Log(np.r_[jittered(99.5, 6000), jittered(119.5, 5000)]).write(tmp_path / "run"))
    assert f"20% slower since about {minute(10)[:16].replace('T', ' ')}" in sentence_of(
        report_of(run), "lasting_change"
    )


@pytest.mark.slow
def test_the_launcher_counts_every_step_of_a_log_that_comes_round(project):
    project.write("main.py", STEADY_LOOP.replace("0.001", "0.002"))
    with project.serving(f"{STEADY_OPTIONS} --step-log-size 1MB") as live:
        live.wait_for_steps()
        eventually(lambda: live.status()[0]["step"] > 4500)
        run = live.end()
    history = run.json("report")["history"]
    assert history["stages"]["decode"]["steps"] + history["lost_steps"] == int(run.stdout)
    assert history["stages"]["decode"]["steps"] > len(run.step_logs[0].steps)
    assert {path.stat().st_mode & 0o077 for path in run.directory.glob("history/*")} == {0}
