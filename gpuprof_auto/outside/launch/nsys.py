"""Running the program under Nsight Systems."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside.files import PRIVATE_UMASK, open_private
from gpuprof_auto.outside.launch.child import Child
from gpuprof_auto.outside.launch.inheritance import SignalState
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.names import NSYS_CAPTURE_RANGE

_SHIM = Path(__file__).with_name("nsys_shim.py")
_FLAGS = (
    "--trace=cuda,nvtx",
    "--trace-fork-before-exec=true",  # or forked workers leave nothing
    "--cuda-graph-trace=node",  # or a decode step is one opaque graph
    "--sample=none",  # sampling needs privileges that containers lack
    "--cpuctxsw=none",
    "--kill=none",
    "--wait=primary",
    "--export=sqlite",
)
_WINDOW_FLAGS = ("--capture-range=nvtx", f"--nvtx-capture={NSYS_CAPTURE_RANGE}", "--capture-range-end=repeat")


def find_nsys(environ: Mapping[str, str]) -> str:
    if not (found := shutil.which("nsys", path=environ.get("PATH"))):
        raise InputError(
            "--nsys needs Nsight Systems' nsys on PATH: get it at https://developer.nvidia.com/nsight-systems"
        )
    return found


def nsys_options(run: RunDirectory, has_windows: bool) -> list[str]:
    output = str(run.nsys_stem).replace("%", "%%")
    return ["profile", *_FLAGS, *(_WINDOW_FLAGS if has_windows else ()), f"--output={output}"]


def nsys_command(environ: Mapping[str, str], run: RunDirectory, has_windows: bool) -> list[str]:
    command = [nsys := find_nsys(environ), *nsys_options(run, has_windows)]
    if b"--discard-environment" in subprocess.run([nsys, "profile", "--help"], capture_output=True).stdout:
        command.append("--discard-environment=true")
    return command


class ChildUnderNsys(Child):
    """nsys gets a session of its own: on Ctrl-C it would end the program before the program could react."""

    def __init__(
        self, nsys: Sequence[str], log: Path, command: Sequence[str], environ: Mapping[str, str]
    ) -> None:
        self._log = log
        reading_fd, report_fd = os.pipe()
        self._reports = os.fdopen(reading_fd)
        stream_fds = [os.dup(fd) if os.get_inheritable(fd) else None for fd in range(3)]  # None if closed
        passed = [fd for fd in (report_fd, *stream_fds) if fd is not None]
        for fd in passed:
            os.set_inheritable(fd, True)
        signals, umask = SignalState.current(), os.umask(PRIVATE_UMASK)  # nsys makes its own files
        for_shim = {
            "report_fd": report_fd,
            "stream_fds": stream_fds,
            "blocked": list(signals.blocked),
            "ignored": list(signals.ignored),
            "umask": umask,
        }
        super().__init__([*nsys, sys.executable, "-IS", str(_SHIM), json.dumps(for_shim), *command], environ)
        for fd in passed:
            os.close(fd)
        if not (line := self._reports.readline()):
            super().wait()
            raise InputError(
                f"nsys did not start the program: {log.read_text(errors='replace').strip()[-500:]}"
            )
        self._program_pid = int(line)

    def wait(self) -> int:
        """Until nsys has written its reports too."""
        nsys_status = super().wait()
        return int(self._reports.readline() or nsys_status)

    def _spawn(self, command: Sequence[str], environ: Mapping[str, str]) -> subprocess.Popen[bytes]:
        with open_private(self._log) as log:
            return subprocess.Popen(
                command,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=False,
                start_new_session=True,
                preexec_fn=SignalState().apply,
            )

    def _forward(self, number: int, was_for_group: bool) -> None:
        if was_for_group:
            os.killpg(os.getpgid(self._program_pid), number)
        else:
            os.kill(self._program_pid, number)

    def _stop_signal(self) -> int | None:
        """The program is not our child, so we cannot tell whether it has stopped."""
        return None if signal.SIGTSTP in self.inherited.ignored else signal.SIGTSTP
