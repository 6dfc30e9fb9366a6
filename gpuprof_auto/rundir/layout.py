"""Where things lie in a run directory. docs/formats.md describes it."""

import errno
import fcntl
import os
import re
import shlex
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

FORMAT_VERSION = 2
GRAPH_CAPTURE_FOLDERS = ("graph_capture_profile", "capture_traces")  # SGLang's, which is ours too; vLLM's
_STEP_LOG, _HISTORY = "steps.ring", "history"
_PROCESS_FOLDER = re.compile(r"[0-9a-f]+-.*-[0-9]{1,9}")
_DATED_RUN = re.compile(r"([0-9]{8}-[0-9]{6})(?:-([0-9]{1,9}))?")
_EXIT_MARKER = re.compile(r"exited\.(-?[0-9]{1,3})")


@dataclass(frozen=True)
class Piece:
    """What the back ends write for one stretch of a capture."""

    stem: Path

    @property
    def trace(self) -> Path:
        return self.stem.with_suffix(".json")

    @property
    def snapshot(self) -> Path:
        return self.stem.with_suffix(".pickle")

    @property
    def ascend_folder(self) -> Path:
        return self.stem.with_suffix(".ascend")


@dataclass(frozen=True)
class ProcessFolder:
    """All that one process writes. No two processes share a file."""

    path: Path

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def tally(self) -> Path:
        return self.path / "tally.bin"

    @property
    def step_log(self) -> Path:
        return self.path / _STEP_LOG

    @property
    def life_lock(self) -> Path:
        return self.path / "alive"

    @property
    def recording_marker(self) -> Path:
        """Exists from the start of a piece until that piece is safe on disk."""
        return self.path / "recording"

    @property
    def host(self) -> str:
        return self.path.name.partition("-")[2].rpartition("-")[0]

    @property
    def pid(self) -> int:
        return int(self.path.name.rpartition("-")[2])

    @property
    def local_pid(self) -> int | None:
        """None for a process of another host."""
        return self.pid if self.host == socket.gethostname() else None

    def is_alive(self) -> bool:
        """Ask from another process."""
        is_locked = _is_locked(self.life_lock)
        return Path(f"/proc/{self.local_pid}").exists() if is_locked is None else is_locked

    def piece(self, number: int) -> Piece:
        return Piece(self.path / f"piece-{number}")

    def graph_capture(self, number: int) -> Piece:
        return Piece(self.path / f"graphs-{number}")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "run.json"

    @property
    def earlier_manifest(self) -> Path:
        """As it was before a damaged run was first finished."""
        return self.path / "run.json.old"

    @property
    def processes(self) -> Path:
        return self.path / "processes"

    @property
    def timeline(self) -> Path:
        return self.path / "timeline.trace.json.gz"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def graph_captures(self) -> Path:
        return self.path / GRAPH_CAPTURE_FOLDERS[0]

    @property
    def history(self) -> Path:
        return self.path / _HISTORY

    @property
    def history_state(self) -> Path:
        return self.history / "state.json"

    @property
    def history_lock(self) -> Path:
        return self.history / "lock"

    @property
    def deleted(self) -> Path:
        """The names of the files that gave way to newer ones."""
        return self.processes / "deleted.txt"

    @property
    def monitor_warnings(self) -> Path:
        return self.processes / "warnings.jsonl"

    @property
    def control(self) -> Path:
        return self.processes / "control.jsonl"

    @property
    def start_lock(self) -> Path:
        """Held by a process without a launcher while it chooses its run. Its time is the run's start."""
        return self.processes / "start.lock"

    @property
    def order_lock(self) -> Path:
        return self.processes / "request.lock"

    @property
    def rpd_database(self) -> Path:
        return self.path / "trace.rpd"

    @property
    def nsys_stem(self) -> Path:
        """Of nsys[.N].nsys-rep and nsys[.N].sqlite."""
        return self.path / "nsys"

    @property
    def nsys_log(self) -> Path:
        return self.processes / "nsys.log"

    @property
    def nsys_switches(self) -> Path:
        return self.processes / f"nsys-{socket.gethostname()}.switches"

    @property
    def bootstrap_marker(self) -> Path:
        """Exists once any Python process of the run has loaded gpuprof."""
        return self.processes / "bootstrapped"

    @property
    def ledger(self) -> Path:
        """Its size counts the disk that processes have taken."""
        return self.processes / "ledger"

    @property
    def published(self) -> Path:
        return self.processes / "published.jsonl"

    @property
    def hangs(self) -> Path:
        return self.processes / "hangs.jsonl"

    @property
    def finish_lock(self) -> Path:
        return self.processes / "finish.lock"

    @property
    def launcher_lock(self) -> Path:
        return self.processes / "launcher.lock"

    def has_launcher(self) -> bool:
        """Ask from another process."""
        return bool(_is_locked(self.launcher_lock))

    def exit_marker(self, status: int) -> Path:
        """The status is in the name, since a full disk still takes an empty file."""
        return self.processes / f"exited.{status}"

    def marked_exit_status(self) -> int | None:
        markers = (_EXIT_MARKER.fullmatch(path.name) for path in _entries(self.processes))
        return next((int(marker[1]) for marker in markers if marker), None)

    def cuts(self, digest: str) -> Path:
        """Where the ranks agree on the pieces of one window."""
        return self.processes / f"cuts-{digest}"

    def warning_marker(self, digest: str) -> Path:
        """Made by the first process to show a warning, so that the other ranks do not repeat it."""
        return self.processes / f"warned-{digest}"

    def exists(self) -> bool:
        return os.path.isdir(self.processes)  # noqa: PTH112 - Path.is_dir raises in a folder that is not ours

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.processes.mkdir(mode=0o700, exist_ok=True)

    def new_process_folder(self) -> ProcessFolder:
        self.create()
        path = self.processes / f"{time.time_ns():x}-{socket.gethostname()}-{os.getpid()}"
        path.mkdir()
        return ProcessFolder(path)

    def command(self, name: str, *arguments: str) -> str:
        """For a user to paste."""
        return shlex.join(["gpuprof", name, str(self.path), *arguments])

    def process_folders(self) -> list[ProcessFolder]:
        """Oldest first. Without copies, whose names are of another form or add to the original's."""
        folders: list[ProcessFolder] = []
        for folder in map(ProcessFolder, _entries(self.processes)):
            is_copy = folders and re.match(rf"{re.escape(folders[-1].path.name)}\D", folder.path.name)
            if (
                _PROCESS_FOLDER.fullmatch(folder.path.name)
                and not is_copy
                and os.path.lexists(folder.journal)
            ):
                folders.append(folder)
        return folders

    def newer_runs(self) -> list["RunDirectory"]:
        """Those that were given this folder when it already held a run, oldest first."""
        return self._dated_runs() if self.exists() else []

    def with_its_restarts(self) -> list["RunDirectory"]:
        """The runs that were given the same folder, or took the same default one. Oldest first."""
        first = RunDirectory(self.path.parent) if _DATED_RUN.fullmatch(self.path.name) else self
        return ([first] if first.exists() else []) + first._dated_runs()

    def _dated_runs(self) -> list["RunDirectory"]:
        dated = filter(None, (_DATED_RUN.fullmatch(path.name) for path in _entries(self.path)))
        in_order = sorted(dated, key=lambda name: (name[1], int(name[2] or 1)))
        return [run for name in in_order if (run := RunDirectory(self.path / name[0])).exists()]

    def size_bytes(self) -> int:
        """Without the step logs and the history, whose sizes are fixed."""
        total = 0
        for folder, inner, names in os.walk(self.path):
            inner[:] = set(inner) - {_HISTORY}
            for name in set(names) - {_STEP_LOG}:
                try:
                    total += Path(folder, name).lstat().st_size
                except FileNotFoundError:  # the launcher removes pieces as it publishes them
                    continue
        return total


def run_holding(file: Path) -> RunDirectory | None:
    """The run whose own folder, processes/ or history/ the file lies in."""
    file = file.absolute()
    for depth, run in enumerate(map(RunDirectory, file.parents[:3])):
        if run.exists() and (depth == 0 or {run.processes, run.history} & set(file.parents)):
            return run
    return None


def timestamp(unix_s: float | None = None) -> str:
    return time.strftime("%Y%m%d-%H%M%S", time.localtime(unix_s))


def default_parent(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("SGLANG_TORCH_PROFILER_DIR") or "gpuprof-runs").absolute()


def create_dated_run(parent: Path) -> RunDirectory:
    parent.mkdir(parents=True, exist_ok=True)
    path, attempt = parent / timestamp(), 1
    while True:
        try:
            path.mkdir(mode=0o700)
        except FileExistsError:
            attempt += 1
            path = parent / f"{timestamp()}-{attempt}"
        else:
            return RunDirectory(path)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _is_locked(path: Path) -> bool | None:
    """None on a file system that has no locks."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return True if error.errno in (errno.EAGAIN, errno.EACCES) else None
    finally:
        os.close(fd)
    return False
