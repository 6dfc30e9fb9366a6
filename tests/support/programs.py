"""Writing a small program, running it under the real commands, and reading what it left."""

import gzip
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

BIN = Path(sys.executable).parent


def clean_environment(**variables):
    ignored = ("GPUPROF_", "SGLANG_", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    return inherited | {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"} | variables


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

    def captured(self):
        """Each capture's status and step numbers."""
        return [(c["status"], [step["number"] for step in c["steps"]]) for c in self.manifest["captures"]]


@dataclass
class Result(RunFolder):
    returncode: int
    stdout: str
    stderr: str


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
        self._runs += 1
        directory = self.path / f"run-{self._runs}"
        launcher = ["gpuprof-run", "-o", directory, "--profile-id", "id", *options.split()]
        return self.run(*launcher, *(command or ("python", "main.py")), directory=directory, **keywords)
