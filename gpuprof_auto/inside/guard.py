"""The one boundary between our errors and the program: they become warnings, each shown once."""

import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from gpuprof_auto.inside.journal import journal
from gpuprof_auto.rundir.records import Record, Warned

_Result = TypeVar("_Result")

_warned: set[tuple[str, str]] = set()


def warn(name: str, message: str, shown_only: str = "") -> None:
    """`name` is stable, and listed in docs/warnings.md. `shown_only` stays out of the run directory."""
    if (name, message) in _warned:
        return
    _warned.add((name, message))
    with suppress(OSError):
        journal.append(Warned(name, message))
    if _is_first_in_run(f"{name} {message}"):
        say(f"warning: {message}{shown_only} [{name}]")


def say(message: str) -> None:
    with suppress(Exception):  # the program may have closed or replaced its standard error
        sys.stderr.write(f"gpuprof: {message}\n")
        sys.stderr.flush()


def note(record: Record) -> None:
    try:
        journal.append(record)
    except OSError as error:
        warn("cannot-write", f"cannot write to the run directory: {error.strerror}")


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    with suppress(Exception):  # the program's own exception class may be unprintable
        return str(error).partition("\n")[0][:200]
    return ""


def _is_first_in_run(warning: str) -> bool:
    if journal.run is None:
        return True
    try:
        journal.run.warning_marker(f"{zlib.crc32(warning.encode(errors='replace')):08x}").touch(
            exist_ok=False
        )
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


class Fuse:
    """Runs our code for one feature. The first error blows it, and it runs nothing from then on."""

    def __init__(self, feature: str, warning: str = "probe-failed") -> None:
        self.feature = feature
        self.warning = warning
        self.blown = False

    def call(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result | None:
        if self.blown:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self.blow(error)
            return None

    def blow(self, error: Exception) -> None:
        if not self.blown:
            self.blown = True
            # A hook sees requests, so its error may quote one.
            message = f"{self.feature} is switched off after {type(error).__name__}"
            warn(self.warning, message, shown_only=f": {_first_line(error)}")
