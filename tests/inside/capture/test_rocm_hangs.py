"""Runtimes on which a trace hangs, as small libraries that tell their version in the way of the real ones."""

import json
import subprocess

import pytest

from tests.support.gpu_double import gpu_double
from tests.support.snippets import DECODE, TOKEN_LOOP

HIP = "int hipRuntimeGetVersion(int *version) { *version = %d; return 0; }"
SDK = "int rocprofiler_get_version(int *a, int *b, int *c) { *a = 1; *b = %d; *c = %d; return 0; }"
HIP_720, HIP_724 = HIP % 70226015, HIP % 70253211
UNASKED_HIP = "void abort(void); int hipRuntimeGetVersion(int *version) { abort(); }"
# Without torch, which takes seconds to import.
ASK = """
    import sys
    from gpuprof_auto.settings.rocm import known_hang
    print(known_hang(may_start_hip=sys.argv[1] == "True"))
"""


def library(project, name, source):
    path = project.path / name
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", path, project.write("library.c", source)], check=True)
    return str(path)


@pytest.mark.parametrize(
    ("name", "source", "has_started", "interposition", "answer"),
    [
        ("libamdhip64.so", HIP_720, True, "", "ROCm 7.2.0"),
        ("libamdhip64.so", HIP_724, True, "", "None"),
        ("libamdhip64.so.7.2.70200", HIP_724, True, "", "None"),  # a newer one, copied over it
        ("libamdhip64.so.7.2.70200", UNASKED_HIP, False, "", "ROCm 7.2.0"),
        ("libamdhip64.so.7.2.70204", UNASKED_HIP, False, "", "None"),
        ("librocprofiler-sdk.so", SDK % (3, 2), False, "", "rocprofiler-sdk 1.3.2"),
        ("librocprofiler-sdk.so.1.3.2", "", False, "1", "rocprofiler-sdk 1.3.2"),
        ("librocprofiler-sdk.so.1.3.2", SDK % (3, 2), False, "0", "None"),
        ("librocprofiler-sdk.so.1", SDK % (1, 0), False, "", "None"),
        ("librocprofiler-sdk-roctx.so.1.3.2", "", False, "", "None"),
    ],
    ids=lambda value: str(value)[:34],
)
def test_the_loaded_version_decides(project, name, source, has_started, interposition, answer):
    project.write("ask.py", ASK)
    loaded = {"LD_PRELOAD": library(project, name, source), "ROCPROFILER_QUEUE_INTERPOSITION": interposition}
    assert project.run("python", "ask.py", has_started, **loaded).stdout.startswith(answer)


@pytest.mark.slow
def test_a_window_is_refused_and_a_live_capture_too_unless_forced(project):
    hip = library(project, "libamdhip64.so", HIP_720)
    serve = f"""
        import ctypes, select
        ctypes.CDLL({hip!r})
        while not select.select([0], [], [], 0.01)[0]:
            generate()
    """
    project.write("main.py", gpu_double(), TOKEN_LOOP, serve)
    with project.serving("--capture decode:2 --activities cpu") as run:
        run.wait_for_steps()
        refusal = run.gpuprof("capture", "decode:2", expect=2).stderr
        run.gpuprof("capture", "decode:2", "--activities=mem")
        run.gpuprof("capture", "decode:3", "--force")
        ended = run.end()
    assert f"ROCm 7.2.0 ({hip}) can deadlock" in refusal and "--force" in refusal
    assert f"decode:2 failed: ROCm 7.2.0 ({hip})" in ended.stderr
    assert (ended.returncode, ended.trace().steps) == (0, [DECODE] * 3)


@pytest.mark.parametrize(
    ("source", "option"), [(HIP_720, "--force"), (HIP_724, "")], ids=["forced", "replaced"]
)
def test_a_torch_built_for_that_version_captures_if_forced_or_on_another_runtime(project, source, option):
    project.write(
        "main.py", gpu_double(), "torch.version.hip = '7.2.26015-fc0010cf6a'", TOKEN_LOOP, "generate()"
    )
    loaded = library(project, "libamdhip64.so", source)
    run = project.profile(f"--capture decode:2 --activities cpu {option}", LD_PRELOAD=loaded)
    assert (run.trace().steps, run.warnings) == ([DECODE] * 2, [])


@pytest.mark.parametrize(
    ("options", "status"),
    [("", "unsure"), ("--capture=any:1", "failed"), ("--capture=any:1 --force", "unsure")],
)
def test_doctor_warns_and_fails_if_a_capture_would_be_refused(project, options, status):
    loaded = library(project, "libamdhip64.so", HIP_720)
    command = ("gpuprof", "doctor", "--json", *options.split())
    checks = json.loads(project.run(*command, expect=int(status == "failed"), LD_PRELOAD=loaded).stdout)[
        "checks"
    ]
    (check,) = (check for check in checks if check["name"] == "ROCm")
    assert check["status"] == status and check["detail"].startswith(f"ROCm 7.2.0 ({loaded})")
