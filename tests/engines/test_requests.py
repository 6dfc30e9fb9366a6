"""Requests and hangs on real engines."""

import pytest

from tests.engines.hang_trials import sglang_in_trouble
from tests.engines.request_trials import (
    LIMIT,
    found_by_id,
    has_its_cause,
    has_its_counts,
    is_close,
    trials_on,
)

pytestmark = pytest.mark.engines

SERVERS = [
    ("1.0.1", []),
    ("vllm", []),
    pytest.param("0.5.4", [], marks=pytest.mark.exhaustive),
    pytest.param("1.0.1", ["--tp=2"], marks=pytest.mark.exhaustive),
    pytest.param("vllm", ["-tp=2"], marks=pytest.mark.exhaustive),
]


@pytest.mark.parametrize(("engine", "flags"), SERVERS)
def test_every_request_is_found_with_its_times_and_its_cause(engine, flags, tiny_llama, tmp_path):
    with trials_on(engine, tiny_llama, tmp_path, flags) as (trials, run):
        for _ in range(5):
            trials.alone()
        trials.streamed()
        trials.each_trouble()
        trials.server.stop()
    found = found_by_id(run)
    assert found.keys() == {sent.id for sent in trials.sent} and run.warnings == []
    assert [sent for sent in trials.sent if not has_its_counts(sent, found[sent.id])] == []
    times = [(found[s.id]["total_ms"], s.engine_ms) for s in trials.sent if s.engine_ms]
    times += [(found[s.id]["ttft_ms"], s.engine_ttft_ms) for s in trials.sent if s.engine_ttft_ms]
    # A busy machine may take the core away between the engine's stamp and ours, or make a trouble of its own.
    assert sum(is_close(*pair) for pair in times) >= 0.8 * len(times) > 0
    missed = [
        (sent.cause, found[sent.id])
        for sent in trials.sent
        if sent.cause and not has_its_cause(sent, found[sent.id])
    ]
    assert len([ours for _, ours in missed if ours["reason"] != "cpu_starved"]) <= 1, missed
    settings = run.manifest["engine_settings"]
    assert settings["scheduler.max_num_seqs" if engine == "vllm" else "max_running_requests"] == str(LIMIT)


@pytest.mark.exhaustive
def test_a_hang_of_sglang_is_put_down_to_its_rank(tiny_llama, tmp_path):
    with sglang_in_trouble(tiny_llama, tmp_path) as hang:
        verdicts = [hang(reason, rank)[0] for reason, rank in (("blocked", 1), ("gil", 0))]
    assert [(one.waiting_for, one.reason) for one in verdicts] == [([1], "blocked"), ([0], "gil")]
    assert all("troubles.py" in one.where for one in verdicts)
