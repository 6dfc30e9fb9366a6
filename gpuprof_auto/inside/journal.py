"""This process's folder in the run directory, and the journal in it."""

import os
import platform
import socket
import threading

from gpuprof_auto.rundir.layout import ProcessFolder, RunDirectory
from gpuprof_auto.rundir.records import ProcessStarted, Record, encode


class Journal:
    """The folder appears with the first record, so a process that does nothing leaves nothing."""

    def __init__(self) -> None:
        self.run: RunDirectory | None = None
        self._folder: ProcessFolder | None = None
        self._lock = threading.RLock()

    def point_at(self, run: RunDirectory | None) -> None:
        self.run, self._folder, self._lock = run, None, threading.RLock()

    def folder(self) -> ProcessFolder:
        if self.run is None:
            raise FileNotFoundError("there is no run directory")
        with self._lock:
            if self._folder is None:
                self._folder = self.run.new_process_folder()
                self._folder.hold_for_life()
                self.append(ProcessStarted(socket.gethostname(), os.getpid(), platform.python_version()))
            return self._folder

    def append(self, record: Record) -> None:
        """Raises OSError; guard.note does not."""
        if self.run is not None:
            # Opened each time: a program that daemonises closes, and then reuses, any descriptor we keep.
            with self.folder().journal.open("ab", buffering=0) as file:
                file.write(encode(record))


journal = Journal()
os.register_at_fork(after_in_child=lambda: journal.point_at(journal.run))
