"""A large window is written in more pieces. Load on the test machine can only make those smaller."""

import pytest

from gpuprof_auto.inside.capture.cuts import Cuts
from gpuprof_auto.inside.capture.pause_limit import PauseLimit
from tests.support.gpu_double import gpu_double, gpu_log
from tests.support.pieces import pieces_by_process
from tests.support.snippets import DECODE, TOKEN_LOOP

# Each write takes `WRITE_S` longer for each step in it.
SLOW_WRITES = """
    import os, time, torch

    unwritten, disable = 0, torch.autograd._disable_profiler

    def disable_slowly():
        global unwritten
        time.sleep(WRITE_S * unwritten)
        unwritten = 0
        return disable()

    torch.autograd._disable_profiler = disable_slowly

    def step():
        global unwritten
        unwritten += 1
        until = time.thread_time() + 0.004
        while time.thread_time() < until:
            pass
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.ones(1))
"""
STEP = "--step-function __main__:step=decode"


def test_a_large_window_holds_all_its_steps_and_operators(project):
    heavy = "model.register_forward_hook(lambda *_: [torch.ones(1).sin() for _ in range(300)] and None)"
    project.write("main.py", TOKEN_LOOP, heavy, "generate(41)")
    run = project.profile("--capture decode:40:max_pause=0.02:max_pieces=1")
    assert run.captured() == [("complete", list(range(2, 42)))]
    assert run.manifest["captures"][0]["pieces"] > 1
    trace = run.trace()
    assert (trace.steps, trace.names("cpu_op").count("aten::sin")) == ([DECODE] * 40, 40 * 300)


@pytest.mark.slow
def test_ranks_cut_at_the_same_steps_and_the_slowest_writer_sets_the_size(project):
    ranks = """
        rank = int(os.fork() == 0)
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        WRITE_S = 0.025 * rank
        for _ in range(60):
            step()
        rank or os.wait()
    """
    project.write("main.py", SLOW_WRITES, ranks)
    run = project.profile(f"{STEP} --capture decode:60:max_pause=0.25:max_pieces=1", GLOO_SOCKET_IFNAME="lo")
    assert run.captured() == [("complete", list(range(1, 61)))] * 2
    first, second = pieces_by_process(run)
    assert first == second and max(map(len, first[1:])) <= 0.25 / 0.025


@pytest.mark.slow
def test_writing_uses_up_no_max_seconds_and_a_write_that_cannot_be_split_is_told(project):
    project.write("main.py", SLOW_WRITES, "WRITE_S = 0.6\nfor _ in range(4): step()")
    run = project.profile(f"{STEP} --capture decode:4:max_pause=0.01:max_seconds=1")
    assert (pieces_by_process(run), run.warnings) == ([[[1], [2], [3], [4]]], ["long-pause"])


def test_an_outer_tool_is_stopped_only_once(project):
    project.write("main.py", gpu_double(), SLOW_WRITES, "WRITE_S = 0\nfor _ in range(4): step()")
    project.profile(f"{STEP} --capture decode:4:max_pause=0.001 --activities cpu,cuda_profiler")
    assert gpu_log(project).count("cudaProfilerStop") == 1


def simulate(path, work_s, write_s):
    """Each rank's pieces at a max_pause of 5. Both arguments hold seconds, by rank and step."""
    limits = [PauseLimit(5, False, Cuts(path, rank)) for rank in range(len(work_s))]
    pieces = [[[0]] for _ in limits]
    for number in range(1, len(work_s[0])):
        for rank, limit in enumerate(limits):
            held = pieces[rank][-1]
            worked_s = sum(work_s[rank][step] for step in held)
            if limit.is_reached_before(number, len(held), worked_s):
                limit.piece_was_written(len(held), worked_s, int(1e9 * sum(write_s[rank][s] for s in held)))
                pieces[rank].append([])
            pieces[rank][-1].append(number)
    return pieces


def pauses(pieces, write_s):
    return [sum(write_s[step] for step in piece) for piece in pieces]


@pytest.mark.parametrize("write_s", [0.001, 0.01, 0.045])
def test_pieces_grow_to_the_limit_and_no_further(tmp_path, write_s):
    writes = [[write_s / 3] * 2000, [write_s] * 2000]
    light, heavy = simulate(tmp_path / "cuts", [[0.01] * 2000] * 2, writes)
    assert light == heavy and max(pauses(heavy, writes[1])) <= 5
    assert len(heavy) <= 2 + 2000 * write_s / 2.5


def test_a_rank_whose_steps_grow_does_not_wait_for_the_agreed_cut(tmp_path):
    work_s = [[0.001] * 1000, [0.001] * 10 + [0.1] * 990]
    writes = [[2 * seconds for seconds in rank] for rank in work_s]
    assert max(pauses(simulate(tmp_path / "cuts", work_s, writes)[1], writes[1])) <= 2 * 5


@pytest.mark.parametrize(("name", "longest_s"), [("damaged", 5), ("gone/cuts", 5), ("wrong", 2 * 5)])
def test_a_file_that_is_of_no_use_leaves_the_pause_bounded(tmp_path, name, longest_s):
    (tmp_path / "damaged").write_bytes(b"\xff\nstep 1 more -1\nrank 0 cost nan 1\nstep")
    (tmp_path / "wrong").write_bytes(b"step 1 more 999999\n")
    (pieces,) = simulate(tmp_path / name, [[0.01] * 2000], [[0.02] * 2000])
    assert max(pauses(pieces, [0.02] * 2000)) <= longest_s
