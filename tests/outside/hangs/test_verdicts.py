"""Verdicts that would take minutes, or a second host, on heartbeats that a test writes."""

import time
from dataclasses import replace
from datetime import timedelta

import pytest
from msgspec import structs

from gpuprof_auto.outside.evidence.sources import Sources
from gpuprof_auto.outside.hangs.find import hangs_of, present_hang
from gpuprof_auto.outside.hangs.record import save_hang
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import Rank
from gpuprof_auto.rundir.tally import BYTES, ROWS_BYTES, Standstill, pack_state
from tests.support.scripted_server import ScriptedServer, write_process

WAITS = Standstill(20, True, "all_reduce", 100, False, False, False, "distributed_c10d.py:1 all_reduce")
BLOCKED = Standstill(20, True, None, 0, False, True, False, "app.py:1 wait")


def write_rank(run, number, standstill, silent_s=0, ranks=2, step=("decode", 1), pp=None):
    """On another host, in a step that follows a prefill of 1,000 tokens in 110 ms, and some decodes."""
    server = ScriptedServer()
    server.prefill(1000)
    server.decode(20)
    server.step(step[0], 1, 1, step[1])
    server.worker["steps"][-1] = (0, *server.worker["steps"][-1][1:])
    heartbeat_ns = time.time_ns() - silent_s * 10**9
    zero_ns = heartbeat_ns - round(standstill.seconds * 1e9 if standstill else 0) - server.ns
    write_process(run, 100 + number, server.worker, Rank(number, ranks, number, pp=pp), zero_ns=zero_ns)
    (folder,) = run.glob(f"processes/*-{100 + number}")
    (folder / "tally.bin").write_bytes(
        (bytes(ROWS_BYTES) + pack_state(heartbeat_ns, standstill)).ljust(BYTES, b"\0")
    )
    return run


def verdict(*runs):
    hang = present_hang(Sources(runs))
    return hang and (hang.waiting_for, hang.reason)


@pytest.mark.parametrize(("seconds", "expected"), [(40, None), (62, ([1], "not_responding"))])
def test_a_rank_of_another_host_has_a_minute_to_be_heard(seconds, expected, tmp_path):
    first = write_rank(tmp_path / "a", 0, replace(WAITS, seconds=seconds))
    assert verdict(first, write_rank(tmp_path / "b", 1, None, silent_s=seconds)) == expected
    assert verdict(first) == (expected and ([1], "unseen"))


def test_its_own_launcher_knows_why(tmp_path):
    runs = write_rank(tmp_path / "a", 0, replace(WAITS, seconds=62)), write_rank(tmp_path / "b", 1, None, 62)
    vague = present_hang(Sources(runs))
    save_hang(RunDirectory(runs[1]), structs.replace(vague, reason="stopped"))
    assert verdict(*runs) == ([1], "stopped")
    assert [hang.reason for hang in hangs_of(Sources(runs))] == ["stopped"]


def test_a_hang_that_is_over_is_not_told_to_go_on(tmp_path):
    write_rank(tmp_path, 0, WAITS), write_rank(tmp_path, 1, BLOCKED)
    now = structs.replace(present_hang(Sources([tmp_path])), reason="stopped", next_step="kill -CONT 7")
    past = structs.replace(
        now, started=now.started - timedelta(hours=2), ended=now.started - timedelta(hours=1)
    )
    for hang in (past, now):
        save_hang(RunDirectory(tmp_path), hang)
    assert ["kill" in hang.next_step for hang in hangs_of(Sources([tmp_path]))] == [False, True]


def test_a_hang_that_follows_another_at_once_is_one_more(tmp_path):
    write_rank(tmp_path, 0, WAITS), write_rank(tmp_path, 1, BLOCKED)
    last = present_hang(Sources([tmp_path]))
    earlier = structs.replace(
        last, started=last.started - timedelta(seconds=18), ended=last.started + timedelta(seconds=1)
    )
    save_hang(RunDirectory(tmp_path), earlier)
    assert [hang.started for hang in hangs_of(Sources([tmp_path]))] == [earlier.started, last.started]


@pytest.mark.parametrize(
    ("stack", "seconds", "is_hang"),
    [
        ("torch/_inductor/output_code.py:1 __call__", 11, True),  # running what was compiled
        ("app/checkpoint/util.py:1 wait", 11, True),
        ("torch/utils/cpp_extension.py:1 _run_ninja_build", 200, False),
        ("site-packages/torch/serialization.py:1 load", 200, False),
        ("site-packages/torch/serialization.py:1 load", 241, True),
    ],
)
def test_a_stack_that_suggests_long_work_buys_time(stack, seconds, is_hang, tmp_path):
    write_rank(tmp_path, 0, replace(WAITS, seconds=seconds))
    write_rank(tmp_path, 1, replace(BLOCKED, seconds=seconds, stack=stack))
    assert verdict(tmp_path) == (([1], "blocked") if is_hang else None)


@pytest.mark.parametrize(
    ("tokens", "seconds", "is_hang"), [(900, 11, True), (10_000, 40, False), (10_000, 50, True)]
)
def test_a_prefill_gets_time_by_its_size(tokens, seconds, is_hang, tmp_path):
    write_rank(tmp_path, 0, replace(BLOCKED, seconds=seconds), ranks=1, step=("prefill", tokens))
    assert verdict(tmp_path) == (([0], "blocked") if is_hang else None)


def test_the_capture_of_a_graph_is_no_hang(tmp_path):
    write_rank(tmp_path, 0, WAITS), write_rank(tmp_path, 1, replace(BLOCKED, captures_graph=True))
    assert verdict(tmp_path) is None


def test_a_stage_whose_gpu_waits_for_the_stage_before_is_not_blamed(tmp_path):
    write_rank(tmp_path, 0, BLOCKED, pp=0)
    write_rank(tmp_path, 1, replace(BLOCKED, waits_for_gpu=True, is_blocked=False), pp=1)
    assert verdict(tmp_path) == ([0], "blocked")


def test_two_ranks_in_different_collectives_that_both_have_made_are_both_named(tmp_path):
    write_rank(tmp_path, 0, WAITS), write_rank(tmp_path, 1, replace(WAITS, collective="all_gather"))
    assert verdict(tmp_path) == ([0, 1], "collective_mismatch")
