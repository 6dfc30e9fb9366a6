"""Captures of a hand-written token loop."""

import gzip

import pytest

from tests.support import perfetto
from tests.support.snippets import DECODE, PREFILL, TOKEN_LOOP


def test_the_steps_asked_for_and_the_same_tokens(project):
    project.write("main.py", TOKEN_LOOP, "print(generate(4), generate(4), generate(4))")
    run = project.profile("--capture prefill:2,decode:5 --prefix pre")

    assert run.stdout == project.run("python", "main.py").stdout
    assert run.trace_names == ["pre-id-TP-0-DECODE.trace.json.gz", "pre-id-TP-0-EXTEND.trace.json.gz"]
    assert run.trace("*-EXTEND").steps == [PREFILL] * 2
    decode = run.trace("*-DECODE")
    assert decode.steps == [DECODE] * 5
    assert decode.names("cpu_op").count("aten::embedding") == 5
    assert decode.document["distributedInfo"] == {"rank": 0, "world_size": 1}
    assert not decode.slices("python_function") and "Input Dims" not in decode.slices("cpu_op")[0]["args"]
    children = (
        "select count(*) n from slice s join slice p on s.parent_id = p.id where s.name = 'aten::embedding'"
    )
    assert perfetto.query(decode.path, f"{children} and p.name = '{DECODE}'") == [[(5,)]]
    assert "pre-id-TP-0-DECODE.trace.json.gz: 5 decode steps (2-4,6-7) with 1 break in the rec" in run.stderr
    assert "USDT" not in run.stderr
    assert "stages inferred from the length of input_ids" in run.stderr
    assert all(capture["pause_ms"] > 0 for capture in run.manifest["captures"])
    assert not list(run.directory.rglob("piece-*"))


def test_light_captures_hold_spans_and_no_operators(project):
    project.write("main.py", TOKEN_LOOP, "generate()")
    trace = project.profile("--capture decode:3 --light").trace()
    assert (trace.steps, trace.names("cpu_op")) == ([DECODE] * 3, [])


def test_stacks_and_shapes(project):
    project.write("main.py", TOKEN_LOOP, "generate(); generate()")
    trace = project.profile("--capture decode:9 --with-stack", SGLANG_PROFILE_RECORD_SHAPES="1").trace()
    assert any("main.py" in name and "forward" in name for name in trace.names("python_function"))
    embedding = next(event for event in trace.slices("cpu_op") if event["name"] == "aten::embedding")
    assert embedding["args"]["Input Dims"][:2] == [[50, 16], [2, 1]]
    assert perfetto.query(trace.path, f"select count(*) n from slice where name = '{DECODE}'") == [[(9,)]]


def test_windows_that_fall_short_or_never_fire_say_why(project):
    project.write("main.py", TOKEN_LOOP, "generate(3, batch=3); generate(3, batch=5); generate(3)")
    windows = [
        "decode:1:min_batch=64",
        "prefill:1:min_tokens=99",
        "mixed:1",
        "any:1:start_step=1000",
        "prefill:3:max_pieces=2",
        "decode:4:repeat=3",
    ]
    run = project.profile("--capture " + ",".join(windows))
    for line in [
        "decode:1:min_batch=64 never started: the largest decode batch was 5",
        "prefill:1:min_tokens=99 never started: the largest prefill step had 20 tokens",
        "mixed:1 never started: no mixed step ran, only prefill and decode ones",
        "any:1:start_step=1000 never started: the last step was number 9",
        "prefill:3:max_pieces=2 got too few steps: it reached max_pieces=2",
        "decode:4:repeat=3 got too few steps: the run ended after 6 decode steps",
        "1 of its 3 repeats",
    ]:
        assert line in run.stderr
    assert run.trace("id_3-TP-0-DECODE").steps == [DECODE] * 2


def test_a_finished_capture_survives_sigkill(project):
    project.write("main.py", TOKEN_LOOP, "import os; generate(4); os.kill(os.getpid(), 9)")
    run = project.profile("--capture decode:3,decode:1:min_batch=9", expect=-9)
    assert run.trace().steps == [DECODE] * 3
    assert "the largest decode batch was 2" in run.stderr


def test_a_kill_in_mid_capture_keeps_the_earlier_pieces(project):
    project.write("main.py", TOKEN_LOOP, "import os; generate(3); generate(3); os._exit(7)")
    run = project.profile("--capture decode:9", expect=7)
    assert run.trace().steps == [DECODE] * 2
    assert "decode:9 got too few steps: the process ended abruptly" in run.stderr


def test_no_capture_starts_past_max_disk(project):
    project.write("main.py", TOKEN_LOOP, "generate(200)")
    run = project.profile("--capture decode:30:repeat=5 --max-disk 50kB")
    assert run.captured() == [("complete", list(range(2, 32))), ("never_fired", [])]
    assert run.warnings == ["max-disk"]


@pytest.mark.parametrize("idling", ["time.sleep(1.5)", "for _ in range(200_000): poll()"])
def test_idling_inside_a_window_adds_little_and_uses_no_time(project, idling):
    project.write("main.py", TOKEN_LOOP, f"import time\ndef poll(): pass\ngenerate(3)\n{idling}\ngenerate(4)")
    trace = project.profile("--capture decode:5:max_seconds=1 --span __main__:poll").trace()
    assert trace.steps == [DECODE] * 5
    assert len(gzip.decompress(trace.path.read_bytes())) < 1_000_000


def test_max_seconds_ends_a_capture_when_no_further_step_comes(project):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import time
        generate(3)
        deadline = time.monotonic() + 60
        while torch.autograd._profiler_enabled() and time.monotonic() < deadline:
            sum(range(100_000))
        print(torch.autograd._profiler_enabled())
        """,
    )
    run = project.profile("--capture decode:9:max_seconds=0.5")
    assert (run.stdout, run.captured()) == ("False\n", [("short", [2, 3])])


def test_gpu_only_without_a_gpu_is_a_failure_with_a_reason(project):
    project.write("main.py", TOKEN_LOOP, "print(len(generate()))")
    run = project.profile("--capture decode:2 --activities gpu")
    assert (run.stdout, run.trace_names) == ("8\n", [])
    assert "decode:2 failed: GPU activity was asked for, and this process uses no GPU" in run.stderr


def test_a_torch_without_the_private_calls_uses_the_public_ones(project):
    project.write("main.py", TOKEN_LOOP, "del torch.autograd._prepare_profiler; generate()")
    run = project.profile("--capture decode:2:repeat=2")
    assert (run.captured(), run.warnings) == ([("complete", [2, 3]), ("complete", [4, 5])], [])


@pytest.mark.slow
def test_torchrun_ranks(project):
    project.write("main.py", TOKEN_LOOP, "torch.distributed.init_process_group('gloo'); generate()")
    torchrun = ["torchrun", "--nproc-per-node=3", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*torchrun, "--local-addr=127.0.0.1", "main.py"]
    run = project.profile("--capture decode:2 --ranks 0,2", *command, GLOO_SOCKET_IFNAME="lo")
    assert run.trace_names == ["id-TP-0-DECODE.trace.json.gz", "id-TP-2-DECODE.trace.json.gz"]
    assert run.trace("*-TP-2-*").document["distributedInfo"] == {"rank": 2, "world_size": 3}
    assert "steps on ranks 0-2: 1 prefill, 7 decode" in run.stderr


def test_ranks_that_do_not_exist(project):
    project.write("main.py", TOKEN_LOOP, "generate()")
    stderr = project.profile("--capture decode:2 --ranks 4").stderr
    assert "decode:2 never started: --ranks names none of the ranks that ran (0)" in stderr


@pytest.mark.slow
def test_two_processes_of_one_rank_both_keep_their_trace(project):
    project.write("main.py", TOKEN_LOOP, "import sys; generate(batch=int(sys.argv[1]))")
    run = project.profile("--capture decode:1", "sh", "-c", "python main.py 1; python main.py 3")
    assert run.trace("id-*").steps + run.trace("id.2-*").steps == ["step[DECODE bs=1]", "step[DECODE bs=3]"]
