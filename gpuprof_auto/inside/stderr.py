"""Saying something on the program's standard error, without ever harming the program."""

import os
import select
import sys
from contextlib import suppress

from gpuprof_auto.inside import threads


def _stderr_file() -> tuple[int, int] | None:
    try:
        found = os.fstat(2)
    except OSError:
        return None
    return found.st_dev, found.st_ino


_FIRST_STDERR = sys.__stderr__ and _stderr_file()


def say(message: str) -> None:
    """Unbuffered, only if it can go at once, and never into a file that has since got that descriptor.

    Text left in `sys.stderr` changes the exit status, a full pipe blocks, and a broken one may kill.
    """
    with suppress(OSError, ValueError):  # the program may have closed it
        if sys.__stderr__ is not None and _stderr_file() == _FIRST_STDERR:
            descriptor, poller = sys.__stderr__.fileno(), threads.poll()
            poller.register(descriptor, select.POLLOUT)
            if poller.poll(0) == [(descriptor, select.POLLOUT)]:
                os.write(descriptor, f"gpuprof: {message}\n".encode(errors="replace")[: select.PIPE_BUF])
