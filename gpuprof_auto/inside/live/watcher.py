"""The one thread that a worker runs beside its own."""

import ctypes
import signal
from collections.abc import Callable
from contextlib import suppress

from gpuprof_auto.inside import core, threads
from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.inside.live.listener import Listener
from gpuprof_auto.inside.live.overruns import OverrunSampler
from gpuprof_auto.rundir.control import POLL_S

_POLLS_PER_ROUND = 10  # `status` gives a heartbeat 2 s


class Watcher:
    """A bare thread, so that the program does not find it among its own or wait for it.

    It does its duties twice a second. A message or an overrun is seen to at once.
    """

    def __init__(
        self,
        journal: Journal,
        listener: Listener,
        sampler: OverrunSampler,
        duties: dict[str, Callable[[], None]],
    ) -> None:
        self._listener, self._sampler = listener, sampler
        self._listening, self._sampling = (
            Guard(journal, "listening for gpuprof capture"),
            Guard(journal, "sampling the stacks of slow steps"),
        )
        self._duties = [(Guard(journal, name), duty) for name, duty in duties.items()]
        self.is_stopped = False
        # glibc loads this to end a thread as Python exits, and aborts if by then no file can be opened.
        with suppress(OSError):
            ctypes.CDLL("libgcc_s.so.1")
        # It inherits the mask. A signal that it took would not wake the program's own blocking call.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threads.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        listener, sampler, polls_left = self._listener, self._sampler, 0
        path, poll_ns = bytes(listener.path), int(POLL_S * 1e9)
        while not self.is_stopped:
            if not polls_left:
                polls_left = _POLLS_PER_ROUND
                for guard, duty in self._duties:
                    guard.call(duty)
            polls_left, size = core.wait_for_message_or_overrun(
                path, listener.known_size, sampler.overrun_after_ns, poll_ns, polls_left
            )
            if size != listener.known_size:
                self._listening.call(listener.poll)
            self._sampling.call(sampler.look)
