"""The launcher's work once the program has ended. Nothing that happens in it may change the exit status."""

import os
import signal
from collections.abc import Callable

from gpuprof_auto.outside.forks import start_interruptible
from gpuprof_auto.outside.launch.child import JOB_STOPS
from gpuprof_auto.outside.launch.inheritance import CATCHABLE, SignalState

_INTERRUPT = signal.SIGRTMAX  # the fork must hear of a signal to the group once, from us


def work_afterwards(work: Callable[[], None], inherited: SignalState) -> int:
    """Runs it in a fork, and returns that one's exit code, or minus its fatal signal.

    SIGINT or SIGTERM raises KeyboardInterrupt in the work, and a second one kills it.
    """
    while signal.sigtimedwait(CATCHABLE, 0):  # they were meant for the program
        pass
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_STOPS - inherited.blocked - {signal.SIGTTOU})

    pid, next_signal = start_interruptible(work, _INTERRUPT), _INTERRUPT
    awaited = ({signal.SIGINT, signal.SIGTERM} - inherited.ignored) | {signal.SIGCHLD}
    while (ended := os.waitpid(pid, os.WNOHANG))[0] != pid:
        if signal.sigwait(awaited) != signal.SIGCHLD:
            os.kill(pid, next_signal)
            next_signal = signal.SIGKILL
    return os.waitstatus_to_exitcode(ended[1])
