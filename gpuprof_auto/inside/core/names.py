"""The codes of span names. Spans are made before a log is, and outlive it at a fork."""

from collections.abc import Callable

from gpuprof_auto.inside import threads
from gpuprof_auto.rundir.step_log import GC, STOPPED

NOT_LOGGED = -1
_MOST_NAMES = 4096


class Names:
    def __init__(self) -> None:
        # The core knows the codes of these.
        known = ["(too many names)", *(f"{GC} generation {generation}" for generation in range(3)), STOPPED]
        self.codes: dict[tuple[str, str | None], int] = {(name, None): n for n, name in enumerate(known)}
        self.on_new: Callable[[], object] | None = None
        self._lock = threads.RLock()

    def code(self, name: str, role: str | None = None) -> int:
        if (name, role) not in self.codes:
            if len(self.codes) >= _MOST_NAMES:
                return 0
            with self._lock:
                self.codes.setdefault((name, role), len(self.codes))
            if on_new := self.on_new:
                on_new()
        return self.codes[name, role]

    def restart_in_child(self) -> None:
        self._lock = threads.RLock()


names = Names()
