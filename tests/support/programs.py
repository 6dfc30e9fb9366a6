"""Writing a small program, running it under the real commands, and reading what it left."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpuprof_auto.outside.runs.step_log import read_step_log

BIN = Path(shutil.which("gpuprof", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")).parent
IS_NATIVE = not os.environ.get("GPUPROF_PURE_PYTHON")


def clean_environment(**variables):
    ignored = ("SGLANG_", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    return inherited | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"} | variables


def eventually(ask, seconds=120):
    """The first true answer."""
    deadline = time.monotonic() + seconds
    while not (answer := ask()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return answer


class Trace:
    def __init__(self, path):
        self.path = path
        content = path.read_bytes()
        self.document = json.loads(gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content)
        self.events = self.document["traceEvents"] if isinstance(self.document, dict) else self.document

    def slices(self, category):
        found = [event for event in self.events if event["ph"] == "X" and event.get("cat") == category]
        return sorted(found, key=lambda event: (event["ts"], -event["dur"]))

    def names(self, category):
        return [event["name"] for event in self.slices(category)]

    @property
    def spans(self):
        return self.names("user_annotation")

    @property
    def steps(self):
        return [name for name in self.spans if name.startswith("step[")]


@dataclass
class RunFolder:
    directory: Path

    @property
    def manifest(self):
        return json.loads((self.directory / "run.json").read_text())

    @property
    def warnings(self):
        return [warning["name"] for warning in self.manifest["warnings"]]

    @property
    def trace_names(self):
        return sorted(path.name for path in self.directory.glob("*-TP-*.trace.json.gz"))

    def trace(self, pattern="*"):
        (path,) = (p for p in self.directory.glob(f"{pattern}.trace.json.gz") if p.name in self.trace_names)
        return Trace(path)

    @property
    def timeline(self):
        return Trace(self.directory / "timeline.trace.json.gz")

    @property
    def step_logs(self):
        return [read_step_log(path) for path in sorted(self.directory.glob("processes/*/steps.ring"))]

    def gpuprof(self, command, *arguments, expect=0):
        return Project(self.directory.parent).run(
            "gpuprof", command, self.directory, *arguments, expect=expect
        )

    def json(self, command, *arguments, expect=0):
        return json.loads(self.gpuprof(command, *arguments, "--json", expect=expect).stdout)

    def status(self):
        return self.json("status")["ranks"]

    def captured(self):
        """Each capture's status and step numbers."""
        return [(c["status"], [step["number"] for step in c["steps"]]) for c in self.manifest["captures"]]


@dataclass
class Result(RunFolder):
    returncode: int
    stdout: str
    stderr: str


@dataclass
class LiveRun(RunFolder):
    launcher: subprocess.Popen

    def wait_for_steps(self, ranks=1):
        eventually(lambda: (self.directory / "run.json").exists())
        eventually(lambda: sum(rank["step"] > 0 for rank in self.status()) == ranks)
        return self.status()

    def end(self):
        """The programs that tests leave running end when their standard input does."""
        stdout, stderr = self.launcher.communicate(timeout=120)
        return Result(self.directory, self.launcher.returncode, stdout, stderr)


class Project:
    """A folder that a user works in."""

    def __init__(self, path):
        self.path = path
        self._runs = 0

    def write(self, name, *parts):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(map(textwrap.dedent, parts)))
        return file

    def run(self, *command, expect=0, stdin=None, directory=None, **variables):
        done = subprocess.run(
            [str(part) for part in command],
            cwd=self.path,
            env=clean_environment(**variables),
            input=stdin or "",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=600,
        )
        assert expect is None or done.returncode == expect, (
            f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        )
        return Result(directory or self.path, done.returncode, done.stdout, done.stderr)

    def profile(self, options="", *command, **keywords):
        """gpuprof-run OPTIONS COMMAND, by default `python main.py`, into a new run directory."""
        directory, launch = self._launch(options, command)
        return self.run(*launch, directory=directory, **keywords)

    @contextmanager
    def serving(self, options="", *command, **variables):
        """Like `profile`, but left running."""
        directory, launch = self._launch(options, command)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = clean_environment(**variables)
        with subprocess.Popen(
            launch, cwd=self.path, env=environment, text=True, start_new_session=True, **pipes
        ) as launcher:
            try:
                yield LiveRun(directory, launcher)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(launcher.pid, signal.SIGKILL)

    def _launch(self, options, command):
        self._runs += 1
        directory = self.path / f"run-{self._runs}"
        launcher = ["gpuprof-run", "-o", directory, "--profile-id", "id", *options.split()]
        return directory, [*launcher, *(command or ("python", "main.py"))]
