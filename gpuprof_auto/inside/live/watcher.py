"""The one thread that a worker runs beside its own."""

import _thread
import signal
import time
from collections.abc import Callable

from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.rundir.control import POLL_S


class Watcher:
    """A bare thread, so that the program does not find it among its own or wait for it."""

    def __init__(self, duties: dict[str, Callable[[], None]]) -> None:
        self._duties = [(Fuse(name), duty) for name, duty in duties.items()]
        self.is_stopped = False
        # It inherits the mask. A signal that it took would not wake the program's own blocking call.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        while not self.is_stopped:
            for fuse, duty in self._duties:
                fuse.call(duty)
            time.sleep(POLL_S)
