"""Running the program so that it, and whoever started us, cannot tell that we are in between."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from gpuprof_auto.outside.launch.group_signals import GroupSignals, stop_signal_of
from gpuprof_auto.outside.launch.inheritance import CATCHABLE, SignalState, let_go_of_pipes

JOB_STOPS = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})
_TIME_TO_STOP_S = 5  # for a program that handles Ctrl-Z, and then stops itself


class Child:
    """The program shares our process group, so the terminal and job control treat it as they would alone.

    A signal to the group, such as Ctrl-C, then reaches it directly, and one to us alone must be passed on.
    """

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        """Blocks every signal for good. Call before starting any thread, which must inherit that."""
        self.inherited = SignalState.current()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, the kernel would discard the exit status
        signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        self._stops_with_program_until = 0.0
        self.got_sigterm = False
        self._group_signals = GroupSignals()
        try:
            self._process = self._spawn(command, environ)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                self._group_signals.dismiss()
                raise
            # As a shell would for a script with no #! line.
            script = shutil.which(command[0]) or command[0]
            self._process = self._spawn(["/bin/sh", script, *command[1:]], environ)

    def wait(self) -> int:
        """Pass signals on until the program ends. Returns its exit code, or minus its fatal signal."""
        let_go_of_pipes()
        while (returncode := self._reap()) is None:
            self._stop_if_program_has()
            received = signal.sigwaitinfo(CATCHABLE)
            if not _is_about_us(received):
                self._pass_on(received.si_signo)
        self._group_signals.dismiss()
        return returncode

    def _spawn(self, command: Sequence[str], environ: Mapping[str, str]) -> subprocess.Popen[bytes]:
        # posix_spawn cannot ignore SIGCHLD again, and leaves the C library's own two signals ignored.
        return subprocess.Popen(command, env=environ, close_fds=False, preexec_fn=self.inherited.apply)

    def _reap(self) -> int | None:
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)  # any child: as PID 1 we inherit every orphan
            if pid == self._process.pid:
                return os.waitstatus_to_exitcode(status)
            if pid == 0:
                return None

    def _pass_on(self, number: int) -> None:
        self.got_sigterm |= number == signal.SIGTERM
        with suppress(OSError):  # under sudo we may not, like any other sender
            self._forward(number, self._group_signals.has_had(number))
        if number == signal.SIGCONT:
            self._stops_with_program_until = 0.0
        elif number in JOB_STOPS:
            self._stops_with_program_until = time.monotonic() + _TIME_TO_STOP_S
            if signal.SIGCONT in signal.sigpending():
                # One to the group may have come before the stop that we sent. Forgotten, it is sent again.
                self._group_signals.has_had(signal.SIGCONT)

    def _forward(self, number: int, was_for_group: bool) -> None:
        if not (was_for_group and os.getpgid(self._process.pid) == os.getpgrp()):
            os.kill(self._process.pid, number)

    def _stop_signal(self) -> int | None:
        return stop_signal_of(self._process.pid)

    def _stop_if_program_has(self) -> None:
        """A shell waits for us to stop. Never unasked: whoever stopped the program alone will not wake us."""
        number = self._stop_signal() if time.monotonic() < self._stops_with_program_until else None
        if number and signal.SIGCONT not in signal.sigpending():
            self._stops_with_program_until = 0.0
            _take_default_action(number)


def exit_like(returncode: int) -> NoReturn:
    """End as the program did, by the same signal if one killed it."""
    if returncode < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the program's
        _take_default_action(-returncode)
        returncode = 128 - returncode  # PID 1 survives its own signals
    os._exit(returncode)  # without waiting for a publisher that was interrupted


def _is_about_us(received: signal.struct_siginfo) -> bool:
    """News of a child, our own processor time running out, or the SIGPIPE of a write of ours."""
    if received.si_code > 0:  # from the kernel
        return received.si_signo in (signal.SIGCHLD, signal.SIGXCPU)
    return received.si_pid == os.getpid()


def _take_default_action(number: int) -> None:
    """Take the signal's default action, which is to stop or to end."""
    if number in CATCHABLE:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(
        signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, CATCHABLE & {number})
    )
