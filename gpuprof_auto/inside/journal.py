"""This process's folder in the run directory, the journal in it, and warnings."""

import errno
import os
import platform
import socket
import zlib
from contextlib import suppress

from gpuprof_auto.inside import core, disk_budget, threads
from gpuprof_auto.inside.mapping import FileLock
from gpuprof_auto.inside.stderr import say
from gpuprof_auto.procfs import own_start_ns
from gpuprof_auto.rundir.layout import ProcessFolder, RunDirectory
from gpuprof_auto.rundir.records import ProcessStarted, Record, Warned, encode

NO_DESCRIPTOR = (errno.EMFILE, errno.ENFILE)  # which a busy server may lack for a moment


class Journal:
    """The folder appears with the first record, so a process that does nothing leaves nothing.

    Without a run directory, warnings are only shown.
    """

    def __init__(self, run: RunDirectory | None = None, max_disk_bytes: int = 0) -> None:
        self.run, self._max_disk_bytes = run, max_disk_bytes
        self._warned: set[tuple[str, str]] = set()
        self.restart_in_child()

    def restart_in_child(self) -> None:
        self._folder: ProcessFolder | None = None
        self._is_admitted: bool | None = None
        self._is_engine_worker = False
        self._unwritten: list[Record] = []
        self._awaiting_folder: list[Record] = []
        self.lock = threads.RLock()  # the step log's too: a garbage collection could take two in any order

    def is_kept(self) -> bool:
        """False without a run directory, and once earlier processes have taken all the room in it."""
        if self.run is not None and self._is_admitted is None:
            self._is_admitted = has_room = disk_budget.has_room(self.run, self._max_disk_bytes)
            if not has_room and self._is_first_in_run("no room"):
                self._is_admitted = True  # one more, to say so
                self.warn(
                    "too-many-processes",
                    "earlier processes have filled --max-disk or half of the free disk, so new ones are not"
                    " recorded, except an engine's workers",
                )
        return self.run is not None and bool(self._is_admitted)

    def admit_engine_worker(self) -> bool:
        """They are what the run is for. False if so many have come and gone that it counts as any process."""
        if self.run is None or disk_budget.has_room_for_engine_worker(self.run, self._max_disk_bytes):
            self._is_admitted = self._is_engine_worker = True
        return self._is_engine_worker

    def count_disk(self, size_bytes: int) -> None:
        if self.run is not None and not self._is_engine_worker:
            disk_budget.count(self.run, size_bytes)

    def folder(self) -> ProcessFolder:
        if self.run is None or not self.is_kept():
            raise FileNotFoundError("this process has no place in a run directory")
        with self.lock:
            if self._folder is None:
                self._folder = self.run.new_process_folder()
                with suppress(OSError):  # some file systems have no locks
                    FileLock(self._folder.life_lock).acquire()
                host, python = socket.gethostname(), platform.python_version()
                pid, why = os.getpid(), core.why_not_native
                self.append(ProcessStarted(host, pid, python, why, os.getppid(), own_start_ns()))
                while self._awaiting_folder:
                    self.append(self._awaiting_folder.pop(0))
                self.count_disk(disk_budget.FOLDER_BYTES)
            return self._folder

    def append(self, record: Record) -> None:
        """Raises OSError; `note` does not."""
        if self.is_kept():
            # Opened each time: a program that daemonises closes, and then reuses, any descriptor we keep.
            with self.folder().journal.open("ab", buffering=0) as file:
                file.write(encode(record))

    def note(self, record: Record) -> None:
        try:
            self._append_soon(record)
        except OSError as error:
            self.warn("cannot-write", f"cannot write to the run directory: {error.strerror}")

    def note_once_folder_exists(self, record: Record) -> None:
        """It is not worth a folder, and waits for one."""
        if self._folder is None:
            self._awaiting_folder.append(record)
        else:
            self.note(record)

    def warn(self, name: str, message: str, shown_only: str = "") -> None:
        """`name` is stable, and listed in docs/warnings.md. `shown_only` stays out of the run directory."""
        if (name, message) in self._warned:
            return
        self._warned.add((name, message))
        with suppress(OSError):
            self._append_soon(Warned(name, message))
        if self._is_first_in_run(f"{name} {message}"):
            say(f"warning: {message}{shown_only} [{name}]")

    def catch_up(self) -> None:
        """Writes what had to wait for a descriptor."""
        with self.lock, suppress(OSError):
            while self._unwritten:
                self.append(self._unwritten[0])
                del self._unwritten[0]

    def _append_soon(self, record: Record) -> None:
        self.catch_up()
        try:
            self.append(record)
        except OSError as error:
            if error.errno not in NO_DESCRIPTOR:
                raise
            self._unwritten.append(record)

    def _is_first_in_run(self, warning: str) -> bool:
        if self.run is None:
            return True
        try:
            digest = zlib.crc32(warning.encode(errors="replace"))
            self.run.warning_marker(f"{digest:08x}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True
