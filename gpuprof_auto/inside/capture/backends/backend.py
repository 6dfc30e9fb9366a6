"""What a back end is, and several of them run as one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

from gpuprof_auto.inside import accelerator


class Unavailable(Exception):
    """This process cannot record that activity. The others go ahead without it."""


class Backend(ABC):
    """Records one piece. It is made, started and stopped on the stepping thread."""

    activities: tuple[str, ...]  # those that it really records

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self, keep: bool) -> None:
        """Write the piece, uncompressed, or drop it."""

    def clear_after_takeover(self) -> None:
        """Drop the piece, after a torch profiler on another thread has come and gone."""
        self.stop(keep=False)

    def disown(self) -> None:  # noqa: B027 - most have nothing to do
        """In a forked child, fall silent without touching the parent's threads or devices."""


class Backends(Backend):
    """They stop in reverse order, and each one stops whatever the others raise."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = backends
        self.activities = tuple(activity for backend in backends for activity in backend.activities)

    def start(self) -> None:
        accelerator.synchronize()  # so that the piece holds its own kernels and no earlier ones
        with _on_the_models_device(), ExitStack() as started:
            for backend in self._backends:
                backend.start()
                started.callback(backend.stop, keep=False)
            started.pop_all()

    def stop(self, keep: bool) -> None:
        stops = [partial(backend.stop, keep) for backend in self._backends]
        with ExitStack() as switched:
            _call_all_in_reverse(
                [*stops, accelerator.synchronize, lambda: switched.enter_context(_on_the_models_device())]
            )

    def clear_after_takeover(self) -> None:
        _call_all_in_reverse([backend.clear_after_takeover for backend in self._backends])

    def disown(self) -> None:
        _call_all_in_reverse([backend.disown for backend in self._backends])


def _on_the_models_device() -> AbstractContextManager[object]:
    """cudaProfilerStart and torch's own syncs act on the current device, and would build a context there."""
    device = accelerator.module()
    if device is None or (index := accelerator.index()) == device.current_device():
        return nullcontext()
    switch: AbstractContextManager[object] = device.device(index)
    return switch


def _call_all_in_reverse(calls: Sequence[Callable[[], object]]) -> None:
    with ExitStack() as stack:
        for call in calls:
            stack.callback(call)
