"""Getting back onto the stepping thread as it ends. Only it can stop a recording."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

from gpuprof_auto.inside import threads

Callback = Callable[[], object]

_this_thread = threads.local()


class _ThreadExitHook:
    """Lives in a thread's locals, which the thread frees itself as its last act."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._home = (os.getpid(), threads.get_ident())

    def __del__(self) -> None:
        # After a fork and at exit, the locals of other threads are freed for them.
        if not sys.is_finalizing() and self._home == (os.getpid(), threads.get_ident()):
            self._callback()


def on_main_thread() -> bool:
    return threading.get_native_id() == os.getpid()


def call_when_thread_ends(callback: Callback) -> None:
    """Asking again for the same thread and callback adds nothing."""
    farewells = vars(_this_thread).setdefault("farewells", {})
    if callback in farewells:
        return
    farewells[callback] = _ThreadExitHook(callback)
    if on_main_thread():
        atexit.register(callback)
        if multiprocessing_util := sys.modules.get("multiprocessing.util"):
            multiprocessing_util.Finalize(None, callback, exitpriority=0)  # its forked children skip atexit
