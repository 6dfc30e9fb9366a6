"""The one boundary between our errors and the program: they become warnings, each shown once."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from gpuprof_auto.inside import core
from gpuprof_auto.inside.journal import Journal

_Result = TypeVar("_Result")


class Guard:
    """Runs our code for one feature. The first error switches it off."""

    def __init__(self, journal: Journal, feature: str, warning: str = "probe-failed") -> None:
        self._journal, self._feature, self._warning = journal, feature, warning
        self.is_off = False
        self.when_off: list[Callable[[], object]] = []

    def call(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result | None:
        """Shielded, so that whatever it catches is ours, and no signal handler's."""
        return None if self.is_off else core.shielded(self._try, function, args, kwargs)

    def switch_off(self, error: Exception) -> None:
        if self.is_off:
            return
        self.is_off = True
        with suppress(RecursionError):  # the twin has no frames of its own
            # A hook sees requests, so its error may quote one.
            message = f"{self._feature} failed with {type(error).__name__} and is now off"
            self._journal.warn(self._warning, message, shown_only=f": {_first_line(error)}")
            for callback in self.when_off:
                callback()

    def _try(self, function: Callable[..., _Result], args: Any, kwargs: Any) -> _Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self.switch_off(error)
            return None


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    with suppress(Exception):  # the program's own exception class may be unprintable
        return str(error).partition("\n")[0][:200]
    return ""
