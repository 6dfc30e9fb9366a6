"""Gives damaged copies of a run to every command. Each must answer, or refuse it with a message of its own.

python -X dev -m tests.faults.damaged_runs SEED CASES
"""

import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from random import Random

from gpuprof_auto.outside.cli.main import gpuprof
from tests.faults.damages import DAMAGES
from tests.faults.fuzzing import RUN, SECONDS_A_CASE

COMMANDS = [
    "status run",
    "report run --html page.html",
    "ranks run",
    f"diff {RUN} run",
    "merge run -o merged.json",
    "capture run decode:1",
    "stop run",
    "finish run",
    "report run --json",
]


def exit_status(command):
    try:
        with redirect_stdout(io.StringIO()):
            gpuprof(command.split(), "gpuprof")
    except SystemExit as ended:
        return ended.code


def try_case(seed, outcomes):
    random, damage = Random(seed), DAMAGES[seed % len(DAMAGES)]
    run = shutil.copytree(RUN, Path("run"))
    print(f"seed {seed}: {damage.__name__} {str(damage(run, random))!r}", file=sys.stderr, flush=True)
    for command in COMMANDS:
        try:
            outcomes["refusals" if exit_status(command) == 2 else "answers"] += 1
        except Exception:
            outcomes["failures"] += 1
            print(f"seed {seed}, gpuprof {command}:\n{traceback.format_exc()}")
    subprocess.run(["chmod", "-R", "u+rwx", run], check=True)


if __name__ == "__main__":
    assert sys.flags.dev_mode, "without -X dev, the commands catch what they did not foresee"
    first, outcomes = int(sys.argv[1]), Counter()
    for seed in range(first, first + int(sys.argv[2])):
        signal.alarm(SECONDS_A_CASE)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try_case(seed, outcomes)
            os.chdir("/")
    print(dict(outcomes))
    sys.exit(bool(outcomes["failures"]))
