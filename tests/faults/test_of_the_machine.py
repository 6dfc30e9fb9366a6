"""The disk, the clock and the launcher's own place go wrong."""

import subprocess

import pytest

from tests.support.programs import RunFolder
from tests.support.snippets import DECODE, TOKEN_LOOP

GENERATE_AND_EXIT = "print(generate(), generate()); raise SystemExit(7)"


def with_a_mount(options):
    script = f'mkdir -p out && mount -t tmpfs -o {options} none out && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


def test_a_read_only_output_folder(project, unharmed):
    project.write("main.py", "print('served'); raise SystemExit(7)")
    last_line = unharmed("--capture decode:2", with_a_mount("ro")).stderr.splitlines()[-1]
    assert "ran unprofiled" in last_line and "Read-only file system" in last_line


def test_the_whole_run_directory_vanishes_in_mid_capture(project, unharmed):
    project.write(
        "main.py", TOKEN_LOOP, "import shutil; generate(2); shutil.rmtree('out', True)", GENERATE_AND_EXIT
    )
    assert "is gone, and with it the step logs and captures" in unharmed("--capture decode:3").stderr


def test_the_disk_fills_up_in_mid_capture(project, unharmed):
    project.write(
        "main.py",
        TOKEN_LOOP,
        "import os; generate(2); os.system('cat /dev/zero > out/ballast 2> /dev/null')",
        GENERATE_AND_EXIT,
    )
    run = unharmed("--capture decode:3,decode:1:start_step=12 --step-log-size 1MB", with_a_mount("size=4m"))
    summary = run.stderr.partition("summary of")[2]
    assert "steps: 3 prefill, 15 decode" in summary
    assert "decode:3 failed" in summary and "No space left on device" in summary


JUMPING_CLOCK = """
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <time.h>
    static long jumped_s;
    void jump(long seconds) { jumped_s += seconds; }
    int clock_gettime(clockid_t clock, struct timespec *now) {
        static int (*real)(clockid_t, struct timespec *);
        if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
        int result = real(clock, now);
        if (clock == CLOCK_REALTIME) now->tv_sec += jumped_s;
        return result;
    }
"""


@pytest.mark.parametrize("seconds", [3600, -3600])
@pytest.mark.slow
def test_the_wall_clock_jumps_inside_a_capture(project, unharmed, seconds):
    library = project.path / "clock.so"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", library, project.write("c.c", JUMPING_CLOCK)], check=True
    )
    project.write(
        "main.py",
        TOKEN_LOOP,
        f"""
        import ctypes, time
        decode, began = lambda: model(torch.ones(2, 1, dtype=torch.long)), time.time()
        decode()
        ctypes.CDLL(None).jump(ctypes.c_long({seconds}))
        print([decode().shape for _ in range(20)], round((time.time() - began) / 3600))
        """,
    )
    run = unharmed("--capture decode:3,decode:2:start_step=10", LD_PRELOAD=str(library))
    assert run.stdout.endswith(f" {seconds // 3600}\n")
    assert "the wall clock jumped" in run.stderr
    assert run.trace("id_2-*").steps == [DECODE] * 2
    steps = run.timeline.slices("step")
    assert len(steps) == 21 and steps[-1]["ts"] - steps[0]["ts"] < 600e6


@pytest.mark.slow
def test_the_launcher_as_pid_1_reaps_orphans_and_passes_signals_on(project, unharmed):
    project.write(
        "main.py",
        TOKEN_LOOP,
        """
        import os, signal, subprocess, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (print(generate()), sys.exit(7)))
        if os.getpid() != 1:
            orphan = subprocess.check_output("sleep 0.1 > /dev/null & echo $!", shell=True, text=True)
            while os.path.exists(f"/proc/{orphan.strip()}"):
                time.sleep(0.05)
        os.kill(1, signal.SIGTERM)  # as a container's runtime does; this 1 is of our own namespace
        time.sleep(60)
        """,
    )
    run = unharmed("--capture decode:2", ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"])
    assert (run.returncode, run.trace().steps) == (7, [DECODE] * 2)


@pytest.mark.parametrize("inner_options", [[], ["-o", "elsewhere"]])
@pytest.mark.slow
def test_one_launcher_inside_another(project, inner_options):
    project.write("main.py", TOKEN_LOOP, GENERATE_AND_EXIT)
    run = project.profile("--capture decode:2", "gpuprof-run", *inner_options, "python", "main.py", expect=7)
    assert run.stdout == project.run("python", "main.py", expect=7).stdout
    (warning,) = run.manifest["warnings"]
    assert warning["name"] == "nested-run" and "--step-function" not in run.stderr
    inner = RunFolder(project.path / warning["message"].partition(" into ")[2])
    assert inner.trace().steps == [DECODE] * 2


@pytest.mark.slow
def test_two_runs_start_in_one_folder_at_once(project):
    project.write("main.py", TOKEN_LOOP, "import sys; print(len(generate(int(sys.argv[1]))))")
    one = "gpuprof-run -o same --profile-id id --capture decode:99 python main.py"
    assert sorted(project.run("sh", "-c", f"{one} 3 & {one} 5; wait").stdout.split()) == ["3", "5"]
    runs = [RunFolder(manifest.parent) for manifest in project.path.rglob("run.json")]
    assert sorted(len(run.trace().steps) for run in runs) == [2, 4]
