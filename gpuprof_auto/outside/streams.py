"""Our standard streams, which may be closed, full or unread."""

import os
import select
import sys
from contextlib import suppress

_STDERR = 2
_PATIENCE_MS = 5000


def occupy_closed_streams() -> None:
    """Or the next file that we open gets the number. These close on exec, so a program finds them closed."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))


def write_to_stderr(text: str) -> None:
    """Drops what cannot be written. Unbuffered, since a failed flush at exit changes the exit status."""
    rest = text.encode(sys.stderr.encoding, "backslashreplace")
    room = select.poll()
    room.register(_STDERR, select.POLLOUT)
    with suppress(OSError):
        while rest and room.poll(_PATIENCE_MS):
            rest = rest[os.write(_STDERR, rest[: select.PIPE_BUF]) :]  # a longer write may block
