"""What the launcher got from its caller, and the program would have got without it."""

import os
import signal
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

CATCHABLE = frozenset(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}  # as it starts, keeping no record of what they were


@dataclass(frozen=True)
class SignalState:
    blocked: frozenset[int] = frozenset()
    ignored: frozenset[int] = frozenset()

    @classmethod
    def current(cls) -> "SignalState":
        ignored = (n for n in CATCHABLE - _IGNORED_BY_PYTHON if signal.getsignal(n) == signal.SIG_IGN)
        return cls(frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, ())), frozenset(ignored))

    def apply(self) -> None:
        for number in CATCHABLE:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)


def let_go_of_pipes() -> None:
    """Once the program closes a pipe or socket, the other end must see it closed. We keep standard error."""
    if os.getpid() == 1:  # in a container, others log through /proc/1/fd/1
        return
    with suppress(OSError), Path(os.devnull).open("r+b") as nothing:
        for fd in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {2}:
            with suppress(OSError):  # the listing's own is gone
                if os.get_inheritable(fd) and stat.S_IFMT(os.fstat(fd).st_mode) in (
                    stat.S_IFIFO,
                    stat.S_IFSOCK,
                ):
                    os.dup2(nothing.fileno(), fd)
