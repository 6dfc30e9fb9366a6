"""Running the program so that it, and whoever started us, cannot tell that we are in between."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGWINCH,
}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

# For each signal number on its input, says whether that signal has reached it too.
_WITNESS = """
import os, signal
while asked := os.read(0, 1):
    os.write(1, b"y" if signal.sigtimedwait(asked, 0.05) else b"n")
"""


class Child:
    """The program shares our process group, so the terminal and job control treat it as they would alone.

    A signal to the group, such as Ctrl-C, then reaches it directly, and one to us alone must be passed
    on. Nothing in a signal tells the two apart, so an idle witness sits in the group and is asked.
    """

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        """Call before starting any thread: a thread must inherit the blocked signals."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the kernel would discard the exit status
        self._original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED | {signal.SIGCHLD})
        self._witness = subprocess.Popen(
            [sys.executable, "-IS", "-c", _WITNESS], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        try:
            self.pid = self._spawn(command, environ)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                self._dismiss_witness()
                raise
            # As a shell would for a script with no #! line.
            self.pid = self._spawn(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]], environ)

    def wait(self) -> int:
        """Pass signals on until the program ends. Returns its exit code, or minus its fatal signal."""
        while (returncode := self._reap()) is None:
            number = signal.sigwait(_FORWARDED | {signal.SIGCHLD})
            if number != signal.SIGCHLD:
                self._forward(number)
        self._dismiss_witness()
        return returncode

    def accept_signals(self) -> None:
        """From here on a stop signal raises KeyboardInterrupt. Those meant for the program are dropped."""
        for number in _FORWARDED:
            signal.signal(number, signal.SIG_IGN)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._original_mask)

    def _spawn(self, command: Sequence[str], environ: Mapping[str, str]) -> int:
        return os.posix_spawnp(
            command[0], list(command), environ, setsigmask=self._original_mask, setsigdef=_IGNORED_BY_PYTHON
        )

    def _reap(self) -> int | None:
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)  # any child: as PID 1 we inherit every orphan
            if pid == self.pid:
                return os.waitstatus_to_exitcode(status)
            if pid == 0:
                return None

    def _forward(self, number: int) -> None:
        with suppress(PermissionError):  # under sudo, as for any other sender
            if not (self._was_for_group(number) and os.getpgid(self.pid) == os.getpgrp()):
                os.kill(self.pid, number)

    def _was_for_group(self, number: int) -> bool:
        assert self._witness.stdin and self._witness.stdout
        try:
            self._witness.stdin.write(bytes([number]))
            return self._witness.stdout.read(1) == b"y"
        except OSError:
            return False

    def _dismiss_witness(self) -> None:
        self._witness.kill()
        self._witness.communicate()


def exit_like(returncode: int) -> NoReturn:
    """End as the program did, by the same signal if one killed it."""
    if returncode < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the program's
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-returncode, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-returncode})
        os.kill(os.getpid(), -returncode)
        returncode = 128 - returncode  # PID 1 survives its own signals
    os._exit(returncode)  # without waiting for a publisher that was interrupted
