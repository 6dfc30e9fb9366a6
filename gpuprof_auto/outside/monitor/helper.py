"""Starting the helper process once there is work for it, and again if it dies."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from gpuprof_auto.outside.health.sampling import local_devices
from gpuprof_auto.outside.monitor.schedule import FIRST_REFRESH_S, MOST_FILLED, times_filled
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.settings.options import Settings

_RESTART_S = 60
_MOST_STARTS_WITH_GPUS = 3  # then a driver is taken to be what crashes it


class Helper:
    """It keeps the history, the metrics and the GPUs' samples, with libraries that may crash or hang."""

    def __init__(self, run: RunDirectory, settings: Settings, announce: Callable[[str], None]) -> None:
        self._run, self._settings, self._announce = run, settings, announce
        self._began_s, self._restart_s = time.monotonic(), 0.0
        self._process: subprocess.Popen[str] | None = None
        self._is_stopped, self._lock = False, threading.Lock()
        self._announced: set[str] = set()
        self._starts = 0

    def keep_running(self) -> None:
        is_running = self._process is not None and self._process.poll() is None
        if not is_running and time.monotonic() > self._restart_s and self._has_work():
            with self._lock:
                if not self._is_stopped:
                    self._starts += 1
                    if self._starts > _MOST_STARTS_WITH_GPUS:
                        self._restart_s = time.monotonic() + _RESTART_S
                    self._start()

    def stop(self) -> None:
        """Its files are whole at any moment."""
        with self._lock, suppress(OSError):
            self._is_stopped = True
            if self._process is not None:
                self._process.kill()

    def _has_work(self) -> bool:
        if self._settings.metrics_file or self._settings.keep_disk_bytes:
            return True
        filled = times_filled(self._run)
        is_due = time.monotonic() - self._began_s > FIRST_REFRESH_S or filled > MOST_FILLED / 2
        return (filled > 0 and is_due) or bool(local_devices(self._run))

    def _start(self) -> None:
        settings = self._settings
        arguments = [
            str(self._run.path),
            settings.metrics_file and str(settings.metrics_file),
            settings.keep_disk_bytes,
            self._starts <= _MOST_STARTS_WITH_GPUS,
        ]
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "gpuprof_auto.outside.monitor.helper_process",
                json.dumps([os.getpid(), *arguments]),
            ],
            cwd="/",  # where no file of the user's is taken for a module
            env=os.environ | {"GPUPROF_DISABLE": "1", "PYTHONPATH": search_path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # amdsmi prints there
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        threading.Thread(target=self._pass_on_warnings, args=(self._process,), daemon=True).start()

    def _pass_on_warnings(self, process: "subprocess.Popen[str]") -> None:
        for line in process.stderr or ():
            if line.startswith("warning: ") and line not in self._announced:
                self._announced.add(line)
                self._announce(line.rstrip())
