"""Starting gpuprof-run as its callers do, with no help from a pipe on every stream."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

from tests.support.programs import clean_environment

STEPS = "--step-function=__main__:step=decode"
STEP = "def step(): pass\n"

# Like the real one, it gives the program no signal state of its caller's, and writes its report at the end.
NSYS_DOUBLE = """#!/bin/bash
[ "$2" = --help ] && exit
while [[ $1 = profile || $1 = --* ]]; do [[ $1 = --output=* ]] && stem=${1#*=}; shift; done
set -m
env --default-signal "$@" &
set +m
wait -f
echo report > "$stem.nsys-rep"
"""


def launcher_command(project, *options):
    """With --nsys, a double of that tool is on PATH."""
    command = ["gpuprof-run", "-o", "run", *options]
    if "--nsys" not in options:
        return command
    project.write("bin/nsys", NSYS_DOUBLE).chmod(0o755)
    return ["env", f"PATH={project.path / 'bin'}:{clean_environment()['PATH']}", *command]


@contextmanager
def started(project, *command, **keywords):
    """In a process group of its own, as a shell's job is. That group ends with the block."""
    keywords = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | keywords
    with subprocess.Popen(
        command, cwd=project.path, env=clean_environment(), preexec_fn=os.setpgrp, **keywords
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
