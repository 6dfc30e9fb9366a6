"""The helper process. It ends with the process that started it, which shows its warnings."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from gpuprof_auto.outside.files import open_private
from gpuprof_auto.outside.health.sampling import Sampling, local_devices
from gpuprof_auto.outside.monitor.disk import make_room
from gpuprof_auto.outside.monitor.schedule import Schedule
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import Warned, encode

_SEARCH_EVERY, _ROOM_EVERY = 5, 10  # seconds


class _HelperProcess:
    def __init__(self, run: RunDirectory, metrics_file: Path | None, keep_disk_bytes: int | None) -> None:
        self._run, self._metrics_file, self._keep_disk_bytes = run, metrics_file, keep_disk_bytes
        self._warned: set[str] = set()

    def work_while_child_of(self, parent_pid: int, samples_gpus: bool) -> None:
        if samples_gpus:
            threading.Thread(target=self._sample, daemon=True).start()
        elif local_devices(self._run):
            self._warn("no-gpu-health", "the GPUs are no longer sampled, since the sampling process crashed")
        os.nice(10)  # this thread alone: the program comes first, but samples keep their time
        schedule = Schedule(self._run, is_eager=self._metrics_file is not None)
        for second in _seconds():
            if os.getppid() != parent_pid:
                return
            if self._keep_disk_bytes and second % _ROOM_EVERY == 0:
                with self._warning_of("keep-disk", "--keep-disk could not make room"):
                    if problem := make_room(self._run, self._keep_disk_bytes):
                        self._warn("keep-disk", problem)
            with self._warning_of("no-history", "the history or the metrics could not be written"):
                if schedule.is_due():
                    from gpuprof_auto.outside.monitor.refreshing import refresh_run  # loads NumPy

                    schedule.refresh_begins()
                    try:
                        refresh_run(self._run, self._metrics_file)
                    finally:
                        schedule.refresh_has_ended()

    def _sample(self) -> None:
        sampling = Sampling(self._run, self._warn)
        for second in _seconds():
            with self._warning_of("no-gpu-health", "the GPUs could not be sampled"):
                if second < 2 * _SEARCH_EVERY or second % _SEARCH_EVERY == 0:
                    sampling.find_devices()
                sampling.sample()

    @contextmanager
    def _warning_of(self, name: str, failure: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(name, f"{failure}: {getattr(error, 'strerror', None) or repr(error)}")

    def _warn(self, name: str, message: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            with suppress(OSError):
                print(f"warning: {message} [{name}]", file=sys.stderr, flush=True)
            with suppress(OSError), open_private(self._run.monitor_warnings) as file:
                file.write(encode(Warned(name, message)))


def _seconds() -> Iterator[int]:
    """Counts them, without drifting or catching up."""
    for second in count():
        yield second
        time.sleep(1 - time.monotonic() % 1)


if __name__ == "__main__":
    parent, folder, file, size, samples_gpus = json.loads(sys.argv[1])
    _HelperProcess(RunDirectory(Path(folder)), file and Path(file), size).work_while_child_of(
        parent, samples_gpus
    )
