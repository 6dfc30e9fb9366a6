"""gpuprof-run, as the program and its caller see it."""

import json
import os
import pty
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.programs import RunFolder, clean_environment, eventually
from tests.support.snippets import DECODE, TOKEN_LOOP

COUNT_SIGNALS = """
    import os, signal, time
    wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    print("ready", flush=True)
    seen = [signal.sigwait(wanted)]
    while another := signal.sigtimedwait(wanted, 1):
        seen.append(another.si_signo)
    print("seen", *map(int, seen), flush=True)
    raise SystemExit(40)
"""


def start(project, *arguments, **keywords):
    command = ["gpuprof-run", "-o", "run", *arguments, "python", "main.py"]
    keywords = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True} | keywords
    return subprocess.Popen(command, cwd=project.path, env=clean_environment(), **keywords)


def test_input_output_arguments_and_exit_status(project):
    project.write("main.py", "import sys; print(sys.stdin.read().upper(), sys.argv[1:]); sys.exit(42)")
    run = project.profile("--", "python", "main.py", "--capture", "a b", "--", "-o", stdin="hello", expect=42)
    assert run.stdout == "HELLO ['--capture', 'a b', '--', '-o']\n"
    assert run.manifest["exit_status"] == 42


def test_signal_state_and_open_files_are_inherited_unchanged(project):
    show = "grep -E 'Sig(Blk|Ign)' /proc/self/status | head -2; ls /proc/self/fd; echo through >&7"
    script = f'trap "" HUP; exec 7>&1; $LAUNCHER bash -c "{show}"'

    def state(launcher):
        lines = project.run("bash", "-c", script, LAUNCHER=launcher).stdout.splitlines()
        # Signals 32 and 33 belong to the C library.
        return [int(line.split()[1], 16) & 0x7FFFFFFF if line.startswith("Sig") else line for line in lines]

    assert state("gpuprof-run") == state("")


def test_the_c_locale_stays(project):
    unset = ("env", "-u", "LANG", "-u", "LC_ALL", "-u", "LC_CTYPE")
    assert project.run(*unset, "gpuprof-run", "sh", "-c", "echo [$LC_CTYPE]").stdout == "[]\n"


@pytest.mark.parametrize("in_the_caller", ["--default-signal", "--ignore-signal"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL", "SIGSEGV", "SIGPIPE", "SIGRTMAX"])
def test_death_by_signal(project, name, in_the_caller):
    number = int(getattr(signal, name))
    program = ["env", "--default-signal", "sh", "-c", f"kill -{number} $$"]
    run = project.run("env", in_the_caller, "gpuprof-run", "-o", ".", *program, expect=-number)
    assert run.manifest["exit_status"] == -number


def test_ctrl_c_at_a_terminal_arrives_once_and_the_program_can_read_it(project):
    project.write("main.py", "print('got', input('name? '))", COUNT_SIGNALS)
    terminal, programs_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), programs_end)
    with start(
        project, **streams, preexec_fn=lambda: os.close(os.open(os.ttyname(0), os.O_RDWR))
    ) as launcher:
        os.close(programs_end)
        screen = b""
        for awaited, keys in [(b"name? ", b"Ada\n"), (b"ready", b"\x03"), (b"summary of", b"")]:
            while awaited not in screen:
                screen += os.read(terminal, 4096)
            os.write(terminal, keys)
    os.close(terminal)
    assert b"got Ada" in screen and b"seen 2\r\n" in screen
    assert launcher.returncode == 40


def test_traces_appear_while_the_program_runs(project):
    project.write("main.py", TOKEN_LOOP, "generate(); input()")
    with start(project, "--capture=decode:3", stdin=subprocess.PIPE, stderr=subprocess.PIPE) as launcher:
        announcement = next(line for line in launcher.stderr if line.startswith("gpuprof: wrote "))
        assert "3 decode steps (2-4)" in announcement
        assert RunFolder(project.path / "run").trace().steps == [DECODE] * 3
        launcher.communicate("\n")
    assert launcher.returncode == 0


def test_a_killed_launcher_leaves_the_program_running_and_the_run_finishable(project):
    project.write("main.py", TOKEN_LOOP, "print('ready', flush=True); input(); print(len(generate()))")
    with start(project, "--capture=decode:3", stdin=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.kill()
        assert launcher.communicate("\n")[0] == "8\n"
    summaries = [project.run("gpuprof", "finish", "run").stderr for _ in range(2)]
    assert summaries[0] == summaries[1] and "3 decode steps" in summaries[0]
    assert RunFolder(project.path / "run").trace().steps == [DECODE] * 3


def test_traces_appear_meanwhile_and_the_launcher_holds_neither_them_nor_a_zombie(project):
    project.write("main.py", TOKEN_LOOP, "generate(); input()")
    with start(project, "--capture=decode:3", stdin=subprocess.PIPE, stderr=subprocess.PIPE) as launcher:
        assert any("3 decode steps" in line for line in launcher.stderr)
        process = psutil.Process(launcher.pid)
        assert not any("arrow" in library.path for library in process.memory_maps())
        eventually(lambda: len(process.children()) == 2)  # the program and the witness
        launcher.communicate("\n")


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--capture", "decod:5"], {}, "bad --capture 'decod:5': unknown stage 'decod': expected prefill"),
        (["--capture", ""], {}, "--capture is empty"),
        (["--nvtx=everything"], {}, "bad --nvtx 'everything': expected a list of scheduler, forward"),
        (["--captrue=decode:5"], {}, "--capture"),
        ([], {"GPUPROF_LIGHT": "perhaps"}, "bad GPUPROF_LIGHT 'perhaps': expected 1/0"),
    ],
)
def test_bad_settings_are_refused_before_the_program_starts(project, arguments, variables, message):
    result = project.run("gpuprof-run", *arguments, "touch", "started", expect=2, **variables)
    assert message in result.stderr and "Traceback" not in result.stderr
    assert list(project.path.iterdir()) == []


def test_a_flag_beats_its_variable(project):
    result = project.profile("--capture any:1", "printenv", "GPUPROF_CAPTURE", GPUPROF_CAPTURE="nonsense")
    assert result.stdout == "any:1\n"


def test_commands_that_cannot_run(project):
    assert (
        "no-such-command: command not found"
        in project.run("gpuprof-run", "no-such-command", expect=127).stderr
    )
    project.write("script", "echo ran $1")
    assert "not an executable file" in project.run("gpuprof-run", "./script", expect=126).stderr
    assert not (project.path / "gpuprof-runs").exists()
    (project.path / "script").chmod(0o755)
    assert project.run("gpuprof-run", "./script", "well").stdout == "ran well\n"


def test_empty_runs_say_why(project):
    assert "no Python process loaded gpuprof" in project.profile("", "true").stderr
    stderr = project.profile("--capture decode:5", "python", "-c", "pass").stderr
    assert "nothing attached: the program imported no known engine" in stderr
    assert "--step-function" in stderr and "decode:5 never started: no step ran" in stderr


def test_disable_does_nothing_at_all(project):
    result = project.run("gpuprof-run", "sh", "-c", "echo [$PYTHONPATH]", GPUPROF_DISABLE="1", PYTHONPATH="")
    assert (result.stdout, result.stderr, list(project.path.iterdir())) == ("[]\n", "", [])


def test_run_directories_are_private_and_never_reused(project):
    for _ in range(2):
        project.run("gpuprof-run", "true", SGLANG_TORCH_PROFILER_DIR="traces")
        project.run("gpuprof-run", "-o", "same", "true")
    dated = list((project.path / "traces").iterdir())
    assert len(dated) == 2 and all(path.name.startswith(time.strftime("%Y")) for path in dated)
    assert {path.stat().st_mode & 0o777 for path in dated} == {0o700}
    assert len(list((project.path / "same").rglob("run.json"))) == 2


def test_env_for_a_shell(project):
    project.write("main.py", TOKEN_LOOP, "generate()")
    script = """eval "$(gpuprof env -o "it's here" --capture decode:2)"; cd /; python $OLDPWD/main.py"""
    project.run("bash", "-ec", script + '; gpuprof finish "$GPUPROF_DIR"')
    assert RunFolder(project.path / "it's here").trace().steps == [DECODE] * 2


def test_env_as_json(project):
    result = project.run(
        "gpuprof", "env", "--json", "--light", PYTHONPATH="/mine", SGLANG_ENABLE_NVTX_FORWARD="1"
    )
    variables = json.loads(result.stdout)
    assert (variables["GPUPROF_LIGHT"], variables["GPUPROF_NVTX"]) == ("1", "forward")
    assert variables["PYTHONPATH"].endswith("sitecustomize:/mine")
    assert variables["GPUPROF_DIR"].startswith(str(project.path / "gpuprof-runs"))


def test_finish_refuses_other_folders_and_newer_formats(project):
    assert "is not a run directory" in project.run("gpuprof", "finish", ".", expect=2).stderr
    assert list(project.path.iterdir()) == []
    project.write("run.json", '{"format_version": 99}')
    assert "upgrade gpuprof-auto" in project.run("gpuprof", "finish", ".", expect=2).stderr


def test_workers_that_share_a_rank_are_told_apart(project):
    """As gunicorn's are."""
    project.write(
        "main.py",
        """
        import os, time
        def step(seconds): time.sleep(seconds)
        for slowness in (1, 2):
            if not (pid := os.fork()):
                for number in range(40):
                    step(0.3 if (slowness, number) == (2, 30) else 0.005 * slowness)
                os._exit(0)
            print(pid)
        os.wait(), os.wait()
        """,
    )
    run = project.profile("--step-function __main__:step=decode")
    fast, slow = run.stdout.split()[-2:]
    assert f"steps of pid {fast}: 40" in run.stderr and f"steps of pid {slow}: 40" in run.stderr
    assert run.json("ranks", expect=1)["sentences"][0].startswith(f"Rank 0 (pid {slow})")
    assert f"step 31, rank 0 (pid {slow})" in " ".join(run.gpuprof("report").stdout.split())


def test_a_bad_probe_file_is_named_once(project):
    project.write("mine.toml", "x = [")
    assert project.profile("--probes mine.toml", "true", expect=2).stderr.count("mine.toml") == 1


def test_the_launcher_loads_no_library_that_starts_threads_before_the_program(project):
    code = "import sys, gpuprof_auto.outside.cli.launching; print({'numpy', 'pyarrow'} & set(sys.modules))"
    assert project.run("python", "-c", code).stdout == "set()\n"
