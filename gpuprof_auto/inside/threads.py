"""The system's own threads, locks and waits, whatever gevent has put or will put in their place."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def _original(module: str, name: str) -> Any:
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


start_new_thread: Callable[[Callable[[], object], tuple[()]], int] = _original("_thread", "start_new_thread")
get_ident: Callable[[], int] = _original("_thread", "get_ident")
sleep: Callable[[float], None] = _original("time", "sleep")
local = _original("_thread", "_local")
poll = _original("select", "poll")


class RLock(_original("_thread", "RLock")):  # type: ignore[misc]
    """Python freezes daemon threads as it exits, perhaps with this held. From then on nobody waits for it."""

    def __enter__(self) -> None:
        self.acquire(not sys.is_finalizing())

    def __exit__(self, *exception: object) -> None:
        if self._is_owned():
            self.release()
