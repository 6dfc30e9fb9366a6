"""Telling a signal to our process group from one to us alone. Nothing in the signal itself does."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

# For each signal number on its input, says whether that signal has reached it too. A supervisor may signal
# the processes one by one, so it waits a little; hardly at all for real-time signals, which queue up.
_PROGRAM = """
import os, signal
while asked := os.read(0, 1):
    timeout_s = 0.05 if asked[0] < signal.SIGRTMIN else 0.001
    os.write(1, b"y" if signal.sigtimedwait(asked, timeout_s) else b"n")
"""


class GroupSignals:
    """An idle process in our group. Make it while the signals are blocked. If it is gone, it has had none."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):
            self._process = subprocess.Popen(
                [sys.executable, "-IS", "-c", _PROGRAM],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )

    def has_had(self, number: int) -> bool:
        """Each signal that it has had answers one question."""
        if self._process is None:
            return False
        try:
            if stop_signal_of(self._process.pid):  # the group was stopped, and we alone were continued
                os.kill(self._process.pid, signal.SIGCONT)
                self._ask(signal.SIGCONT)
            return self._ask(number)
        except OSError:
            return False

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    def _ask(self, number: int) -> bool:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(bytes([number]))
        return self._process.stdout.read(1) == b"y"


def stop_signal_of(child_pid: int) -> int | None:
    """None unless that child is stopped now."""
    with suppress(ChildProcessError):  # it has ended
        if stop := os.waitid(os.P_PID, child_pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
            return stop.si_status
    return None
