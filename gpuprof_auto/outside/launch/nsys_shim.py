"""What nsys runs. It starts the program, and tells the launcher its pid and status.

The program gets the launcher's own standard streams, or nsys would copy its output into the report.
This runs as a script, with the standard library only.
"""

import json
import os
import signal
import sys

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def main(
    command: list[str],
    report_fd: int,
    stream_fds: list[int | None],
    blocked: list[int],
    ignored: list[int],
    umask: int,
) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)  # those for the group are the program's
    os.set_inheritable(report_fd, False)
    if (pid := os.fork()) == 0:
        _take_streams(stream_fds)
        os.umask(umask)
        for number in _CATCHABLE:
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        try:
            os.execvp(command[0], command)
        except OSError:  # the shell runs a script that has no #! line, or says what is wrong
            os.execv("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command])
    os.write(report_fd, f"{pid}\n".encode())
    os.write(report_fd, f"{os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}\n".encode())


def _take_streams(stream_fds: list[int | None]) -> None:
    for standard, fd in enumerate(stream_fds):
        if fd is not None:
            os.dup2(fd, standard)
        os.close(standard if fd is None else fd)


if __name__ == "__main__":
    main(sys.argv[2:], **json.loads(sys.argv[1]))
