"""What the step log holds, and what it survives."""

import json
import random
import struct

import pytest

from gpuprof_auto.outside.runs.step_log import read_step_log
from gpuprof_auto.rundir.step_log import STEP, STEPS
from tests.support import perfetto
from tests.support.snippets import DECODE, PREFILL, TOKEN_LOOP

OWN_LOOP = "--step-function __main__:step=decode --span __main__:part"
SMALL = f"{OWN_LOOP} --step-log-size 1MB"
PARTS = """
    import gc, os, threading, time
    def part(work=bool): work()
    def step(work=bool): part(work)
"""


def names(log, records):
    return [log.name(code) for code in records["name"]]


def test_a_bare_run_gives_a_timeline(project):
    project.write("main.py", TOKEN_LOOP, "generate()")
    run = project.profile("--span __main__:generate")
    assert f"gpuprof capture {run.directory} decode:5" in run.stderr.splitlines()[0]
    steps = run.timeline.slices("step")
    assert [step["name"] for step in steps] == [PREFILL] + [DECODE] * 7
    assert [(s["args"]["number"], s["args"]["tokens"]) for s in steps[:2]] == [(1, 8), (2, 2)]
    assert all(step["args"]["cpu_ns"] > 0 and "device_ns" not in step["args"] for step in steps)
    (whole,) = run.timeline.slices("user_annotation")
    assert whole["ts"] < steps[0]["ts"] < steps[-1]["ts"] < whole["ts"] + whole["dur"]
    count = "select count(*) n from slice where name glob 'step[[]*'"
    assert perfetto.query(run.timeline.path, count) == [[(8,)]]
    (ring,) = run.directory.glob("processes/*/steps.ring")
    assert ring.stat().st_size < 20_000


def test_only_a_process_that_reaches_a_probe_has_a_log_and_it_can_be_switched_off(project):
    look = "import glob; print([os.path.getsize(f) for f in glob.glob('run-*/processes/*/steps.ring')])"
    project.write("main.py", PARTS, "gc.collect()", look, "step()", look)
    off = project.profile(f"{OWN_LOOP} --no-step-log")
    assert (off.stdout, off.manifest["timeline"]) == ("[]\n[]\n", None)
    assert off.manifest["ranks"][0]["steps"] == {"decode": 1}
    assert project.profile(OWN_LOOP).stdout == f"[]\n[{100 << 20}]\n"


KILLS = """
    import json, mmap, os, random, signal, time

    def step():
        seen[0] += 1
        sum(range(3000))
        seen[1] += 1

    random.seed(0)
    for _ in range(100):
        seen = memoryview(mmap.mmap(-1, 24)).cast("q")  # steps entered, about to return, and returned
        if not (pid := os.fork()):
            while seen[2] < 10_000:
                step()
                seen[2] += 1
            signal.pause()
        while not seen[0]:
            time.sleep(0.001)
        time.sleep(random.uniform(0, 0.02))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        print(json.dumps(seen.tolist()), flush=True)
"""


def test_a_hundred_kills_lose_no_step(project):
    project.write("main.py", KILLS)
    run = project.profile("--step-function __main__:step --step-log-size 2MB")
    witnessed, killed_in_a_step = list(map(json.loads, run.stdout.splitlines())), 0
    assert len(witnessed) == 100
    for (entered, leaving, returned), log in zip(witnessed, run.step_logs, strict=True):
        numbers, is_open = log.steps["number"].tolist(), log.steps["end_ns"] == 0
        assert numbers in (list(range(1, entered + 1)), list(range(1, entered + 2)))
        assert not is_open[:returned].any()
        if entered > leaving:
            assert len(numbers) == entered and is_open[-1]
            killed_in_a_step += 1
    assert killed_in_a_step >= 10
    assert sum(step["args"].get("open", False) for step in run.timeline.slices("step")) >= killed_in_a_step


def test_totals_survive_the_ring_coming_round(project):
    project.write("main.py", PARTS, "for _ in range(20_000): step()")
    run = project.profile(SMALL)
    (log,), (worker,) = run.step_logs, run.manifest["ranks"]
    assert 3500 < len(log.steps) < 4000
    assert log.steps["number"].tolist() == list(range(20_001 - len(log.steps), 20_001))
    assert worker["steps"] == {"decode": 20_000}
    assert f"is full: it begins at step {log.steps['number'][0]:,}" in run.json("report")["notes"][0]
    assert worker["step_time_ms"]["decode"] > (log.steps["end_ns"] - log.steps["start_ns"]).sum() / 1e6


def test_spans_that_were_overwritten_are_said_even_if_no_step_was(project):
    project.write("main.py", PARTS, "for _ in range(100): step(lambda: [part() for _ in range(500)])")
    run = project.profile(SMALL)
    assert run.manifest["overwritten"] == [{"rank": 0, "kinds": ["spans"], "first_step": 1}]
    assert "the step log is full: its oldest spans are overwritten" in run.stderr
    assert "is full" in run.json("report")["notes"][0]


def test_a_span_may_be_named_by_any_object(project):
    project.write(
        "main.py",
        "from gpuprof_auto import profile_range",
        "for name in (7, ['a'], 'plain'):\n    with profile_range(name): pass",
    )
    (log,) = project.profile().step_logs
    assert list(names(log, log.spans)) == ["7", "['a']", "plain"]


def test_a_kind_of_record_from_a_later_release_is_kept_and_changes_no_answer(project):
    project.write("main.py", PARTS, "for _ in range(100): step()")
    run = project.profile(OWN_LOOP)
    stages, (path,) = run.json("report")["stages"], run.directory.glob("processes/*/steps.ring")
    content, records = bytearray(path.read_bytes()), struct.pack("<4q", 7, 1, 8, 2)
    (count,) = struct.unpack_from("<Q", content, 40)  # offsets as in docs/formats.md
    entry = (b"comets", len(content), len(records), len(records), 0, b"tail:q start_ns:q")
    struct.pack_into("<16s4Q208s", content, 48 + 256 * count, *entry)
    struct.pack_into("<2Q", content, 32, 0, count + 1)  # not trimmed, so finish writes it anew
    path.write_bytes(content + records)
    run.gpuprof("finish")
    (log,) = run.step_logs
    assert log.header.is_trimmed and log.records["comets"].tobytes() == records
    assert (run.json("report")["stages"], run.warnings) == (stages, [])


def test_a_spinning_loop_pushes_out_no_step_and_none_of_their_spans(project):
    project.write("main.py", PARTS, "for _ in range(50): step()", "for _ in range(300_000): part()", "step()")
    (log,) = (run := project.profile(SMALL)).step_logs
    assert len(log.steps) == 51 and len(log.idle_spans)
    assert "its oldest spans between steps are overwritten" in run.stderr
    for step in log.steps:
        inside = (log.spans["start_ns"] >= step["start_ns"]) & (log.spans["end_ns"] <= step["end_ns"])
        assert "part" in names(log, log.spans[inside])


def test_threads_and_a_fork_inside_a_step(project):
    project.write(
        "main.py",
        PARTS,
        """
        import sys
        sys.setswitchinterval(1e-6)
        threads = [threading.Thread(target=lambda: [step() for _ in range(2000)]) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        parent = os.getpid()
        step(os.fork)
        if os.getpid() == parent:
            os.wait()
        else:
            step()
        """,
    )
    run = project.profile(OWN_LOOP)
    parent, child = run.step_logs
    assert sorted(parent.steps["number"]) == list(range(1, 8002)) and parent.steps["end_ns"].all()
    assert names(parent, parent.spans).count("part") == 8001
    assert child.steps["number"].tolist() == [1] and run.warnings == []


def test_a_full_disk_is_a_warning(project):
    project.write("main.py", PARTS, "for _ in range(99_999): step()", "print('served')")
    mount = "mkdir small && mount -t tmpfs -o size=1m none small"
    script = f"{mount} && gpuprof-run -o small/run {OWN_LOOP} python main.py"
    result = project.run("unshare", "--map-root-user", "--mount", "sh", "-c", script)
    assert result.stdout == "served\n" and "steps: 99999 decode" in result.stderr
    assert "cannot be reserved: [Errno 28] No space left on device [no-step-log]" in result.stderr


@pytest.mark.slow
def test_pauses_and_the_stack_of_an_overrun(project):
    project.write(
        "main.py",
        PARTS,
        """
        import torch
        def dawdle(): time.sleep(0.5)
        for _ in range(20): step()
        step(gc.collect)
        step(lambda: torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)))
        step(dawdle)
        """,
    )
    run = project.profile(f"{OWN_LOOP} --capture decode:1:start_step=3")
    (log,) = run.step_logs

    def pauses_in(number):
        step = log.steps[number - 1]
        inside = (log.pauses["start_ns"] >= step["start_ns"]) & (log.pauses["end_ns"] <= step["end_ns"])
        return [name for name in names(log, log.pauses[inside]) if name != "cpu.wait"]

    assert pauses_in(21) == ["gc generation 2"] and "torch.compile" in pauses_in(22)
    assert [name for name in names(log, log.pauses) if "capture" in name] == ["capture.start", "capture.stop"]
    assert log.steps["is_captured"].nonzero()[0].tolist() == [2]
    samples = [event["args"] for event in run.timeline.events if event["name"] == "overrun"]
    stack = next(sample["stack"] for sample in samples if sample["step"] == 23)
    assert [frame.split()[-1] for frame in stack] == ["dawdle", "part", "step", "<module>"]
    assert log.steps[22]["cpu_ns"] < (log.steps[22]["end_ns"] - log.steps[22]["start_ns"]) / 2


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_log_gives_its_whole_records(project, seed):
    project.write("main.py", PARTS, "for _ in range(100): step()")
    run = project.profile(OWN_LOOP)
    (path,) = run.directory.glob("processes/*/steps.ring")
    content, region = bytearray(path.read_bytes()), read_step_log(path).header.regions[STEPS]
    slots = range(region.offset, region.offset + region.size, STEP.size)
    torn = random.Random(seed).sample(range(90), 5)
    for index in torn:  # as a kill in the middle of a write leaves it
        content[slots[index] + 40 : slots[index] + STEP.size] = bytes(STEP.size - 40)
    path.write_bytes(content[: slots[90] + 17])
    assert read_step_log(path).steps["number"].tolist() == [n + 1 for n in range(90) if n not in torn]
    path.write_bytes(b"something else")
    assert "it is not a step log [no-step-log]" in run.gpuprof("finish").stderr
