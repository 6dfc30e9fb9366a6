"""This process's step log file. It hands the core its slots a block at a time, and takes disk as it goes."""

import errno
import gc
import os
import shutil
import threading
import time
from contextlib import suppress
from functools import partial

from gpuprof_auto.inside import core, torch_api
from gpuprof_auto.inside.core.conditions import LOGGING, NO_LOG_YET
from gpuprof_auto.inside.core.names import names
from gpuprof_auto.inside.journal import NO_DESCRIPTOR, Journal
from gpuprof_auto.inside.mapping import MappedFile
from gpuprof_auto.rundir.step_log import (
    PAGE,
    PAUSES,
    REGION_USE,
    RINGS,
    STEPS,
    Header,
    region_use_offset,
    share_out,
)

_LARGEST_BLOCK = 128 << 10
_NAMES = -1  # the last region
_RETRY_AFTER_NS = 100_000_000


class StepLog:
    """The file appears when a probe is first reached. A size of 0 is no log."""

    def __init__(self, journal: Journal, size: int) -> None:
        self._journal, self._size, self._regions = journal, size, share_out(size)
        self._lock = journal.lock
        self._file: MappedFile | None = None
        self._is_creating = self._is_reserved = False
        self._names_written = self._names_bytes = self._next_try_ns = 0
        self._switch(is_on=size > 0 and journal.run is not None)

    @property
    def exists(self) -> bool:
        return self._file is not None

    def create(self) -> None:
        """Other threads wait here. A finalizer that interrupts it goes on without the log."""
        with self._lock:
            if self._is_creating or not core.holds(NO_LOG_YET) or time.monotonic_ns() < self._next_try_ns:
                return
            self._is_creating = True
            try:
                if self._journal.is_kept():
                    self._map_file()
                else:
                    self.close()
            except OSError as error:
                if error.errno in NO_DESCRIPTOR:
                    self._next_try_ns = time.monotonic_ns() + _RETRY_AFTER_NS
                    self._journal.warn("no-step-log", "steps are not logged for now: too many files are open")
                else:
                    self._give_up(error)
            finally:
                self._is_creating = False

    def reserve_whole(self) -> None:
        """For an engine's worker, whose log should not end because the disk has filled up since."""
        if self._size and not core.holds(LOGGING):  # it may have been refused as one process too many
            self._switch(is_on=self._journal.run is not None)
        self.create()
        if self._file is not None:
            with suppress(OSError):  # the next block will tell
                self._file.reserve(0, self._size)
                self._is_reserved = True

    def replace_if_lost(self) -> None:
        with self._lock:
            if self._file is not None and self._file.is_lost():
                message = "a step log was emptied or removed while in use, so it begins again"
                self._journal.warn("step-log-lost", message)
                self._switch(is_on=True)

    def forget_steps(self) -> None:
        if self._file is not None:
            region = self._regions[STEPS]
            core.write(self._file.memory, region.offset, bytes(min(self._claimed[STEPS], region.size)))

    def close(self) -> None:
        self._switch(is_on=False)

    def _switch(self, is_on: bool) -> None:
        """Either way, it lets go of the file."""
        core.start_log(partial(torch_api.call_outside_dynamo, self._claim) if is_on else None)
        core.set_condition(LOGGING | NO_LOG_YET, is_on)
        names.on_new, self._claimed = None, [0] * len(RINGS)
        file, self._file, self._is_reserved = self._file, None, False
        if file is not None:
            file.detach()
            with suppress(ValueError):
                gc.callbacks.remove(core.on_gc)

    def _claim(self, ring: int, claimed: int) -> tuple[memoryview, int, int] | None:
        """Blocks double in size, so that a process that logs little takes little."""
        if ring != PAUSES and not claimed:  # a pause alone creates no log
            self.create()
        with self._lock:
            self.replace_if_lost()
            if (file := self._file) is None or claimed > self._claimed[ring]:  # that was of an earlier file
                return None
            region = self._regions[ring]
            rounds, start = divmod(claimed, region.size)
            end = min(start + max(PAGE, min(claimed, _LARGEST_BLOCK)), region.size)
            if claimed == self._claimed[ring]:  # else another thread has had this block
                try:
                    if not rounds:
                        self._reserve(file, region.offset + start, region.offset + end)
                except OSError as error:
                    self._give_up(error)
                    return None
                self._claimed[ring] += end - start
                used = region.size if rounds else end
                core.write(file.memory, region_use_offset(ring), REGION_USE.pack(used, rounds > 0))
            file.load(region.offset + start, region.offset + end)
            return file.memory, region.offset + start, region.offset + end

    def _map_file(self) -> None:
        folder = self._journal.folder()
        if shutil.disk_usage(folder.path).free < self._size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._file = file = MappedFile(folder.step_log, self._size)
        self._reserve(file, 0, PAGE)
        header = Header(time.time_ns() - time.monotonic_ns(), _main_thread(), 0, self._regions)
        core.write(file.memory, 0, header.pack())
        core.set_condition(NO_LOG_YET, False)
        self._names_written = self._names_bytes = 0
        self._journal.catch_up()
        gc.callbacks.append(core.on_gc)
        names.on_new = self._write_names
        self._write_names()

    def _write_names(self) -> None:
        with self._lock, suppress(OSError):  # they are tried again with the next
            self.replace_if_lost()
            new, region = list(names.codes)[self._names_written :], self._regions[_NAMES]
            lines = b"".join(_line(*name) for name in new)[: region.size - self._names_bytes]
            if self._file is not None and lines:
                start, used = region.offset + self._names_bytes, self._names_bytes + len(lines)
                self._reserve(self._file, start, start + len(lines))
                core.write(self._file.memory, start, lines)
                core.write(
                    self._file.memory, region_use_offset(len(self._regions) - 1), REGION_USE.pack(used, 0)
                )
                self._names_written, self._names_bytes = self._names_written + len(new), used

    def _reserve(self, file: MappedFile, start: int, end: int) -> None:
        try:
            if not self._is_reserved:
                file.reserve(start, end)
                self._journal.count_disk(end - start)
        except OSError as error:
            # The program has changed its user or lacks a descriptor, and the mapping works on.
            if not isinstance(error, PermissionError) and error.errno not in NO_DESCRIPTOR:
                raise

    def _give_up(self, error: OSError) -> None:
        self.close()
        reason = f"its {self._size >> 20} MiB cannot be reserved: [Errno {error.errno}] {error.strerror}"
        self._journal.warn("no-step-log", f"the step log is off, since {reason}")


def _line(name: str, role: str | None) -> bytes:
    text = name.replace("\n", " ").replace("\t", " ").encode(errors="replace")[:250]
    return text + (f"\t{role}\n" if role else "\n").encode()


def _main_thread() -> int:
    return threading.main_thread().ident or 0
