"""Writing files: whole or absent, one writer at a time, and private if they are a run's."""

import fcntl
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from gpuprof_auto.errors import InputError
from gpuprof_auto.rundir.layout import run_holding

_PRIVATE_MODE = 0o600
PRIVATE_UMASK = 0o077  # for another tool that writes into a run


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse before the work is done, not after."""
    if output.exists() and not output.is_file():
        raise InputError(f"the output {output} is a folder or device: give the name of a file")
    if output.exists() and any(output.samefile(source) for source in inputs if source.exists()):
        raise InputError(f"the output {output} would replace an input: give another name")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if not os.access(output.parent, os.W_OK):
        raise InputError(f"cannot write in {output.parent}: choose an output elsewhere")


def check_metrics_file(path: Path) -> None:
    """It is replaced, so it must not be something else."""
    check_output(path, [])
    if path.exists() and (content := read_file(path)) and not content.startswith(b"# HELP gpuprof_"):
        raise InputError(f"{path} holds something other than our metrics: give another name")


def create_private(path: Path) -> None:
    """A new, empty file of a run. By its mode, since a folder's default access list overrides the umask."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _PRIVATE_MODE)
    with suppress(OSError):
        if os.geteuid() == 0 and (
            run := run_holding(path)
        ):  # a command under sudo must not lock the owner out
            os.fchown(fd, run.processes.stat().st_uid, -1)
    os.close(fd)


def open_private(path: Path) -> IO[bytes]:
    """To append to."""
    with suppress(FileExistsError):
        create_private(path)
    return path.open("a+b")  # opened only to write, a named pipe would block


def make_private(path: Path) -> None:
    """For a file that another tool made."""
    with suppress(OSError):  # some file systems have no modes
        path.chmod(_PRIVATE_MODE)


@contextmanager
def appear_by_rename(path: Path) -> Iterator[Path]:
    """Yields a temporary path beside `path`, and renames it if the block succeeds."""
    temporary = path.with_name(f".gpuprof-{os.urandom(6).hex()}.part")
    try:
        if run_holding(path):
            create_private(temporary)
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for its turn. Some cluster file systems have no locks, and then the work goes ahead."""
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context(open_private(path)), fcntl.LOCK_EX)
        yield


def lock_for_life(path: Path) -> None:
    """A record lock: no fork inherits it, and it ends however this process does."""
    with suppress(OSError):
        open_private(path).close()
        fcntl.lockf(os.open(path, os.O_WRONLY), fcntl.LOCK_EX)


def read_file(path: Path) -> bytes:
    """Raises InputError. A named pipe in the file's place would never end."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"cannot read {path}: it is not a file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def lines_of(path: Path) -> list[bytes]:
    """A file that does not exist has no lines. Raises InputError."""
    return read_file(path).splitlines() if os.path.lexists(path) else []


@contextmanager
def noting_failure(path: Path, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        problems.append(str(error))
    except OSError as error:
        problems.append(f"cannot read {path}: {error.strerror}")
