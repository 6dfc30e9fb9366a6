"""What nsys runs. It starts the program, and tells the launcher its pid and status.

The program gets the launcher's own standard streams, or nsys would copy its output into the report.
This runs as a script, with the standard library only.
"""

import os
import signal
import sys


def main(report_fd: int, stream_fds: list[int], command: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # those for the group are the program's
    for fd in (report_fd, *stream_fds):
        os.set_inheritable(fd, False)
    pid = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", 'exec "$@"', "sh", *command],  # which also runs a script that has no #! line
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, fd, standard) for standard, fd in enumerate(stream_fds)],
        setsigmask=(),
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    os.write(report_fd, f"{pid}\n".encode())
    os.write(report_fd, f"{os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}\n".encode())


if __name__ == "__main__":
    main(int(sys.argv[1]), [int(fd) for fd in sys.argv[2:5]], sys.argv[5:])
